#include "passes/Passes.h"

#include "dialect/Clusters.h"
#include "passes/Export.h"
#include "passes/Stages.h"
#include "passes/support/SwitchOrder.h"

using namespace mlir;

namespace reshard::ir {

#define GEN_PASS_DEF_PLANMEMORY
#include "passes/Passes.h.inc"

namespace {

void buildAction(OpBuilder &builder, Location loc, Action action) {
  switch (action.kind) {
  case ActionKind::Offload:
    OffloadOp::create(builder, loc, action.state,
                      action.stays > 0 ? builder.getI64IntegerAttr(action.stays)
                                       : nullptr);
    break;
  case ActionKind::Release:
    ReleaseOp::create(builder, loc, action.state);
    break;
  case ActionKind::Reload:
    ReloadOp::create(builder, loc, action.state);
    break;
  case ActionKind::Rebuild:
    RebuildOp::create(builder, loc, action.state);
    break;
  case ActionKind::WakeWeights:
    WakeWeightsOp::create(builder, loc);
    break;
  case ActionKind::Transfer:
  case ActionKind::TransferAndOffload:
    TransferWeightsOp::create(builder, loc,
                              action.kind == ActionKind::TransferAndOffload);
    break;
  case ActionKind::WakeCache:
    WakeCacheOp::create(builder, loc);
    break;
  case ActionKind::Sleep:
    SleepOp::create(builder, loc);
    break;
  }
}

template <typename SequenceOp>
void buildSequence(TransitionOp transition, ArrayRef<Action> actions) {
  OpBuilder builder = OpBuilder::atBlockEnd(transition.getBody());
  auto sequence = SequenceOp::create(builder, transition.getLoc());
  builder.setInsertionPointToEnd(&sequence.getContents().emplaceBlock());
  for (Action action : actions)
    buildAction(builder, transition.getLoc(), action);
}

/// A cluster describes GPUs, and so does a limit that is its memory. With
/// neither, the plan is for this machine.
TargetDevice defaultDevice(TransitionOp transition) {
  Cluster cluster = transition.cluster();
  return cluster.chosen || transition.getDeviceMemory() == cluster.deviceMemory
             ? TargetDevice::Cuda
             : localDevice();
}

/// None if the pass is to choose.
std::optional<StateKinds> requestedKinds(TransitionOp transition) {
  if (transition.getAutoOffload())
    return std::nullopt;
  StateKinds kinds;
  for (int kind = 0; kind < numStateKinds; ++kind)
    kinds[kind] = transition.offloads(static_cast<StateKind>(kind));
  return kinds;
}

void fillDefaults(TransitionOp transition) {
  if (transition.getAutoOffload() && !transition.getDeviceMemory())
    transition.setDeviceMemory(transition.cluster().deviceMemory);
  if (!transition.getDevice())
    transition.setDevice(StringRef(keywordOf(defaultDevice(transition))));
}

void planMemory(TransitionOp transition) {
  fillDefaults(transition);
  std::optional<StateKinds> requested = requestedKinds(transition);

  bool hasChoice = transition.getDeviceMemory() || transition.getHostMemory() ||
                   requested->any();
  std::vector<Action> enter =
      hasChoice ? orderWithinLimits(exportPlan(transition), requested)
                : plainEntry();
  buildSequence<EnterOp>(transition, enter);
  buildSequence<ExitOp>(transition, orderExit(enter));
}

struct PlanMemory : impl::PlanMemoryBase<PlanMemory> {
  void runOnOperation() override {
    if (failed(runStage(getOperation(), Stage::PlanMemory, planMemory)))
      signalPassFailure();
  }
};

} // namespace

int64_t bytesOverLimit(TransitionOp transition, Plan &plan) {
  fillDefaults(transition);
  std::optional<int64_t> limit = transition.getDeviceMemory();
  if (!limit)
    return 0;
  plan.memory.device = fromKeyword<TargetDevice>(*transition.getDevice());
  return std::max<int64_t>(
      leastDeviceBytes(plan, requestedKinds(transition)) - *limit, 0);
}

} // namespace reshard::ir
