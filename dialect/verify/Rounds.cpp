// The verifiers of what a round does.

#include "dialect/verify/Rules.h"
#include "runtime/plan/Pipelining.h"

using namespace mlir;

namespace reshard::ir {
namespace {

void requireFit(Operation *op, int64_t offset, int64_t bytes,
                int64_t lanes = 1) {
  TransitionOp transition = transitionOf(op);
  int64_t slot = transition.getStaging() / usualSlots;
  if (offset < 0 || offset % streamAlignment != 0)
    refuse("staging offset ", offset, " must be a multiple of ",
           streamAlignment, ", from 0 up");
  if (offset > slot || bytes > (slot - offset) / lanes)
    refuse(lanes > 1 ? concat(lanes, " lanes of ") : "", bytes,
           " bytes at offset ", offset, " do not fit a slot of ", slot,
           ", which is one of ", usualSlots, " within the staging limit of ",
           transition.getStaging());
}

void requireLength(int64_t bytes) {
  if (bytes == 0 || bytes % streamAlignment != 0)
    refuse("a transfer of ", bytes, " bytes must be a positive multiple of ",
           streamAlignment);
}

template <typename Op> void verifyPlaces(Op op, int64_t bytes) {
  requireInWorld(op, op.getRanks());
  ArrayRef<int64_t> offsets = op.getOffsets();
  if (offsets.size() != 1 && offsets.size() != op.getRanks().size())
    refuse(offsets.size(), " staging offsets do not go with ",
           op.getRanks().size(), " ranks");
  // An image's size is in another op, so that is for the plan's validation.
  if (!op->template getParentOfType<PhaseOp>().getBackground())
    for (int64_t offset : offsets)
      requireFit(op, offset, bytes);
}

/// Returns the stream, which has been verified.
template <typename Op> StreamOp verifyPlaces(Op op) {
  requireDefinedAbove<StreamOp>(op, op.getStream());
  auto stream = op.getStream().template getDefiningOp<StreamOp>();
  verifyPlaces(op, *stream.getWindow());
  return stream;
}

template <typename Op> void verifyCollective(Op op, int64_t lanes) {
  requireInWorld(op, op.getRanks());
  if (op.getRanks().size() < 2)
    refuse("a collective needs at least two ranks");
  requireLength(op.getBytes());
  requireFit(op, op.getOffset(), op.getBytes(), lanes);
}

} // namespace

LogicalResult HostBufferOp::verify() {
  return diagnose(*this, [&] {
    requireInWorld(*this, getRanks());
    TransitionOp transition = transitionOf(*this);
    if (!transition.isBackground() || transition.level() != Level::Rounds)
      refuse("only a `background` transition at level rounds has host buffers");
  });
}

LogicalResult PackOp::verify() {
  return diagnose(*this, [&] {
    for (Value move : verifyPlaces(*this).getMoves())
      requireAmong(getRanks(),
                   move.getDefiningOp<MoveOp>().sourceOp().holders().getValue(),
                   "the source's holders");
  });
}

LogicalResult UnpackOp::verify() {
  return diagnose(*this, [&] {
    for (Value value : verifyPlaces(*this).getMoves()) {
      auto move = value.getDefiningOp<MoveOp>();
      // Version 1 paid no heed to `to` at this level.
      if (transitionOf(*this).getAfter())
        requireAmong(getRanks(), move.targetOp().holders().getValue(),
                     "the target's holders");
      else
        requireAmong(getRanks(), move.getTo(),
                     "the ranks that the move goes to");
    }
  });
}

LogicalResult StepOp::verify() {
  return diagnose(*this, [&] {
    if (cast<PhaseOp>((*this)->getParentOp()).getPipelined()) {
      if (!llvm::all_of(*getBody(), llvm::IsaPred<ForwardOp>))
        refuse("a step of a pipelined phase holds only forwards");
    } else if (!llvm::all_of(*getBody(),
                             llvm::IsaPred<SendOp, BroadcastOp, AllGatherOp>)) {
      refuse("a step holds only sends, broadcasts and all-gathers, unless its "
             "phase is `pipelined`");
    }
  });
}

LogicalResult SendOp::verify() {
  return diagnose(*this, [&] {
    Rank from = getFrom();
    requireInWorld(*this, {&from, 1});
    requireFit(*this, getOffset(), *verifyPlaces(*this).getWindow());
    if (contains(getRanks(), from))
      refuse("rank ", from, " sends to itself");
  });
}

LogicalResult ForwardOp::verify() {
  return diagnose(*this, [&] {
    Rank from = getFrom();
    requireInWorld(*this, {&from, 1});
    requireLength(getBytes());
    requireFit(*this, getOffset(), getBytes());
    verifyPlaces(*this, getBytes());
  });
}

LogicalResult BroadcastOp::verify() {
  return diagnose(*this, [&] {
    verifyCollective(*this, 1);
    if (!contains(getRanks(), getRoot()))
      refuse("root ", getRoot(), " of a broadcast is not among ranks ",
             formatRanks(getRanks()));
  });
}

LogicalResult AllGatherOp::verify() {
  return diagnose(*this,
                  [&] { verifyCollective(*this, std::ssize(getRanks())); });
}

} // namespace reshard::ir
