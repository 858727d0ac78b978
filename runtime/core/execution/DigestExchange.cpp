// Every origin says what each of its takers should have, as one sum, and every
// taker what it has. The first process adds those up and names the ranks whose
// sums differ. Only they read their origins' digests, and so do takers that
// have skipped a part, whose sums say nothing.

#include "runtime/core/execution/DigestExchange.h"

#include "runtime/core/support/Serialization.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace reshard {

/// Each of them may read a key of every rank.
constexpr int64_t mostRanksExplained = 8;

static uint64_t checksumOf(StreamKey stream, const Digests &digests) {
  return XXH3_64bits_withSeed(digests.data(), digests.size() * sizeof(int64_t),
                              (stream.first << 32) + stream.second);
}

static bool skipsAny(const std::vector<TakenDigests> *taken) {
  return taken && std::ranges::any_of(*taken, [](const TakenDigests &stream) {
           return !stream.skipped.empty();
         });
}

/// Whether the process has skipped a part, and then pairs of a rank and an
/// amount. A rank's amounts add up to 0 if all is well.
static std::string encodeSums(bool skips,
                              const std::map<Rank, uint64_t> &sums) {
  Encoder encoder;
  encoder.number(skips);
  for (auto [rank, sum] : sums)
    encoder.number(rank).number(static_cast<int64_t>(sum));
  return encoder.bytes;
}

static void publish(Coordinator &coordinator,
                    const std::vector<SentDigests> *sent,
                    const std::vector<TakenDigests> *taken) {
  Rank rank = coordinator.members.self().rank;
  std::map<Rank, uint64_t> sums;
  if (sent) {
    Encoder details;
    for (const SentDigests &stream : *sent) {
      details.number(stream.stream.first)
          .number(stream.stream.second)
          .numbers(stream.digests);
      uint64_t checksum = checksumOf(stream.stream, stream.digests);
      for (Rank taker : stream.takers)
        sums[taker] += checksum;
    }
    coordinator.store.set(concat("digests/", rank), details.bytes);
  }
  if (taken)
    for (const TakenDigests &stream : *taken)
      sums[rank] -= checksumOf(stream.stream, stream.digests);
  coordinator.store.set(concat("sums/", coordinator.members.index),
                        encodeSums(skipsAny(taken), sums));
}

static std::vector<int64_t> ranksThatDiffer(Coordinator &coordinator,
                                            Rank numRanks) {
  std::vector<uint64_t> sums(numRanks);
  std::vector<bool> skips(numRanks);
  for (Process process = 0; process < coordinator.members.size(); ++process) {
    Decoder in(coordinator.store.require(concat("sums/", process)));
    if (in.number() != 0)
      skips.at(coordinator.members[process].rank) = true;
    while (!in.done()) {
      int64_t rank = in.number();
      sums.at(rank) += in.number();
    }
  }
  std::vector<int64_t> ranks;
  for (Rank rank = 0; rank < numRanks; ++rank)
    if (sums[rank] != 0 && !skips[rank])
      ranks.push_back(rank);
  return ranks;
}

static std::vector<std::pair<size_t, size_t>>
fragmentsThatDiffer(StoreClient &store,
                    const std::vector<TakenDigests> &taken) {
  std::map<Rank, std::map<StreamKey, Digests>> sources;
  std::vector<std::pair<size_t, size_t>> fragments;
  for (size_t index = 0; index < taken.size(); ++index) {
    const auto &[stream, origin, digests, skipped] = taken[index];
    auto [source, isNew] = sources.try_emplace(origin);
    for (Decoder in(isNew ? store.require(concat("digests/", origin)) : "");
         !in.done();) {
      StreamKey key{in.number(), in.number()};
      source->second[key] = in.numbers();
    }
    const Digests &expected = source->second[stream];
    for (size_t i = 0; i < digests.size(); ++i)
      if ((i >= expected.size() || expected[i] != digests[i]) &&
          !std::ranges::binary_search(skipped, i))
        fragments.emplace_back(index, i);
  }
  return fragments;
}

DigestVerdict exchangeDigests(Coordinator &coordinator, const Roles &roles,
                              const std::vector<SentDigests> *sent,
                              const std::vector<TakenDigests> *taken,
                              const std::optional<Error> &refusal,
                              bool explainAll) {
  if (!refusal)
    publish(coordinator, sent, taken);
  coordinator.barrier.wait({.refusal = refusal});
  std::vector<int64_t> ranks;
  if (coordinator.members.index == 0)
    ranks = ranksThatDiffer(coordinator, roles.numRanks());
  if (!ranks.empty())
    coordinator.store.set("differing", Encoder().numbers(ranks).bytes);
  bool anyDiffers = coordinator.barrier.wait({.flag = !ranks.empty()});
  if (skipsAny(taken)) {
    auto fragments = fragmentsThatDiffer(coordinator.store, *taken);
    return {!fragments.empty(), std::move(fragments)};
  }
  if (!anyDiffers || !taken)
    return {};
  ranks = Decoder(coordinator.store.require("differing")).numbers();
  auto place = std::ranges::find(ranks, coordinator.members.self().rank);
  if (place == ranks.end() ||
      (!explainAll && place - ranks.begin() >= mostRanksExplained))
    return {place != ranks.end()};
  return {true, fragmentsThatDiffer(coordinator.store, *taken)};
}

} // namespace reshard
