// What no plan can beat, from the layouts and the cluster alone.

#ifndef RESHARD_PASSES_COST_LOWERBOUND_H
#define RESHARD_PASSES_COST_LOWERBOUND_H

#include "passes/check/MemoryModel.h"

namespace reshard {

struct LowerBound {
  /// What ranks need and do not hold, summed, in the narrower of its two types.
  int64_t bytes = 0;
  /// The time that the busiest unavoidable cut takes.
  double seconds = 0;
  /// Such as `into host 3`.
  std::string cut;
};

/// The cuts are: into and out of each rank, into and out of each host, out of
/// all the trainer's hosts together, and each rank's writes to its own memory.
LowerBound lowerBound(const Layouts &layouts, const Cluster &cluster);

/// For a way in that offloads what the plan's does: a run, or the fullest
/// rank's copies to the host, whichever takes longer.
double enterLowerBound(const Plan &plan, const MemoryModel &model,
                       const LowerBound &run);

/// The size of the rollout's weights on each rank.
std::vector<int64_t> rolloutBytesByRank(const Layouts &layouts);

} // namespace reshard

#endif // RESHARD_PASSES_COST_LOWERBOUND_H
