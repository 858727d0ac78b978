// Times the copies of a phase, on the lanes that run them.

#ifndef RESHARD_PASSES_COST_COPIES_H
#define RESHARD_PASSES_COST_COPIES_H

#include "passes/cost/Links.h"

namespace reshard {

/// What a plan does not say about a run, and its time depends on.
struct Circumstances {
  /// The trainer's weights are read from pinned memory.
  bool weightsOnHost = false;
  /// A rank's two sides are in two processes.
  bool split = false;
};

/// On the slowest rank.
struct CopyCost {
  /// Computing scales, once.
  StageCost measure;
  /// In each round. Packing includes the copies from tensor to tensor.
  StageCost pack;
  StageCost unpack;
};

CopyCost costOfCopies(const Plan &plan, const Phase &phase,
                      Circumstances circumstances);

} // namespace reshard

#endif // RESHARD_PASSES_COST_COPIES_H
