// Cuts a step's messages into NCCL groups of bounded size.
//
// Both ends of a message work out the same wave for it, and every rank issues
// one group per wave in ascending order, so groups cannot deadlock. A wave has
// at most one message for each peer and direction: NCCL 2.28 can hang on more,
// because ranks then batch them in different ways.

#ifndef RESHARD_RUNTIME_CUDA_WAVES_H
#define RESHARD_RUNTIME_CUDA_WAVES_H

#include "runtime/core/Transport.h"

namespace reshard::cuda {

/// The most peers that a rank sends to, or receives from, in one wave.
inline constexpr int peersPerWave = 128;

struct Wave {
  /// How many messages of the step went the same way before.
  int repeat = 0;
  /// The distance from sender to receiver, in units of peersPerWave.
  int band = 0;

  auto operator<=>(const Wave &) const = default;
};

struct Posting {
  Wave wave;
  bool sending = false;
  /// The peer's place among the members.
  int peerIndex = 0;
  const Message *message = nullptr;
};

/// Keeps its memory from step to step.
class WaveSorter {
public:
  /// `members` is ascending, and outlives the sorter.
  WaveSorter(Ranks members, Rank rank);

  /// The step's messages, wave by wave. They hold until the next call.
  std::span<const std::span<const Posting>> sort(const WireStep &step);

private:
  int indexOf(Rank rank) const;
  void add(std::span<const Message> messages, bool sending);

  Ranks members;
  int self;
  std::vector<int> repeats;
  std::vector<Posting> postings;
  std::vector<std::span<const Posting>> waves;
};

} // namespace reshard::cuda

#endif // RESHARD_RUNTIME_CUDA_WAVES_H
