#include "passes/support/SwitchOrder.h"

#include "dialect/Quantities.h"
#include "passes/check/HostBuffers.h"
#include "passes/check/MemoryModel.h"
#include "runtime/plan/Error.h"
#include "runtime/plan/Overheads.h"

#include <ranges>

namespace reshard {
namespace {

constexpr auto weightsBit = static_cast<size_t>(StateKind::Weights);

struct Candidate {
  StateKinds kinds;
  std::vector<Action> enter;
  MemoryPeaks peaks;

  int64_t deviceBytes() const { return peaks.device.total(); }
};

/// The way in that takes `kinds` off the device. Weights are sent from the
/// device, which is faster, unless `weightsFirst`.
std::vector<Action> orderEntry(RolloutMemory rollout, StateKinds kinds,
                               bool weightsFirst) {
  std::vector<Action> enter;
  for (size_t index = 0; index < kinds.size(); ++index) {
    auto kind = static_cast<StateKind>(index);
    if (kinds[index] && (kind != StateKind::Weights || weightsFirst))
      enter.push_back(
          {kind == StateKind::Grads ? ActionKind::Release : ActionKind::Offload,
           kind});
  }
  enter.push_back({ActionKind::WakeWeights});

  bool weightsLater = kinds[weightsBit] && !weightsFirst;
  if (weightsLater && rollout == RolloutMemory::Managed) {
    enter.push_back({ActionKind::TransferAndOffload});
  } else {
    enter.push_back({ActionKind::Transfer});
    if (weightsLater)
      enter.push_back({ActionKind::Offload, StateKind::Weights});
  }
  enter.push_back({ActionKind::WakeCache});
  return enter;
}

/// Every order, cheapest first.
std::vector<Candidate> allCandidates(const Plan &plan, MemoryModel &model) {
  std::vector<Candidate> candidates;
  for (bool weightsFirst : {false, true}) {
    for (unsigned bits = 0; bits < 1U << numStateKinds; ++bits) {
      StateKinds kinds(bits);
      if (weightsFirst && !kinds[weightsBit])
        continue;
      std::vector<Action> enter =
          orderEntry(plan.memory.rollout, kinds, weightsFirst);
      candidates.push_back({kinds, enter, model.peaks(enter)});
    }
  }
  std::ranges::stable_sort(candidates, {}, [](const Candidate &candidate) {
    return std::pair(candidate.peaks.pinnedPerRank, candidate.kinds.count());
  });
  return candidates;
}

/// Improves an order that fits, as far as the limit allows.
class Refiner {
public:
  Refiner(const Plan &plan, MemoryModel &model, const Candidate &start)
      : plan(plan), model(model), enter(start.enter),
        limit(plan.memory.deviceLimit.value_or(impliedLimit(start))) {}

  /// Lets as much of each kind stay as there is room for.
  void offloadLess() {
    // Flat buffers leave whole, and so would mostly stay in name only.
    if (plan.layouts.train.flatStorage)
      return;
    for (size_t index = enter.size(); index-- > 0;) {
      if (enter[index].kind != ActionKind::Offload)
        continue;
      int64_t most = 0;
      for (Rank rank : plan.layouts.train.ranks)
        most = std::max(most, model.copiedBytes(rank, enter[index]));
      // A finer step would gain less than a storage.
      constexpr int64_t steps = 256;
      std::vector<Action> trial = enter;
      auto fitsWith = [&](int64_t step) {
        trial[index].stays = most * step / steps;
        return fits(trial);
      };
      auto tried = std::views::iota(int64_t{1}, steps);
      int64_t fitting =
          std::ranges::partition_point(tried, fitsWith) - tried.begin();
      enter[index].stays = most * fitting / steps;
    }
  }

  /// Moves offloads behind the transfer, so that they copy during it.
  void overlap() {
    if (auto streaming = std::ranges::find(
            enter, ActionKind::TransferAndOffload, &Action::kind);
        streaming != enter.end()) {
      // Each round that frees memory waits for all copies, so none can overlap.
      if (!plan.memory.deviceLimit)
        return;
      std::vector<Action> trial = enter;
      auto transfer = trial.begin() + (streaming - enter.begin());
      transfer->kind = ActionKind::Transfer;
      trial.insert(transfer + 1, {ActionKind::Offload, StateKind::Weights});
      if (!accept(trial))
        return;
    }
    for (StateKind kind : {StateKind::Optimizer, StateKind::Master}) {
      std::vector<Action> trial = enter;
      auto offload = std::ranges::find_if(trial, [&](Action action) {
        return action.kind == ActionKind::Offload && action.state == kind;
      });
      if (offload == trial.end())
        continue;
      std::rotate(
          offload, offload + 1,
          std::ranges::find(trial, ActionKind::Transfer, &Action::kind) + 1);
      accept(trial);
    }
  }

  std::vector<Action> finish() && { return std::move(enter); }

private:
  /// With no stated limit, the peak may not rise, but for what verifying takes;
  /// or only so far that a named cluster's devices have a fifth to spare.
  int64_t impliedLimit(const Candidate &start) const {
    int64_t tables = start.peaks.device[MemoryUse::Tables];
    int64_t same = start.deviceBytes() + verifyScratchBytes +
                   roundUp(tables, driverPageBytes);
    return std::max(
        same, plan.cluster.chosen ? plan.cluster.deviceMemory / 5 * 4 : 0);
  }

  bool fits(std::span<const Action> trial) {
    return model.peaks(trial).device.total() <= limit;
  }

  bool accept(const std::vector<Action> &trial) {
    bool good = fits(trial);
    if (good)
      enter = trial;
    return good;
  }

  const Plan &plan;
  MemoryModel &model;
  std::vector<Action> enter;
  int64_t limit;
};

} // namespace

std::vector<Action> plainEntry() {
  return orderEntry(RolloutMemory::Resident, {}, false);
}

std::vector<Action> orderExit(std::span<const Action> enter) {
  std::vector<Action> exit{{ActionKind::Sleep}};
  for (Action action : enter | std::views::reverse) {
    if (action.kind == ActionKind::Release)
      exit.push_back({ActionKind::Rebuild, action.state});
    else if (action.kind == ActionKind::Offload)
      exit.push_back({ActionKind::Reload, action.state});
    else if (action.kind == ActionKind::TransferAndOffload)
      exit.push_back({ActionKind::Reload, StateKind::Weights});
  }
  return exit;
}

int64_t leastDeviceBytes(const Plan &plan,
                         std::optional<StateKinds> requested) {
  MemoryModel model(plan);
  StateKinds kinds = requested.value_or(StateKinds().set());
  int64_t least = INT64_MAX;
  for (bool weightsFirst : {false, true})
    least = std::min(
        least, model.peaks(orderEntry(plan.memory.rollout, kinds, weightsFirst))
                   .device.total());
  return least;
}

std::vector<Action> orderWithinLimits(const Plan &plan,
                                      std::optional<StateKinds> requested) {
  int64_t deviceLimit = plan.memory.deviceLimit.value_or(INT64_MAX);
  int64_t hostLimit = plan.memory.hostLimit.value_or(INT64_MAX);
  auto fitsDevice = [&](const Candidate &candidate) {
    return candidate.deviceBytes() <= deviceLimit;
  };
  auto fitsHost = [&](const Candidate &candidate) {
    return candidate.peaks.pinnedPerHost <= hostLimit;
  };

  MemoryModel model(plan);
  auto refine = [&](const Candidate &candidate) {
    Refiner refiner(plan, model, candidate);
    if (!requested)
      refiner.offloadLess();
    refiner.overlap();
    return std::move(refiner).finish();
  };
  if (requested) {
    std::vector<Action> enter =
        orderEntry(plan.memory.rollout, *requested, false);
    if (Candidate usual{*requested, enter, model.peaks(enter)};
        fitsDevice(usual) && fitsHost(usual))
      return refine(usual);
  }

  std::vector<Candidate> all = allCandidates(plan, model);
  std::vector<Candidate> allowed = all;
  std::erase_if(allowed, [&](const Candidate &candidate) {
    return requested && candidate.kinds != *requested;
  });
  int64_t leastPinned = INT64_MAX;
  for (const Candidate &candidate : allowed) {
    if (!fitsDevice(candidate))
      continue;
    std::vector<Action> enter = refine(candidate);
    int64_t pinned = model.peaks(enter).pinnedPerHost;
    if (pinned <= hostLimit)
      return enter;
    leastPinned = std::min(leastPinned, pinned);
  }
  if (leastPinned != INT64_MAX)
    refuse("the switch pins ", formatBytes(leastPinned),
           " on one host, over the limit of ", formatBytes(hostLimit),
           "; the least that works is --host-memory ", leastPinned,
           waysToPinLess(plan, hostLimit));

  const Candidate &best =
      *std::ranges::min_element(allowed, {}, &Candidate::deviceBytes);
  std::string ways = concat("--device-memory ", best.deviceBytes());
  if (!fitsHost(best))
    ways += concat(" with --host-memory ", best.peaks.pinnedPerHost);
  if (std::ranges::any_of(all, [&](const Candidate &candidate) {
        return fitsDevice(candidate) && fitsHost(candidate);
      }))
    ways += ", or use --offload auto";
  if (plan.memory.device == TargetDevice::Cuda && !plan.cluster.chosen)
    ways += ". That is for CUDA; for CPU tensors, pass --device cpu";
  refuse(describe(best.peaks), ", over the limit of ", formatBytes(deviceLimit),
         "; the least that works is ", ways);
}

} // namespace reshard
