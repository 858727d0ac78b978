#include "runtime/core/execution/Replicas.h"

#include "runtime/core/execution/Digester.h"
#include "runtime/core/support/Serialization.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace reshard {
namespace {

/// One layer of a train piece.
struct Replica {
  Id piece = noId;
  int64_t layer = 0;
};

/// Replicas with equal bytes, which are also cut alike.
using Group = std::vector<Replica>;

std::vector<Group> groupsOf(const Layouts &layouts) {
  std::map<std::tuple<Id, std::array<Range, copyDims>, DType, bool>,
           std::vector<Id>>
      alike;
  for (Id id = 0; id < std::ssize(layouts.pieces); ++id) {
    const Piece &piece = layouts.pieces[id];
    if (const Buffer &buffer = layouts.bufferOf(piece);
        buffer.side == Side::Train)
      alike[{piece.tensor,
             {piece.box[Expert], piece.box[Row], piece.box[Col]},
             buffer.dtype,
             buffer.perExpert()}]
          .push_back(id);
  }
  std::vector<Group> groups;
  for (const auto &[key, ids] : alike) {
    auto isSingle = [&](Id id) {
      return layouts.rankSets[layouts.pieces[id].ranks].size() < 2;
    };
    if (ids.size() == 1 && isSingle(ids[0]))
      continue;
    std::map<int64_t, Group> byLayer;
    for (Id id : ids)
      for (Range layers = layouts.pieces[id].box[Layer]; !layers.empty();
           ++layers.lo)
        byLayer[layers.lo].push_back({id, layers.lo});
    for (auto &[layer, group] : byLayer)
      if (group.size() > 1 || !isSingle(group[0].piece))
        groups.push_back(std::move(group));
  }
  return groups;
}

/// Pairs of a group and the digest of one of this rank's replicas in it.
std::string digestOwn(Binding &binding, std::span<const Group> groups) {
  const Layouts &layouts = binding.plan->layouts;
  Digester digester(binding);
  std::vector<std::pair<size_t, size_t>> counts;
  for (size_t index = 0; index < groups.size(); ++index)
    for (auto [id, layer] : groups[index]) {
      const Piece &piece = layouts.pieces[id];
      if (!contains(layouts.rankSets[piece.ranks], binding.rank))
        continue;
      Move whole{id, id, piece.box, layouts.bufferOf(piece).dtype};
      whole.box[Layer] = {layer, layer + 1};
      std::vector<Fragment> fragments;
      cutForDigests(layouts, slicesOf(layouts, {&whole, 1}).front(), fragments);
      for (const Fragment &fragment : fragments)
        digester.addTarget(fragment, Side::Train);
      counts.emplace_back(index, fragments.size());
    }
  Digests digests = digester.finish();
  Encoder out;
  const int64_t *next = digests.data();
  for (auto [index, count] : counts)
    out.number(index).number(
        XXH3_64bits(std::exchange(next, next + count), count * sizeof *next));
  return out.bytes;
}

std::string keyOf(Rank rank) { return concat("replicas/", rank); }

std::string nameOf(const Layouts &layouts, Replica replica) {
  const Piece &piece = layouts.pieces[replica.piece];
  const Tensor &tensor = layouts.tensors[piece.tensor];
  std::string name =
      instanceName(tensor.name, replica.layer, piece.box[Expert].lo);
  return piece.box[Expert].size() > 1
             ? concat(name, " (among experts ", piece.box[Expert], ')')
             : name;
}

std::optional<Error> findDifferences(Binding &binding,
                                     std::span<const Group> groups) {
  const Layouts &layouts = binding.plan->layouts;
  std::vector<std::optional<std::pair<int64_t, Rank>>> firsts(groups.size());
  std::set<std::string> names;
  std::vector<Rank> ranks;
  for (Rank rank : layouts.train.ranks)
    for (Decoder in(binding.coordinator->store.require(keyOf(rank)));
         !in.done();) {
      int64_t group = in.number(), digest = in.number();
      auto &first = firsts.at(group);
      if (!first)
        first = {digest, rank};
      if (first->first == digest)
        continue;
      names.insert(nameOf(layouts, groups[group].front()));
      ranks.insert(ranks.end(), {first->second, rank});
    }
  if (names.empty())
    return std::nullopt;
  makeSet(ranks);
  return Error(
      ErrorKind::Mismatch,
      concat(
          "the trainer's replicas differ, among ", nameRanks(ranks), ", in ",
          listOf(names, "and"),
          ". A plan may read any replica; finish the trainer's pending gather "
          "or broadcast first, or give the layout that it really has"),
      ranks);
}

} // namespace

void compareReplicas(Binding &binding) {
  // An engine of a background plan meets none of the trainer's ranks.
  if (binding.image && binding.rollout)
    return;
  std::vector<Group> groups = groupsOf(binding.plan->layouts);
  if (groups.empty())
    return;
  Coordinator &coordinator = *binding.coordinator;
  std::optional<Error> refusal = refusalOf([&] {
    if (!binding.train)
      return;
    if (binding.releaseCache)
      binding.releaseCache();
    coordinator.store.set(keyOf(binding.rank), digestOwn(binding, groups));
  });
  if (refusal && refusal->kind != ErrorKind::Memory)
    throw Error(*refusal);
  binding.scratch.device.reset();
  coordinator.barrier.wait({.refusal = refusal});
  std::optional<Error> verdict;
  if (coordinator.members.index == 0)
    verdict = findDifferences(binding, groups);
  coordinator.settle();
  coordinator.barrier.announce(verdict);
}

} // namespace reshard
