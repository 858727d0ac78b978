// The verifiers of moves, and of the streams and phases that group them.

#include "dialect/verify/Rules.h"

using namespace mlir;

namespace reshard::ir {
namespace {

void verifyRoute(MoveOp move) {
  Ranks holders = move.sourceOp().holders().getValue();
  std::optional<Rank> from = move.getFrom();
  if (from && move.getLocal())
    refuse("a move is either local or from one rank");
  if (from)
    requireAmong({&*from, 1}, holders, "the source's holders");
  if (move.getLocal())
    requireAmong(move.getTo(), holders, "the source's holders");

  requireSpentGone(move, from || move.getLocal(), "a move's route");

  std::optional<Rank> via = move.getVia();
  auto over = move.getOver();
  if (!via && !over)
    return;
  if (!via || !over || !from)
    refuse("a move that is spread needs `from`, `via` and `over`");
  requireAmong({&*via, 1}, *over, "the ranks it is spread over");
  requireAmong(move.getTo(), *over, "the ranks it is spread over");
  requireInWorld(move, *over);
}

bool sharesRoute(MoveOp a, MoveOp b) {
  return a.getToAttr() == b.getToAttr() && a.getFrom() == b.getFrom() &&
         a.getVia() == b.getVia() && a.getOverAttr() == b.getOverAttr();
}

/// The position of an op's kind in a round.
int roundOrder(Operation &op) {
  if (isa<StreamOp, PackOp>(op))
    return 0;
  return isa<StepOp>(op) ? 1 : 2;
}

void verifyPlaced(StreamOp stream) {
  auto users = stream->getUsers();
  if (!stream.getWindow() ||
      llvm::count_if(users, llvm::IsaPred<PackOp>) != 1 ||
      llvm::count_if(users, llvm::IsaPred<UnpackOp>) != 1)
    refuse("at level rounds, a stream needs a window, one pack and one unpack");
  requireSpentGone(stream, stream.getBy().has_value(), "`by`");
  int64_t rounds = *cast<PhaseOp>(stream->getParentOp()).getRounds();
  if (ceilDiv(stream.bytes(), *stream.getWindow()) > rounds)
    refuse("a stream of ", stream.bytes(), " bytes does not go with ", rounds,
           " rounds of ", *stream.getWindow());
}

} // namespace

LogicalResult MoveOp::verify() {
  return diagnose(*this, [&] {
    requireDefinedAbove<PieceOp>(*this, getSource());
    requireDefinedAbove<PieceOp>(*this, getTarget());
    if (sourceOp().getTensor() != targetOp().getTensor())
      refuse("a move's pieces must be of one tensor");
    for (PieceOp piece : {sourceOp(), targetOp()})
      if (getBox().empty() || !piece.getBox().contains(getBox()))
        refuse("box ", getBox(), " is not a part of piece ", piece.getBox());
    requireAmong(getTo(), targetOp().holders().getValue(),
                 "the target's holders");
    verifyRoute(*this);
  });
}

LogicalResult StreamOp::verify() {
  return diagnose(*this, [&] {
    if (getMoves().empty())
      refuse("a stream needs at least one move");
    for (Value move : getMoves())
      requireDefinedAbove<MoveOp>(*this, move);
    if (int64_t window = getWindow().value_or(streamAlignment);
        window == 0 || window % streamAlignment != 0)
      refuse("a window of ", window, " bytes must be a positive multiple of ",
             streamAlignment);
    if (transitionOf(*this).level() == Level::Rounds)
      return verifyPlaced(*this);
    if (!lead().getFrom() && !lead().getLocal())
      refuse("the moves of a stream need `from` or `local`");
    if (cast<PhaseOp>((*this)->getParentOp()).getPipelined() &&
        (getBy() || (lead().getFrom() && !lead().getVia())))
      refuse("in a pipelined phase, a stream has no `by`, and its moves need "
             "`via` or `local`");
    for (Value move : getMoves())
      if (!sharesRoute(lead(), move.getDefiningOp<MoveOp>()))
        refuse("the moves of a stream must share one route");
    if (getBy().value_or(Carrier::Send) != Carrier::Send && !lead().getVia())
      refuse("a collective carries only moves with `via` and `over`");
  });
}

LogicalResult PhaseOp::verify() {
  return diagnose(*this, [&] {
    for (Value piece : getMeasures()) {
      requireDefinedAbove<PieceOp>(*this, piece);
      if (!piece.getDefiningOp<PieceOp>().getScales())
        refuse("a phase measures a piece that has no scales");
    }
    bool spelledOut = transitionOf(*this).level() == Level::Rounds;
    if (getRounds().value_or(spelledOut ? 0 : 1) < 1)
      refuse("a phase needs one or more `rounds`");
    if (!spelledOut && !llvm::all_of(*getBody(), llvm::IsaPred<StreamOp>))
      refuse("at level moves, a phase holds only streams");
    if (!llvm::all_of(*getBody(),
                      llvm::IsaPred<StreamOp, PackOp, StepOp, UnpackOp>))
      refuse("a phase holds only streams, packs, steps and unpacks");
    if (!llvm::is_sorted(*getBody(), [](Operation &a, Operation &b) {
          return roundOrder(a) < roundOrder(b);
        }))
      refuse("a phase lists streams and packs, then steps, then unpacks");
    if (getBackground() &&
        (!transitionOf(*this).isBackground() || getRounds().value_or(1) != 1 ||
         getPipelined() || !getOps<StepOp>().empty()))
      refuse("a `background` phase is in a `background` transition, and has "
             "one round and no step");
  });
}

} // namespace reshard::ir
