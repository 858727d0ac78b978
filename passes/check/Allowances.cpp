#include "passes/check/Allowances.h"

#include "passes/check/Lifetimes.h"
#include "runtime/plan/Kept.h"
#include "runtime/plan/Overheads.h"

namespace reshard {

/// Adds the descriptors for windows that arrive in parts. A rank cuts one only
/// where what it gets in one step meets what it gets in another.
static void addCutWindows(const RankSets &sets, const Phase &phase,
                          std::vector<int64_t> &tables) {
  std::vector<std::vector<std::pair<int64_t, size_t>>> arrivals(tables.size());
  for (size_t step = 0; step < phase.steps.size(); ++step)
    for (const Forward &forward : phase.steps[step].forwards)
      for (size_t i = 0; Rank rank : sets[forward.to.ranks])
        arrivals[rank].emplace_back(forward.to.offsetAt(i++), step);
  for (size_t rank = 0; rank < tables.size(); ++rank) {
    std::ranges::sort(arrivals[rank]);
    for (size_t i = 1; i < arrivals[rank].size(); ++i)
      if (arrivals[rank][i].second != arrivals[rank][i - 1].second)
        tables[rank] += 6 * phase.rounds * descriptorBytes;
  }
}

/// A device keeps a descriptor for each tensor of each move, and cutting a move
/// at the edge of a window makes up to five more.
std::vector<int64_t> tableBytes(const Plan &plan) {
  const Layouts &layouts = plan.layouts;
  std::map<Id, int64_t> bytesBySet;
  for (const Phase &phase : plan.phases) {
    for (const Stream &stream : phase.streams) {
      int64_t copies = 5 * (phase.rounds - 1);
      bool transforms = false;
      for (const Move &move : stream.moves) {
        const Piece &source = layouts.pieces[move.source];
        copies += move.box[Layer].size() * move.box[Expert].size();
        transforms |= source.scales != noId || source.loraA != noId;
      }
      bytesBySet[stream.pack.ranks] +=
          copies * (transforms ? transformDescriptorBytes : descriptorBytes);
      bytesBySet[stream.unpack.ranks] += copies * descriptorBytes;
    }
    for (Id id : phase.measures) {
      const Piece &piece = layouts.pieces[id];
      bytesBySet[piece.ranks] += piece.box[Layer].size() *
                                 piece.box[Expert].size() *
                                 transformDescriptorBytes;
    }
  }
  std::vector<int64_t> tables(layouts.worldSize);
  for (const Phase &phase : plan.phases)
    if (phase.pipelined)
      addCutWindows(layouts.rankSets, phase, tables);
  for (auto [ranks, bytes] : bytesBySet)
    for (Rank rank : layouts.rankSets[ranks])
      tables[rank] += bytes;
  return tables;
}

std::vector<int64_t> connectionBytes(const Plan &plan) {
  std::vector<int64_t> connections(plan.layouts.worldSize);
  const Cluster &cluster = plan.cluster;
  const RankSets &sets = plan.layouts.rankSets;
  auto connect = [&](Rank a, Rank b) {
    int64_t bytes = cluster.hostOf(a) == cluster.hostOf(b)
                        ? cluster.localPeerMemory
                        : cluster.remotePeerMemory;
    connections[a] += bytes;
    connections[b] += bytes;
  };

  size_t world = connections.size();
  std::vector<bool> connected(world * world);
  auto connectOnce = [&](Rank from, Id ranks) {
    for (Rank to : sets[ranks])
      if (auto pair =
              connected[std::min(from, to) * world + std::max(from, to)];
          !pair && from != to) {
        pair = true;
        connect(from, to);
      }
  };
  for (const Phase &phase : plan.phases)
    for (const Step &step : phase.steps) {
      for (const Send &send : step.sends)
        connectOnce(send.from, send.to.ranks);
      for (const Forward &forward : step.forwards)
        connectOnce(forward.from, forward.to.ranks);
    }
  // Each group has a communicator of its own, which connects a ring.
  for (Id group : plan.groups) {
    Ranks ring = sets[group];
    for (size_t i = ring.size() == 2 ? 1 : 0; i < ring.size(); ++i)
      connect(ring[i], ring[(i + 1) % ring.size()]);
  }
  return connections;
}

std::vector<int64_t> keptBytes(const Plan &plan) {
  const Layouts &layouts = plan.layouts;
  std::vector<int64_t> bytes(layouts.worldSize);
  KeptSpans spans(plan);
  for (Id id : spans.buffers()) {
    const Buffer &buffer = layouts.buffers[id];
    for (Rank rank : layouts.rankSets[buffer.ranks])
      bytes[rank] += buffer.members() * spans.on(id, rank).size() *
                     byteWidth(buffer.dtype);
  }
  return bytes;
}

std::vector<Rounding> roundingBytes(const Plan &plan) {
  // A weight, its gradient, its master copy and two moments.
  constexpr int64_t storagesPerWeight = 5;
  const Layouts &layouts = plan.layouts;
  std::vector<Rounding> roundings(layouts.worldSize);
  std::vector<int64_t> small(layouts.worldSize), large(layouts.worldSize);
  forEachAllocation(
      layouts, [&](const Buffer &buffer, Rank rank, int64_t count) {
        int64_t bytes = storageBytes(buffer);
        int64_t block = roundUp(bytes, torchBlockBytes);
        // A view's gradient and moments may each be an allocation of its own.
        if (buffer.side == Side::Train && (block != bytes || buffer.storage))
          roundings[rank].train +=
              buffer.members() * storagesPerWeight * torchBlockBytes;
        if (buffer.side != Side::Rollout)
          return;
        roundings[rank].rollout += count * (block - bytes);
        (block <= torchSmallBlockBytes ? small : large)[rank] += count * block;
      });
  for (Rank rank = 0; rank < layouts.worldSize; ++rank) {
    Rounding &rounding = roundings[rank];
    if (plan.memory.rollout != RolloutMemory::Managed) {
      int64_t blocks = small[rank] + large[rank];
      rounding.rollout += roundUp(blocks, driverPageBytes) - blocks;
      continue;
    }
    rounding.partialRollout = rounding.rollout;
    for (auto [bytes, page] : {std::pair(small[rank], driverPageBytes),
                               std::pair(large[rank], torchLargePageBytes)}) {
      rounding.rollout += roundUp(bytes, page) - bytes;
      rounding.partialRollout += bytes > 0 ? page : 0;
    }
  }
  return roundings;
}

} // namespace reshard
