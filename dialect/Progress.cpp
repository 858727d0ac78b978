#include "dialect/Progress.h"

#include "runtime/plan/PlanFile.h"

using namespace mlir;

namespace reshard::ir {
namespace {

Stage progressOfPhases(TransitionOp transition) {
  bool split = true;
  bool hasCollectives = false;
  for (PhaseOp phase : transition.getOps<PhaseOp>()) {
    split &= phase.getRounds().has_value();
    for (StreamOp stream : phase.getOps<StreamOp>()) {
      split &= stream.getWindow().has_value();
      hasCollectives |= stream.getBy().has_value();
    }
  }
  if (split)
    return Stage::SplitRounds;
  return hasCollectives ? Stage::FormCollectives : Stage::Schedule;
}

Stage progressOfRoutes(TransitionOp transition) {
  bool hasRelays = false;
  for (MoveOp move : transition.getOps<MoveOp>()) {
    if (!move.getFrom() && !move.getLocal())
      return Stage::Intersect;
    hasRelays |= move.getVia().has_value();
  }
  return hasRelays ? Stage::Relay : Stage::ChooseSources;
}

void dropRoutes(TransitionOp transition) {
  for (MoveOp move : transition.getOps<MoveOp>()) {
    move.removeLocalAttr();
    move.removeFromAttr();
    move.removeViaAttr();
    move.removeOverAttr();
  }
  for (PhaseOp phase : transition.getOps<PhaseOp>())
    for (StreamOp stream : phase.getOps<StreamOp>())
      stream.removeByAttr();
}

/// Version 1 let a move be unpacked on ranks that it did not go `to`.
void widenMoves(UnpackOp unpack) {
  for (Value value : unpack.getStream().getDefiningOp<StreamOp>().getMoves())
    if (auto move = value.getDefiningOp<MoveOp>();
        !std::ranges::includes(move.getTo(), unpack.getRanks()))
      move.setToAttr(move.targetOp().holders());
}

} // namespace

Stage progressOf(TransitionOp transition) {
  if (transition.level() == Level::Layouts)
    return Stage::Import;
  if (transition.level() == Level::Rounds)
    return transition.getOps<EnterOp>().empty() ? Stage::AssignStaging
                                                : Stage::PlanMemory;
  bool hasOnlyMoves = transition.getOps<PhaseOp>().empty() &&
                      !transition.getOps<MoveOp>().empty();
  return hasOnlyMoves ? progressOfRoutes(transition)
                      : progressOfPhases(transition);
}

void advance(TransitionOp transition, Stage stage) {
  transition.setVersion(planFormatVersion);
  transition.setLevel(levelAfter(stage));
  if (stage >= Stage::SplitRounds) {
    transition.removeGatherAttr();
    transition.removePipelinedAttr();
    transition.removeDisabledAttr();
  }
  if (stage >= Stage::AssignStaging)
    dropRoutes(transition);
  if (stage >= Stage::PlanMemory) {
    transition.removeOffloadedAttr();
    transition.removeAutoOffloadAttr();
  }
}

void upgrade(TransitionOp transition) {
  std::optional<Stage> after = transition.getAfter();
  if (!after)
    return;
  transition.removeAfterAttr();
  transition.walk(widenMoves);
  advance(transition, *after);
  // A pass that has run and done nothing must not run again.
  if (progressOf(transition) < *after && *after == Stage::Relay)
    disable(transition, Optimization::Relay);
  if (progressOf(transition) < *after && *after == Stage::FormCollectives)
    disable(transition, Optimization::Collectives);
}

void disable(TransitionOp transition, Optimization optimization) {
  if (!transition.enables(optimization))
    return;
  Builder builder(transition.getContext());
  SmallVector<Attribute> words;
  if (ArrayAttr given = transition.getDisabledAttr())
    llvm::append_range(words, given);
  words.push_back(builder.getStringAttr(keywordOf(optimization)));
  transition.setDisabledAttr(builder.getArrayAttr(words));
}

} // namespace reshard::ir
