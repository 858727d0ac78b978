// The verifiers of the transition and of the ops that describe layouts.

#include "dialect/LayoutsIR.h"
#include "dialect/verify/Rules.h"
#include "runtime/plan/PlanFile.h"
#include "runtime/plan/Validate.h"

using namespace mlir;

namespace reshard::ir {
namespace {

template <typename Enum> void requireKeyword(StringRef word) {
  if (!fromKeyword<Enum>(word))
    refuse("expected ", listOf(keywords<Enum>()), ", not ", word.str());
}

template <typename Enum> void requireKeywords(ArrayAttr words) {
  if (words)
    for (StringRef word : words.getAsValueRange<StringAttr>())
      requireKeyword<Enum>(word);
}

template <typename Op> int64_t countOps(TransitionOp transition) {
  return llvm::range_size(transition.getOps<Op>());
}

} // namespace

LogicalResult TransitionOp::verify() {
  return diagnose(*this, [&] {
    if (int64_t version = getVersion().value_or(1);
        version < 1 || version > planFormatVersion)
      refuse("the IR has format version ", version,
             ", but this release reads versions 1 to ", planFormatVersion,
             "; upgrade reshard, or compile it again");
    requireKeywords<StateKind>(getOffloadedAttr());
    requireKeywords<Optimization>(getDisabledAttr());
    if (getDevice())
      requireKeyword<TargetDevice>(*getDevice());
    if (getAfter() && getLevel())
      refuse("`level` replaces `after`; leave that out");
    requireSpentGone(*this, getGather(), "`gather`");
    requireSpentGone(*this, getPipelined().has_value(), "`pipelined`");
    requireSpentGone(*this, getDisabled().has_value(), "`disabled`");
  });
}

LogicalResult TransitionOp::verifyRegions() {
  return diagnose(*this, [&] {
    for (Side side : {Side::Train, Side::Rollout})
      if (llvm::count_if(getOps<MeshOp>(), [&](MeshOp mesh) {
            return mesh.getSide() == side;
          }) != 1)
        refuse("a transition needs one ", sideName(side), " mesh");
    if (countOps<ClusterOp>(*this) > 1)
      refuse("a transition has at most one cluster");
    int64_t sequences = countOps<EnterOp>(*this);
    if (sequences > 1 || countOps<ExitOp>(*this) != sequences)
      refuse("a transition has one enter and one exit, or neither");
    if (getAfter() && (sequences == 1) != (getAfter() == Stage::PlanMemory))
      refuse("one enter and one exit go with `after plan_memory`");
    if (sequences == 1 && level() != Level::Rounds)
      refuse("a transition with an enter must say `level rounds`");
    requireSpentGone(*this,
                     sequences == 1 && (getOffloaded() || getAutoOffload()),
                     "what to offload");
    if (level() == Level::Layouts &&
        countOps<MoveOp>(*this) + countOps<PhaseOp>(*this) != 0)
      refuse("a transition with moves or phases must say `level moves` or "
             "`level rounds`");
    validate(LayoutsReader(*this).layouts);
  });
}

LogicalResult ClusterOp::verify() {
  return diagnose(*this, [&] { validate(describe()); });
}

LogicalResult MeshOp::verify() {
  return diagnose(*this, [&] {
    if (getSide() == Side::Workspace)
      refuse("a mesh is for train or rollout");
    if (getAxes().size() != getSizes().size())
      refuse(getAxes().size(), " axes do not go with ", getSizes().size(),
             " sizes");
    validate(describe(), transitionOf(*this).getWorldSize());
  });
}

LogicalResult TensorOp::verify() {
  return diagnose(*this, [&] {
    if ((role() == TensorRole::Weight) == static_cast<bool>(getBase()))
      refuse("scales and LoRA factors, and only they, name a base tensor");
    if (getEncoding() && role() != TensorRole::BlockScale)
      refuse("only scales have an encoding");
    if (getBase())
      requireDefinedAbove<TensorOp>(*this, getBase());
    validate(describe());
  });
}

LogicalResult BufferOp::verify() {
  return diagnose(*this, [&] {
    if (getUse())
      requireKeyword<BufferUse>(*getUse());
    if (getStorage().has_value() != getStorageBytes().has_value())
      refuse("`storage` and `storage_bytes` go together");
    requireInWorld(*this, getRanks());
    validate(describe());
  });
}

LogicalResult PieceOp::verify() {
  return diagnose(*this, [&] {
    requireDefinedAbove<TensorOp>(*this, getTensor());
    requireDefinedAbove<BufferOp>(*this, getBuffer());
    for (Value operand : getOperands().drop_front(2))
      requireDefinedAbove<PieceOp>(*this, operand);
    if (!getLora().empty() && getLora().size() != 2)
      refuse("`lora` takes two pieces, A and B");
    Tensor tensor = tensorOp().describe();
    Buffer buffer = bufferOp().describe();
    // Default strides multiply the box's sizes, so those are checked first.
    validate(getBox(), tensor);
    validate(describe(), tensor, buffer);
    requireAmong(holders().getValue(), bufferOp().getRanks(),
                 "the buffer's holders");
  });
}

LogicalResult PadOp::verify() {
  return diagnose(*this, [&] {
    requireDefinedAbove<BufferOp>(*this, getBuffer());
    auto op = getBuffer().getDefiningOp<BufferOp>();
    Buffer buffer = op.describe();
    if (buffer.side != Side::Rollout || getElements().empty() ||
        !Range{0, buffer.elements()}.contains(getElements()))
      refuse("padding ", getElements(), " of ", buffer.name,
             " must lie in a rollout buffer");
    requireAmong(getRanks(), op.getRanks(), "the buffer's holders");
  });
}

LogicalResult StateOp::verify() {
  return diagnose(*this, [&] {
    if (getKind() == StateKind::Weights)
      refuse("the size of the weights follows from the buffers; expected "
             "grads, master or optimizer");
    requireInWorld(*this, getRanks());
  });
}

} // namespace reshard::ir
