// The bytes that a plan sends between ranks.

#ifndef RESHARD_PASSES_COST_TRAFFIC_H
#define RESHARD_PASSES_COST_TRAFFIC_H

#include "runtime/plan/Plan.h"

#include <functional>

namespace reshard {

/// Calls `visit(from, to)` for each link that a collective uses: a ring in rank
/// order, less the link into the root of a broadcast.
void forEachRingLink(const Plan &plan, const Collective &collective,
                     const std::function<void(Rank, Rank)> &visit);

/// Payload, which leaves out padding except in a pipelined phase.
struct Traffic {
  int64_t bytesMoved = 0;
  int64_t bytesBetweenHosts = 0;
  /// By sender and receiver.
  std::map<std::pair<Rank, Rank>, int64_t> matrix;
  /// The most ranks that one rank deals with.
  int64_t mostPeers = 0;
};

Traffic measureTraffic(const Plan &plan);

} // namespace reshard

#endif // RESHARD_PASSES_COST_TRAFFIC_H
