#include "passes/check/Checker.h"

#include "dialect/Quantities.h"
#include "passes/check/Coverage.h"
#include "passes/check/ForwardTrace.h"
#include "passes/check/HostBuffers.h"
#include "passes/check/MemoryModel.h"
#include "passes/check/StagingTrace.h"
#include "runtime/plan/Error.h"
#include "runtime/plan/Validate.h"

#include <utility>

namespace reshard {
namespace {

std::vector<Id> relayedBy(const Plan &plan, const Phase &phase) {
  if (phase.background)
    return {};
  return phase.pipelined ? traceForwards(plan, phase)
                         : traceStaging(plan, phase).relayed;
}

void checkStaging(const Plan &plan) {
  for (const Phase &phase : plan.phases)
    if (relayedBy(plan, phase) != phase.relayed)
      refuse("a phase does not list exactly the streams that it relays");
}

/// Follows one rank through the way in and the way back.
class SwitchWalk {
public:
  void enter(const Action &action) {
    if (action.stays != 0 && action.kind != ActionKind::Offload)
      throw Finding(&action, "only an offload can let part of the state stay");
    switch (action.kind) {
    case ActionKind::Release:
      if (action.state != StateKind::Grads)
        throw Finding(&action, "releasing ", stateKindName(action.state),
                      " would lose them");
      return leave(action, action.state, ActionKind::Rebuild);
    case ActionKind::Offload:
      return leave(action, action.state, ActionKind::Reload);
    case ActionKind::WakeWeights:
      if (!std::exchange(asleep, false))
        throw Finding(&action,
                      "the plan wakes rollout weights that are not asleep");
      return;
    case ActionKind::TransferAndOffload:
      leave(action, StateKind::Weights, ActionKind::Reload);
      [[fallthrough]];
    case ActionKind::Transfer:
      if (asleep)
        throw Finding(&action,
                      "the plan writes rollout weights before it wakes them");
      ++transfers;
      return;
    case ActionKind::WakeCache:
      ++cacheWakes;
      return;
    default:
      throw Finding(&action, "the way in has an action of the way back");
    }
  }

  void exit(std::span<const Action> actions) {
    if (transfers != 1 || cacheWakes != 1)
      refuse("the way in must transfer once and wake the cache once");
    if (actions.empty() || actions.front().kind != ActionKind::Sleep)
      refuse("the way back must start with sleep");
    for (const Action &action : actions.subspan(1))
      if (std::exchange(undo[static_cast<size_t>(action.state)], {}) !=
          action.kind)
        throw Finding(&action, "the way back restores ",
                      stateKindName(action.state),
                      " in a way that it did not leave");
    for (size_t kind = 0; kind < undo.size(); ++kind)
      if (undo[kind])
        throw Finding(leftAt[kind], "the way back does not restore ",
                      stateKindName(static_cast<StateKind>(kind)));
  }

private:
  void leave(const Action &action, StateKind kind, ActionKind wayBack) {
    leftAt[static_cast<size_t>(kind)] = &action;
    if (std::exchange(undo[static_cast<size_t>(kind)], wayBack))
      throw Finding(&action, "the way in takes ", stateKindName(kind),
                    " off the device twice");
  }

  bool asleep = true;
  int transfers = 0;
  int cacheWakes = 0;
  std::array<std::optional<ActionKind>, numStateKinds> undo;
  std::array<Site, numStateKinds> leftAt;
};

void checkMemory(const Plan &plan) {
  const MemoryPlan &memory = plan.memory;
  SwitchWalk walk;
  for (const Action &action : memory.enter)
    walk.enter(action);
  walk.exit(memory.exit);

  if (!memory.deviceLimit && !memory.hostLimit)
    return;
  MemoryPeaks peaks = MemoryModel(plan).peaks(memory.enter);
  if (peaks.device.total() > memory.deviceLimit.value_or(INT64_MAX))
    throw Finding(peaks.device.action < 0 ? Site()
                                          : &memory.enter[peaks.device.action],
                  describe(peaks), ", over the limit of ",
                  formatBytes(*memory.deviceLimit));
  if (peaks.pinnedPerHost > memory.hostLimit.value_or(INT64_MAX))
    refuse("a host pins ", formatBytes(peaks.pinnedPerHost),
           ", over the limit of ", formatBytes(*memory.hostLimit),
           waysToPinLess(plan, *memory.hostLimit));
}

} // namespace

std::vector<Finding> findFaults(const Plan &plan) {
  std::vector<Finding> findings;
  for (auto check : {+[](const Plan &plan) { checkBuffers(plan.layouts); },
                     checkDeliveries, checkLeftOut, checkBatches, checkStaging,
                     checkHostBuffers, checkMemory})
    try {
      check(plan);
    } catch (const Finding &finding) {
      findings.push_back(finding);
    } catch (const Error &error) {
      findings.emplace_back(Site(), error.what());
    }
  return findings;
}

void checkPlan(const Plan &plan) {
  validate(plan);
  if (std::vector<Finding> findings = findFaults(plan); !findings.empty())
    refuse(findings.front().what());
}

} // namespace reshard
