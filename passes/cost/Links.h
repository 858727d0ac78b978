// The one model of a cluster's links, by which the passes choose and the
// simulator times.

#ifndef RESHARD_PASSES_COST_LINKS_H
#define RESHARD_PASSES_COST_LINKS_H

#include "runtime/plan/Plan.h"

namespace reshard {

enum class Resource : uint8_t { DeviceMemory, LocalLink, Nic, Pcie, Host };

/// Such as `NIC`.
std::string_view resourceName(Resource resource);

/// A stretch of time, and what holds it up.
struct StageCost {
  double seconds = 0;
  Resource resource = Resource::DeviceMemory;
  Rank rank = 0;

  void keepSlower(StageCost other) {
    if (other.seconds > seconds)
      *this = other;
  }
};

/// What the host spends on enqueuing a round's copies and events, and on one
/// NCCL group or collective, for which NCCL starts a thread. Both are assumed.
inline constexpr double roundHostSeconds = 20e-6;
inline constexpr double callHostSeconds = 30e-6;

/// The first of the ranks that share a NIC with `rank`, which stands for it.
Rank nicOf(const Cluster &cluster, Rank rank);

/// How many NICs the ranks of one host have among them.
int64_t countNics(const Cluster &cluster, Ranks ranks);

/// Numbers each direction of each link.
class Links {
public:
  /// With `overlaps`, one communicator carries all messages.
  Links(const Cluster &cluster, int32_t worldSize, bool overlaps);

  size_t numRanks() const { return nics.size(); }
  size_t size() const { return numKinds * numRanks(); }
  size_t nicIn(Rank rank) const { return numKinds * nics[rank] + NicIn; }
  size_t nicOut(Rank rank) const { return numKinds * nics[rank] + NicOut; }
  static size_t localIn(Rank rank) { return numKinds * rank + LocalIn; }
  static size_t localOut(Rank rank) { return numKinds * rank + LocalOut; }
  const Link &operator[](size_t link) const {
    return link % numKinds < LocalIn ? cluster.nic : cluster.local;
  }
  static StageCost blame(size_t link, double seconds);

  bool isRemote(Rank from, Rank to) const { return firsts[from] != firsts[to]; }
  /// The most that one message gets of the links that it takes.
  double peerBandwidth(Rank from, Rank to) const;

  /// A message to another host leaves by the NIC of the receiver's rail, which
  /// it may first have to reach within its own host. This is that NIC's rank.
  Rank exitOf(Rank from, Rank to) const {
    Rank exit = firsts[from] + to - firsts[to];
    return exit >= std::ssize(nics) || nics[exit] == nics[from] ? from : exit;
  }

  template <typename Visit>
  void forEach(Rank from, Rank to, Visit visit) const {
    Rank exit = to;
    if (isRemote(from, to)) {
      exit = exitOf(from, to);
      visit(nicIn(to));
      visit(nicOut(exit));
    }
    if (exit != from) {
      visit(localIn(exit));
      visit(localOut(from));
    }
  }

  const Cluster &cluster;
  const bool overlaps;

private:
  enum Kind : uint8_t { NicIn, NicOut, LocalIn, LocalOut };
  static constexpr size_t numKinds = 4;

  /// By rank: the first rank of its NIC, and of its host.
  std::vector<Rank> nics;
  std::vector<Rank> firsts;
};

/// The time that each link is busy with some messages, in whatever order.
class LinkLoad {
public:
  explicit LinkLoad(const Links &links);

  void add(Rank from, Rank to, double bytes);
  void add(size_t link, double bytes) {
    seconds[link] += bytes / (*links)[link].bandwidth;
  }
  void add(const LinkLoad &other);
  double busiestSeconds() const { return std::ranges::max(seconds); }

private:
  const Links *links;
  /// By link, and then, where channels limit them, by pair of a host's ranks.
  std::vector<double> seconds;
};

/// A collective as NCCL's rings run it. They enter each host by as many NICs as
/// the group has on every host, and use the links within it at the same time.
class Ring {
public:
  Ring(const Cluster &cluster, Ranks group);

  /// What passes each member, if `bytes` is as in a Collective.
  double passing(CollectiveKind kind, double bytes) const;
  StageCost cost(CollectiveKind kind, double bytes) const;

  std::vector<Ranks> hosts;

private:
  const Cluster &cluster;
  Ranks group;
  double bandwidth;
  Resource limit = Resource::LocalLink;
};

} // namespace reshard

#endif // RESHARD_PASSES_COST_LINKS_H
