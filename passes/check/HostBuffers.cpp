#include "passes/check/HostBuffers.h"

#include "dialect/Quantities.h"
#include "passes/check/Finding.h"
#include "runtime/plan/Images.h"

#include <utility>

namespace reshard {
namespace {

void checkSizes(const Plan &plan) {
  std::vector<Rank> trainers = plan.layouts.train.ranks;
  makeSet(trainers);
  std::vector<const HostBuffer *> owners(plan.layouts.worldSize);
  for (const HostBuffer &buffer : plan.hostBuffers)
    for (Rank rank : plan.layouts.rankSets[buffer.ranks]) {
      if (const HostBuffer *first = std::exchange(owners[rank], &buffer))
        throw Finding(&buffer, "rank ", rank, " has two host buffers")
            .note(first, "the first is here");
      Side side = contains(trainers, rank) ? Side::Train : Side::Rollout;
      if (int64_t needed = spareBytes(plan.mode, side, buffer.image);
          buffer.spare < needed)
        throw Finding(&buffer, "rank ", rank, " has ", buffer.spare,
                      " spare bytes, but deltas of its image need ", needed);
    }
}

void checkApart(const Plan &plan) {
  struct Use {
    Range bytes;
    const Places *places;
  };
  std::vector<std::vector<Use>> byRank(plan.layouts.worldSize);
  for (const Phase &phase : plan.phases) {
    if (!phase.background)
      continue;
    for (const Stream &stream : phase.streams)
      for (const Places *places : {&stream.pack, &stream.unpack})
        for (size_t i = 0; Rank rank : plan.layouts.rankSets[places->ranks]) {
          int64_t offset = places->offsetAt(i++);
          byRank[rank].push_back({{offset, offset + stream.window}, places});
        }
  }
  for (size_t rank = 0; rank < byRank.size(); ++rank) {
    std::vector<Use> &uses = byRank[rank];
    std::ranges::stable_sort(uses, {}, &Use::bytes);
    for (size_t i = 1; i < uses.size(); ++i)
      if (uses[i].bytes.lo < uses[i - 1].bytes.hi)
        throw Finding(uses[i].places, "two streams share byte ",
                      uses[i].bytes.lo, " of the image of rank ", rank)
            .note(uses[i - 1].places, "the other is here");
  }
}

/// The most on one host, if each has so many consecutive ranks.
int64_t fullestHost(std::span<const int64_t> byRank, int64_t ranksPerHost) {
  int64_t most = 0, sum = 0;
  for (int64_t rank = 0; rank < std::ssize(byRank); ++rank) {
    sum = byRank[rank] + (rank % ranksPerHost == 0 ? 0 : sum);
    most = std::max(most, sum);
  }
  return most;
}

std::vector<int64_t> bytesByRank(const Plan &plan, bool withSpare) {
  std::vector<int64_t> bytes(plan.layouts.worldSize);
  for (const HostBuffer &buffer : plan.hostBuffers)
    for (Rank rank : plan.layouts.rankSets[buffer.ranks])
      bytes[rank] = buffer.image + (withSpare ? buffer.spare : 0);
  return bytes;
}

} // namespace

void checkHostBuffers(const Plan &plan) {
  if (plan.mode == SyncMode::Blocking)
    return;
  checkSizes(plan);
  checkApart(plan);
}

std::vector<int64_t> hostBufferBytes(const Plan &plan) {
  return bytesByRank(plan, /*withSpare=*/true);
}

std::string waysToPinLess(const Plan &plan, int64_t limit) {
  if (plan.mode == SyncMode::Blocking)
    return "";
  std::string ways;
  int64_t ranks = std::min(plan.cluster.ranksPerHost, plan.layouts.worldSize);
  if (int64_t whole = fullestHost(bytesByRank(plan, false), ranks);
      plan.mode == SyncMode::Delta && whole <= limit)
    ways += concat("; --background without --delta takes ", formatBytes(whole));
  std::vector<int64_t> bytes = hostBufferBytes(plan);
  int64_t fewer = ranks;
  while (fewer > 0 && fullestHost(bytes, fewer) > limit)
    --fewer;
  if (fewer > 0 && fewer < ranks)
    ways += concat("; hosts with ", fewer, " of the ranks each take ",
                   formatBytes(fullestHost(bytes, fewer)));
  return ways + "; a blocking sync keeps no weights on the host";
}

} // namespace reshard
