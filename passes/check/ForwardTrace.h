// Follows the bytes of a pipelined round through every rank's staging slot.

#ifndef RESHARD_PASSES_CHECK_FORWARDTRACE_H
#define RESHARD_PASSES_CHECK_FORWARDTRACE_H

#include "runtime/plan/Plan.h"

namespace reshard {

/// Throws a finding if a byte is forwarded or unpacked from where it is not, is
/// overwritten, or waits so long that a later round would overwrite it. Returns
/// what Phase::relayed must be. The plan must have been validated.
std::vector<Id> traceForwards(const Plan &plan, const Phase &phase);

} // namespace reshard

#endif // RESHARD_PASSES_CHECK_FORWARDTRACE_H
