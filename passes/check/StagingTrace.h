// Follows the windows of one round through every rank's staging slot. All the
// rounds of a phase are alike, so one stands for all.

#ifndef RESHARD_PASSES_CHECK_STAGINGTRACE_H
#define RESHARD_PASSES_CHECK_STAGINGTRACE_H

#include "runtime/plan/Plan.h"

namespace reshard {

struct StagingTrace {
  /// What Phase::relayed must be.
  std::vector<Id> relayed;
  /// For each collective, in order, the payload of all the streams it carries.
  std::vector<int64_t> collectivePayloads;
};

/// Throws an input error if a window is sent or unpacked from where it is not,
/// or is overwritten. The plan must have been validated.
StagingTrace traceStaging(const Plan &plan, const Phase &phase);

} // namespace reshard

#endif // RESHARD_PASSES_CHECK_STAGINGTRACE_H
