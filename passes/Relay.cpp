#include "passes/Passes.h"

#include "passes/Stages.h"
#include "passes/support/Groups.h"
#include "passes/support/Rails.h"
#include "passes/support/Routing.h"
#include "passes/support/Topology.h"

using namespace mlir;

namespace reshard::ir {

#define GEN_PASS_DEF_RELAY
#include "passes/Passes.h.inc"

namespace {

void relayForPipeline(TransitionOp transition, const Cluster &cluster) {
  auto present =
      RanksAttr::get(transition.getContext(), presentRanks(transition));
  for (Moves &moves : groupForPipeline(transition, SortedMoves(transition))) {
    if (!crossesHosts(cluster, moves))
      continue;
    llvm::erase_if(moves, [](MoveOp move) { return move.getLocal(); });
    std::vector<Demand> demands;
    demands.reserve(moves.size());
    for (MoveOp move : moves) {
      Range rows = move.getBox()[Row];
      demands.push_back({*move.getFrom(), move.getTo(),
                         move.targetOp().holders().getValue(), rows,
                         move.bytes() / rows.size()});
    }
    std::vector<RelayedRows> parts = chooseRelays(cluster, demands);
    spreadOverRails(cluster, present.getValue(), demands, parts);
    for (const auto &[demand, rows, via] : parts) {
      MoveOp part = splitOff(moves[demand], rows);
      part.setVia(via);
      part.setOverAttr(present);
    }
  }
}

} // namespace

void relay(TransitionOp transition) {
  if (!transition.enables(Optimization::Relay))
    return;
  Cluster cluster = transition.cluster();
  if (transition.isPipelined())
    relayForPipeline(transition, cluster);
  MoveLeveller leveller;
  for (MoveOp move : transition.getOps<MoveOp>()) {
    std::optional<Rank> from = move.getFrom();
    if (!from || move.getVia() ||
        (transition.isBackground() &&
         move.targetOp().bufferOp().getSide() == Side::Rollout))
      continue;
    size_t nearby = onHostOf(cluster, move.getTo(), *from).size();
    if (move.getTo().size() - nearby > 1)
      leveller.add(move, move.getToAttr());
  }
  leveller.run([](MoveOp part, Rank rank, RanksAttr targets) {
    part.setVia(rank);
    part.setOverAttr(targets);
  });
}

namespace {

struct Relay : impl::RelayBase<Relay> {
  void runOnOperation() override {
    if (failed(runStage(getOperation(), Stage::Relay, relay)))
      signalPassFailure();
  }
};

} // namespace
} // namespace reshard::ir
