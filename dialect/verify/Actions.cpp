// The verifiers of the way in, the way back, and their actions.

#include "dialect/verify/Rules.h"

using namespace mlir;

namespace reshard::ir {
namespace {

/// The kind of state that an action takes off the device or restores.
std::optional<StateKind> kindOf(Operation &action) {
  if (auto transfer = dyn_cast<TransferWeightsOp>(action);
      transfer && transfer.getOffloading())
    return StateKind::Weights;
  if (auto kind = action.getAttrOfType<StateAttr>("kind"))
    return kind.getValue();
  return std::nullopt;
}

/// Each action is there once, for each kind of state if it has one.
LogicalResult verifyOnce(Operation *action) {
  std::optional<StateKind> kind = kindOf(*action);
  for (Operation *earlier = action->getPrevNode(); earlier;
       earlier = earlier->getPrevNode()) {
    std::string problem;
    if (kind && kindOf(*earlier) == kind)
      problem =
          concat(stateKindName(*kind), isa<EnterOp>(action->getParentOp())
                                           ? " would leave the device twice"
                                           : " would be restored twice");
    else if (earlier->getName() == action->getName() &&
             !action->hasAttr("kind"))
      problem = concat(action->getName().stripDialect().str(),
                       " may be there only once");
    else
      continue;
    InFlightDiagnostic diagnostic = emitError(action->getLoc()) << problem;
    diagnostic.attachNote(earlier->getLoc()) << "the first time is here";
    return diagnostic;
  }
  return success();
}

LogicalResult verifyOnlyGrads(Operation *action) {
  if (kindOf(*action) == StateKind::Grads)
    return verifyOnce(action);
  return emitError(action->getLoc())
         << concat("releasing ", stateKindName(*kindOf(*action)),
                   " would lose them; only grads come back as zeros");
}

template <typename... Actions>
LogicalResult verifyHoldsOnly(Operation *sequence) {
  for (Operation &op : sequence->getRegion(0).front())
    if (!isa<Actions...>(op))
      return emitError(op.getLoc())
             << op.getName() << " is not an action of " << sequence->getName();
  return success();
}

} // namespace

LogicalResult EnterOp::verify() {
  return verifyHoldsOnly<OffloadOp, ReleaseOp, WakeWeightsOp, TransferWeightsOp,
                         WakeCacheOp>(*this);
}

LogicalResult ExitOp::verify() {
  return verifyHoldsOnly<SleepOp, ReloadOp, RebuildOp>(*this);
}

LogicalResult OffloadOp::verify() { return verifyOnce(*this); }
LogicalResult ReleaseOp::verify() { return verifyOnlyGrads(*this); }
LogicalResult WakeWeightsOp::verify() { return verifyOnce(*this); }
LogicalResult TransferWeightsOp::verify() { return verifyOnce(*this); }
LogicalResult WakeCacheOp::verify() { return verifyOnce(*this); }
LogicalResult ReloadOp::verify() { return verifyOnce(*this); }
LogicalResult RebuildOp::verify() { return verifyOnlyGrads(*this); }

LogicalResult SleepOp::verify() {
  if ((*this)->getPrevNode())
    return mlir::emitError(getLoc()) << "the way back must start with sleep";
  return success();
}

} // namespace reshard::ir
