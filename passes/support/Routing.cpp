#include "passes/support/Routing.h"

#include "passes/support/Topology.h"

#include "llvm/ADT/SetVector.h"

using namespace mlir;

namespace reshard::ir {
namespace {

/// The data-parallel copies of the trainer: as many as its rarest piece has
/// holders.
class TrainerCopies {
public:
  explicit TrainerCopies(TransitionOp transition)
      : copyOf(transition.getWorldSize(), unassigned) {
    SetVector<RanksAttr> distinct;
    for (MoveOp move : transition.getOps<MoveOp>())
      distinct.insert(move.sourceOp().holders());
    auto sets = distinct.takeVector();
    std::ranges::stable_sort(
        sets, {}, [](RanksAttr set) { return set.getValue().size(); });
    members.resize(sets.empty() ? 1 : sets.front().getValue().size());
    for (RanksAttr set : sets)
      for (auto [index, rank] : llvm::enumerate(set.getValue()))
        if (copyOf[rank] == unassigned)
          copyOf[rank] = index * members.size() / set.getValue().size();

    for (Rank rank : presentRanks(transition))
      if (copyOf[rank] == unassigned)
        copyOf[rank] = 0;
    for (auto [rank, copy] : llvm::enumerate(copyOf))
      if (copy != unassigned)
        members[copy].push_back(static_cast<Rank>(rank));
  }

  void route(MoveOp move) {
    auto [entry, isNew] =
        routes.try_emplace({move.sourceOp().holders(), move.getToAttr()});
    if (isNew)
      entry->second = solve(move.sourceOp().holders(), move.getTo());
    for (const Leg &leg : entry->second) {
      MoveOp part = cloneMove(move);
      part.setToAttr(leg.to);
      part.setFrom(leg.from);
      if (leg.over.getValue().size() > 1) {
        part.setVia(leg.from);
        part.setOverAttr(leg.over);
      }
    }
    move.erase();
  }

private:
  static constexpr size_t unassigned = SIZE_MAX;

  struct Leg {
    Rank from;
    RanksAttr to;
    RanksAttr over;
  };

  SmallVector<Leg> solve(RanksAttr holders, ArrayRef<Rank> to) {
    std::map<size_t, SmallVector<Rank>> targets;
    for (Rank rank : to)
      targets[copyOf[rank]].push_back(rank);
    SmallVector<Leg> legs;
    for (auto &[copy, ranks] : targets) {
      ArrayRef<Rank> all = holders.getValue();
      const Rank *own =
          std::ranges::find(all, copy, [&](Rank rank) { return copyOf[rank]; });
      Rank from = own == all.end() ? all.front() : *own;
      legs.push_back({from, RanksAttr::get(holders.getContext(), ranks),
                      RanksAttr::get(holders.getContext(),
                                     withRank(members[copy], from))});
    }
    return legs;
  }

  std::vector<size_t> copyOf;
  std::vector<std::vector<Rank>> members;
  DenseMap<std::pair<RanksAttr, RanksAttr>, SmallVector<Leg>> routes;
};

} // namespace

StringAttr familyOf(MoveOp move) {
  return move.targetOp().bufferOp().getLabelAttr();
}

SmallVector<MoveOp> unroutedMoves(TransitionOp transition) {
  SmallVector<MoveOp> moves;
  for (MoveOp move : transition.getOps<MoveOp>())
    if (!move.getFrom() && !move.getLocal())
      moves.push_back(move);
  return moves;
}

std::vector<Rank> presentRanks(TransitionOp transition) {
  std::vector<Rank> ranks = transition.servedRanks();
  for (MeshOp mesh : transition.getOps<MeshOp>())
    if (mesh.getSide() == Side::Train)
      llvm::append_range(ranks, mesh.getRanks());
  makeSet(ranks);
  return ranks;
}

MoveOp cloneMove(MoveOp move) {
  return cast<MoveOp>(OpBuilder(move).clone(*move));
}

MoveOp splitOff(MoveOp move, Range rows) {
  Box box = move.getBox();
  if (box[Row] == rows)
    return move;
  MoveOp part = rows.hi == box[Row].hi ? move : cloneMove(move);
  box[Row] = rows;
  part.setBox(box);
  return part;
}

void MoveLeveller::run(function_ref<void(MoveOp, Rank, RanksAttr)> assign) {
  DenseMap<RanksAttr, Balancer> balancers;
  for (auto &[key, moves] : batches) {
    RanksAttr ranks = key.first;
    std::ranges::stable_sort(moves, {},
                             [](MoveOp move) { return move.getFrom(); });
    std::vector<Load> loads;
    for (MoveOp move : moves) {
      Range rows = move.getBox()[Row];
      loads.push_back({rows, move.bytes() / rows.size(), move.getFrom()});
    }
    Balancer &balancer =
        balancers.try_emplace(ranks, ranks.getValue()).first->second;
    for (const Share &share : balancer.distribute(loads))
      assign(splitOff(moves[share.load], share.rows), share.rank, ranks);
  }
}

void routeAsGather(TransitionOp transition) {
  TrainerCopies copies(transition);
  for (MoveOp move : unroutedMoves(transition))
    copies.route(move);
}

Route routeOf(StreamOp stream) {
  MoveOp move = stream.lead();
  return {stream.getBy().value_or(Carrier::Send),
          move.getFrom(),
          move.getVia(),
          move.getTo(),
          move.getOver().value_or(ArrayRef<Rank>()),
          stream.bytes()};
}

std::vector<Route> routesOf(ArrayRef<MoveOp> moves) {
  DenseMap<std::tuple<RanksAttr, Attribute, Attribute, Attribute>, size_t> ids;
  std::vector<Route> routes;
  for (MoveOp move : moves) {
    auto [entry, isNew] =
        ids.try_emplace({move.getToAttr(), move.getFromAttr(),
                         move.getViaAttr(), move.getOverAttr()},
                        routes.size());
    if (isNew)
      routes.push_back({Carrier::Send, move.getFrom(), move.getVia(),
                        move.getTo(),
                        move.getOver().value_or(ArrayRef<Rank>())});
    routes[entry->second].bytes += move.bytes();
  }
  return routes;
}

} // namespace reshard::ir
