// Where the windows of a phase lie in each rank's staging slot.

#ifndef RESHARD_PASSES_SUPPORT_STAGINGLAYOUT_H
#define RESHARD_PASSES_SUPPORT_STAGINGLAYOUT_H

#include "passes/support/Route.h"

namespace reshard {

/// Staging that a group shares at one offset, for one collective.
struct SharedArea {
  Carrier carrier = Carrier::Broadcast;
  Ranks over;
  /// Of a broadcast, which has one lane.
  Rank root = 0;
  int64_t rails = 1;
  int64_t offset = 0;
  int64_t laneBytes = 0;

  int64_t lanes() const {
    return carrier == Carrier::AllGather ? std::ssize(over) : 1;
  }
};

/// An all-gather is one ring through all its ranks, or where that is slower,
/// one on each rail and then one within each host.
struct Gather {
  int64_t rails = 1;
  double seconds = 0;
};

Gather fastestGather(const Cluster &cluster, Ranks over, int64_t laneBytes);

/// One stream's window, and where it lies.
struct Window {
  int64_t bytes = 0;
  int64_t atOrigin = 0;
  /// One offset per rank of the route's `to`, or one for all that hold it.
  std::vector<int64_t> atTargets;
  int64_t atRelay = 0;

  /// Where it lies on a rank that sends give it to, or take it from.
  int64_t offsetOn(const Route &route, Rank rank) const;
};

class StagingLayout {
public:
  /// `windowBytes` has one size per route.
  StagingLayout(const Cluster &cluster, int32_t worldSize,
                std::span<const Route> routes,
                std::span<const int64_t> windowBytes);

  /// The slot that the fullest rank needs.
  int64_t peak() const { return std::ranges::max(used); }

  std::vector<Window> windows;
  std::vector<SharedArea> areas;

private:
  void placeShared(const Cluster &cluster, std::span<const Route> routes);
  void placePrivate(const Route &route, Window &window);
  int64_t take(Rank rank, int64_t bytes);

  std::vector<int64_t> used;
};

} // namespace reshard

#endif // RESHARD_PASSES_SUPPORT_STAGINGLAYOUT_H
