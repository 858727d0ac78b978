// What a background phase costs, if every part goes whole.

#ifndef RESHARD_PASSES_COST_BACKGROUND_H
#define RESHARD_PASSES_COST_BACKGROUND_H

#include "passes/cost/Links.h"

#include <functional>

namespace reshard {

struct BackgroundCost {
  /// From the trainer's tensors to its images.
  StageCost pack;
  StageCost wire;
  /// From the engines' images to their tensors.
  StageCost unpack;
};

BackgroundCost costOfBackground(const Plan &plan, const Phase &phase);

/// Visits the way of each stream to each of its takers, with its payload.
void forEachSupply(
    const Plan &plan, const Phase &phase,
    const std::function<void(Rank from, Rank to, int64_t bytes)> &visit);

} // namespace reshard

#endif // RESHARD_PASSES_COST_BACKGROUND_H
