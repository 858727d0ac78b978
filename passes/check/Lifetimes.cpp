#include "passes/check/Lifetimes.h"

#include "runtime/plan/Pipelining.h"
#include "runtime/plan/Slices.h"

#include <set>

namespace reshard {
namespace {

constexpr int64_t untouched = -1;

/// The earlier write of a rollout storage, or the later read of a train one.
int64_t combine(Side side, int64_t a, int64_t b) {
  bool earliest = side == Side::Rollout && a != untouched && b != untouched;
  return earliest ? std::min(a, b) : std::max(a, b);
}

/// Tells the shared storages of a rank apart: side, number and layer.
using StorageKey = std::tuple<Side, Id, int64_t>;

StorageKey keyOf(const Buffer &buffer, int64_t layer) {
  return {buffer.side, buffer.storage->id,
          buffer.storage->perLayer ? layer : 0};
}

} // namespace

void forEachAllocation(
    const Layouts &layouts,
    const std::function<void(const Buffer &, Rank, int64_t count)> &visit) {
  std::vector<std::set<StorageKey>> seen(layouts.worldSize);
  for (const Buffer &buffer : layouts.buffers) {
    if (buffer.isInbox())
      continue;
    Range layers{0, 0};
    if (buffer.storage)
      layers = buffer.storage->perLayer ? buffer.layers : Range{};
    for (Rank rank : layouts.rankSets[buffer.ranks]) {
      int64_t count = buffer.storage ? 0 : buffer.members();
      for (int64_t layer = layers.lo; layer < layers.hi; ++layer)
        count += seen[rank].insert(keyOf(buffer, layer)).second;
      visit(buffer, rank, count);
    }
  }
}

Lifetimes::Lifetimes(const Plan &plan)
    : layouts(plan.layouts), touches(layouts.buffers.size()),
      touchesOn(layouts.worldSize), buffersOn(layouts.worldSize) {
  int64_t firstRound = 0;
  for (const Phase &phase : plan.phases) {
    for (Id id : phase.measures) {
      const Piece &piece = layouts.pieces[id];
      for (Box box = piece.box; !box[Layer].empty(); ++box[Layer].lo)
        touch(id, piece.ranks, box, firstRound, {0, 0}, 1);
    }
    for (const Stream &stream : phase.streams) {
      for (const Slice &slice : slicesOf(layouts, stream.moves)) {
        // A pipeline may pack late, and unpack early.
        touch(slice.move->source, stream.pack.ranks, slice.box,
              firstRound + lagOf(phase), slice.bytes, stream.window);
        touch(slice.move->target, stream.unpack.ranks, slice.box, firstRound,
              slice.bytes, stream.window);
      }
    }
    firstRound += ticksOf(phase);
  }

  for (Id id = 0; id < std::ssize(layouts.buffers); ++id) {
    if (layouts.buffers[id].side != Side::Workspace &&
        !layouts.buffers[id].isInbox())
      for (Rank rank : layouts.rankSets[layouts.buffers[id].ranks])
        buffersOn[rank].push_back(id);
    for (const auto &[ranks, rounds] : touches[id])
      for (Rank rank : layouts.rankSets[ranks])
        touchesOn[rank].emplace_back(id, &rounds);
  }
}

/// The first layer of `box` lies at `bytes` of a stream.
void Lifetimes::touch(Id pieceId, Id ranks, const Box &box, int64_t firstRound,
                      Range bytes, int64_t window) {
  const Piece &piece = layouts.pieces[pieceId];
  const Buffer &buffer = layouts.bufferOf(piece);
  if (buffer.side == Side::Workspace)
    return;
  Rounds &rounds = touches[piece.buffer][ranks];
  rounds.resize(buffer.members(), untouched);

  Address corner = locate(buffer, piece, box);
  int64_t member = (corner.layer - buffer.layers.lo) * buffer.experts.size() +
                   corner.expert - buffer.experts.lo;
  int64_t members = buffer.experts.size() > 1 ? box[Expert].size() : 1;
  int64_t each = bytes.size() / members;
  for (int64_t i = 0; i < members; ++i) {
    int64_t at = bytes.lo + i * each;
    if (buffer.side == Side::Train && each > 0)
      at += each - 1;
    rounds[member + i] =
        combine(buffer.side, rounds[member + i], firstRound + at / window);
  }
}

Lifetimes::Rounds Lifetimes::roundsOn(Rank rank, Id id) const {
  const Buffer &buffer = layouts.buffers[id];
  Rounds rounds(buffer.members(), untouched);
  for (const auto &entry :
       std::ranges::equal_range(touchesOn[rank], id, {},
                                [](const auto &pair) { return pair.first; }))
    for (size_t i = 0; i < rounds.size(); ++i)
      rounds[i] = combine(buffer.side, rounds[i], (*entry.second)[i]);
  return rounds;
}

std::vector<LiveWeights> Lifetimes::curve(Rank rank) const {
  std::map<int64_t, LiveWeights> changes{{0, {}}};
  std::map<int64_t, int64_t> leaving;
  auto count = [&](const Buffer &buffer, int64_t round) {
    if (buffer.side == Side::Rollout)
      changes[std::max<int64_t>(round, 0)].rollout += storageBytes(buffer);
    else
      leaving[round + 1] += storageBytes(buffer);
  };
  std::map<StorageKey, std::pair<const Buffer *, int64_t>> shared;
  for (Id id : buffersOn[rank]) {
    const Buffer &buffer = layouts.buffers[id];
    int64_t member = 0;
    for (int64_t round : roundsOn(rank, id)) {
      if (!buffer.storage) {
        count(buffer, round);
        continue;
      }
      int64_t layer = buffer.layers.lo + member++ / buffer.experts.size();
      int64_t &known = shared.try_emplace(keyOf(buffer, layer), &buffer, round)
                           .first->second.second;
      known = combine(buffer.side, known, round);
    }
  }
  for (const auto &[key, use] : shared)
    count(*use.first, use.second);
  for (auto [round, bytes] : leaving) {
    changes[0].train += bytes;
    changes[layouts.train.flatStorage ? leaving.rbegin()->first : round]
        .train -= bytes;
  }

  std::vector<LiveWeights> curve;
  LiveWeights live;
  for (auto [round, change] : changes) {
    live = {round, live.train + change.train, live.rollout + change.rollout};
    curve.push_back(live);
  }
  return curve;
}

} // namespace reshard
