#include "passes/support/Groups.h"

#include "passes/support/Routing.h"

#include "llvm/ADT/BitVector.h"

using namespace mlir;

namespace reshard::ir {
namespace {

/// What a rank takes in less time than a tick costs anyway.
constexpr int64_t tinyBytes = 2 << 20;

struct Group {
  Moves moves;
  llvm::BitVector takers;
  /// The most that one rank takes.
  int64_t bytes = 0;
};

/// Puts each kind of piece into the first group whose takers are all others.
std::vector<Group> separateKinds(ArrayRef<Moves> families, int32_t worldSize) {
  struct Kind {
    DenseMap<RanksAttr, int64_t> bytesByTakers;
    int64_t bytes = 0;
    size_t group = 0;
  };
  llvm::MapVector<RanksAttr, Kind> kinds;
  for (const Moves &family : families)
    for (MoveOp move : family)
      kinds[move.targetOp().holders()].bytesByTakers[move.getToAttr()] +=
          move.bytes();
  std::vector<std::pair<RanksAttr, Kind *>> bySize;
  for (auto &[holders, kind] : kinds) {
    for (auto [to, bytes] : kind.bytesByTakers)
      kind.bytes +=
          bytes / std::ssize(holders.getValue()) * std::ssize(to.getValue());
    bySize.emplace_back(holders, &kind);
  }
  std::ranges::stable_sort(bySize, std::greater(), [](const auto &entry) {
    return entry.second->bytes;
  });

  std::vector<Group> groups;
  for (auto [holders, kind] : bySize) {
    Ranks ranks = holders.getValue();
    auto group = std::ranges::find_if(groups, [&](const Group &other) {
      return std::ranges::none_of(
          ranks, [&](Rank rank) { return other.takers[rank]; });
    });
    if (group == groups.end())
      group = groups.insert(group, {.takers = llvm::BitVector(worldSize)});
    for (Rank rank : ranks)
      group->takers.set(rank);
    group->bytes = std::max(group->bytes, kind->bytes);
    kind->group = group - groups.begin();
  }
  for (const Moves &family : families)
    for (MoveOp move : family)
      groups[kinds[move.targetOp().holders()].group].moves.push_back(move);
  return groups;
}

/// Whether its origins hold parts of most kinds of piece, as when rows become
/// columns. They then load all rails alike, and others' only a few.
bool scatters(const Moves &family) {
  DenseSet<Rank> origins;
  DenseSet<RanksAttr> kinds;
  DenseSet<std::pair<Rank, RanksAttr>> pairs;
  for (MoveOp move : family)
    if (std::optional<Rank> from = move.getFrom()) {
      origins.insert(*from);
      kinds.insert(move.targetOp().holders());
      pairs.insert({*from, move.targetOp().holders()});
    }
  return 2 * pairs.size() > origins.size() * kinds.size();
}

} // namespace

SortedMoves::SortedMoves(TransitionOp transition) {
  struct Family {
    Moves moves;
    /// Of its largest tensor.
    int64_t bytes = 0;
  };
  llvm::MapVector<StringAttr, Family> byName;
  std::map<int32_t, Moves> byBatch;
  for (MoveOp move : transition.getOps<MoveOp>()) {
    PieceOp target = move.targetOp();
    BufferOp buffer = target.bufferOp();
    if (int32_t batch = buffer.getBatch().value_or(0)) {
      byBatch[batch].push_back(move);
    } else if (buffer.getSide() != Side::Rollout) {
      (target.tensorOp().role() == TensorRole::BlockScale ? scales : factors)
          .push_back(move);
    } else {
      Family &family = byName[familyOf(move)];
      int64_t bytes = byteWidth(buffer.getDtype());
      for (int64_t size : buffer.getShape())
        bytes *= size;
      family.bytes = std::max(family.bytes, bytes);
      family.moves.push_back(move);
    }
  }
  auto bySize = byName.takeVector();
  std::ranges::stable_sort(bySize, std::greater(), [](const auto &entry) {
    return entry.second.bytes;
  });
  for (auto &[name, family] : bySize)
    families.push_back(std::move(family.moves));
  for (auto &[number, moves] : byBatch)
    batches.push_back(std::move(moves));
}

bool mergesLarge(TransitionOp transition) {
  return transition.enables(Optimization::Merge) && !transition.getGather() &&
         transition.getRolloutMemory() != RolloutMemory::Managed;
}

std::vector<Moves> groupForPipeline(TransitionOp transition,
                                    const SortedMoves &sorted) {
  std::vector<Moves> phases;
  auto addAll = [&](ArrayRef<Moves> families, size_t atOnce) {
    Moves tiny;
    for (; !families.empty(); families = families.drop_front(atOnce))
      for (Group &group : separateKinds(families.take_front(atOnce),
                                        transition.getWorldSize()))
        if (group.bytes < tinyBytes && transition.enables(Optimization::Merge))
          tiny.append(group.moves);
        else
          phases.push_back(std::move(group.moves));
    if (!tiny.empty())
      phases.push_back(std::move(tiny));
  };
  if (mergesLarge(transition)) {
    std::array<std::vector<Moves>, 2> alike;
    for (const Moves &family : sorted.families)
      alike[scatters(family) != scatters(sorted.families.front())].push_back(
          family);
    for (const std::vector<Moves> &families : alike)
      addAll(families, families.size());
  } else {
    addAll(sorted.families, 1);
  }
  for (const Moves &batch : sorted.batches)
    addAll(batch, 1);
  return phases;
}

bool crossesHosts(const Cluster &cluster, ArrayRef<MoveOp> moves) {
  return llvm::any_of(moves, [&](MoveOp move) {
    std::optional<Rank> from = move.getFrom();
    return from &&
           (cluster.hostOf(*from) != cluster.hostOf(move.getTo().front()) ||
            cluster.hostOf(*from) != cluster.hostOf(move.getTo().back()));
  });
}

} // namespace reshard::ir
