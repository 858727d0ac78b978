// Where the windows of a pipelined phase lie, and the forwards that carry them.
//
// A lane is all that one relay spreads over the same ranks. The ranks of a host
// that take the same bytes keep their lanes end to end, in one area. Each of
// the host's entries takes one stretch of that in, and passes it on. Lanes are
// in the order of their relays' rails, so a pair of ranks needs one message a
// tick.

#ifndef RESHARD_PASSES_SUPPORT_PIPELINELAYOUT_H
#define RESHARD_PASSES_SUPPORT_PIPELINELAYOUT_H

#include "passes/support/Entries.h"
#include "passes/support/Route.h"

namespace reshard {

/// A forward, with its ranks spelled out.
struct Forwarding {
  Rank from = 0;
  int64_t offset = 0;
  int64_t bytes = 0;
  /// Ascending, each with its offset.
  std::vector<std::pair<Rank, int64_t>> to;
};

class PipelineLayout {
public:
  /// Every route stays on its ranks or has a relay. `windows` has their sizes.
  PipelineLayout(const Cluster &cluster, int32_t worldSize,
                 std::span<const Route> routes,
                 std::span<const int64_t> windows);

  /// The slot that the fullest rank needs.
  int64_t peak() const { return std::ranges::max(used); }

  /// For a route that leaves its origin.
  int64_t packOffset(size_t route) const { return atOrigin[route]; }
  /// One for each rank that the route goes to, or one for all.
  std::vector<int64_t> unpackOffsets(size_t route) const;

  std::array<std::vector<Forwarding>, NumHops> forwards() const;

private:
  struct Lane {
    Ranks to;
    Rank via = 0;
    /// Indices of its audiences, one for each host.
    const std::vector<size_t> *audiences = nullptr;
    std::vector<size_t> routes;
    int64_t bytes = 0;
    /// From 0 to 1: where the relay comes among those of its host.
    double rail = 0;
    /// Of all that its host relays to the same ranks.
    double share = 0;
    int64_t atRelay = 0;
    /// For each of its audiences.
    std::vector<int64_t> atTakers;
    bool isUniform = true;
  };
  /// A part of an area, and the rank that takes it in.
  struct Stretch {
    Rank entry = 0;
    Range bytes;
    int64_t atEntry = 0;
  };
  struct Area {
    /// For each flow, its lane and the audience's place among the lane's.
    std::vector<std::pair<Lane *, size_t>> lanes;
    /// The flows, as they lie.
    std::vector<size_t> order;
    std::vector<Stretch> stretches;
  };

  const std::vector<size_t> &audiencesOf(const Route &route);
  void formLanes();
  void orderLanes();
  void orderFlows(Audience &audience, Area &area);
  void placeArea(const Audience &audience, Area &area);
  void placeRest();
  int64_t take(Rank rank, int64_t bytes);

  const Cluster &cluster;
  std::span<const Route> routes;
  std::span<const int64_t> windows;
  std::vector<Lane> lanes;
  std::vector<Audience> audiences;
  /// By the ranks that a route goes to, and by an audience's takers.
  std::map<const Rank *, std::vector<size_t>> audiencesByRoute;
  std::map<std::vector<Rank>, size_t> audienceByTakers;
  /// By audience.
  std::vector<Area> areas;
  /// By route. One that stays has no lane, and lies at `atOrigin` on all ranks.
  std::vector<const Lane *> laneOf;
  std::vector<int64_t> inLane;
  std::vector<int64_t> atOrigin;
  std::vector<int64_t> used;
};

} // namespace reshard

#endif // RESHARD_PASSES_SUPPORT_PIPELINELAYOUT_H
