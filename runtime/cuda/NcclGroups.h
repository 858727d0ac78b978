// Cuts a step's messages into NCCL groups of bounded size.
//
// Both ends of a message work out the same key for it, and every rank issues
// one group for each key, in ascending order and on one CUDA stream. So groups
// cannot deadlock, even though they use two communicators. A group has at most
// one message for each peer and direction: NCCL 2.28 can hang on more, because
// ranks then batch them in different ways.

#ifndef RESHARD_RUNTIME_CUDA_NCCLGROUPS_H
#define RESHARD_RUNTIME_CUDA_NCCLGROUPS_H

#include "runtime/core/Transport.h"
#include "runtime/plan/Channels.h"

namespace reshard::cuda {

struct NcclGroupKey {
  /// How many messages of the step went the same way before.
  int repeat = 0;
  /// Whether the messages stay on a host, and so take its communicator.
  bool local = false;
  /// As bandOf says.
  int band = 0;

  auto operator<=>(const NcclGroupKey &) const = default;
};

/// An ncclSend or an ncclRecv.
struct NcclCall {
  NcclGroupKey key;
  bool sending = false;
  const Message *message = nullptr;
};

using NcclGroup = std::span<const NcclCall>;

/// Keeps its memory from step to step.
class NcclGrouper {
public:
  /// `hostMates` are the members on this rank's host. Both are ascending, and
  /// outlive the grouper. With
  /// `overlapsLinks`, no message counts as local.
  NcclGrouper(Ranks members, Ranks hostMates, Rank rank,
              bool overlapsLinks = false);

  /// The step's messages with others, group by group. They hold until the next
  /// call.
  std::span<const NcclGroup> group(const WireStep &step);

private:
  int indexOf(Rank rank) const;
  void add(std::span<const Message> messages, bool sending, bool manyPeers);

  Ranks members;
  Ranks hostMates;
  int self;
  bool overlapsLinks;
  std::vector<int> repeats;
  std::vector<NcclCall> calls;
  std::vector<NcclGroup> groups;
};

} // namespace reshard::cuda

#endif // RESHARD_RUNTIME_CUDA_NCCLGROUPS_H
