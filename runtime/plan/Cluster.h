// The machines that a plan was compiled for.

#ifndef RESHARD_RUNTIME_PLAN_CLUSTER_H
#define RESHARD_RUNTIME_PLAN_CLUSTER_H

#include "runtime/plan/RankSets.h"

#include <string>

namespace reshard {

struct Link {
  /// Bytes per second, in each direction.
  double bandwidth = 0;
  /// Seconds.
  double latency = 0;
};

struct Cluster {
  std::string name;
  /// False when the user named no cluster and the default stands in.
  bool chosen = false;
  /// Consecutive ranks share a host.
  int32_t ranksPerHost = 1;
  /// A host's ranks share its NICs evenly.
  int32_t nicsPerHost = 1;
  /// Bytes per rank.
  int64_t deviceMemory = 0;
  /// Bytes per host.
  int64_t hostMemory = 0;
  /// Device bytes that the transport keeps for each connected peer.
  int64_t localPeerMemory = 0;
  int64_t remotePeerMemory = 0;
  /// A copy in device memory counts its bytes twice.
  Link device;
  Link pcie;
  /// One rank's link to all the others of its host.
  Link local;
  Link nic;

  int32_t hostOf(Rank rank) const { return rank / ranksPerHost; }
};

} // namespace reshard

#endif // RESHARD_RUNTIME_PLAN_CLUSTER_H
