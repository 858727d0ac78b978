// The proof that a plan is right. It reads the layouts and the rounds of the
// finished plan, and shares no logic with the passes that made them.

#ifndef RESHARD_PASSES_CHECK_CHECKER_H
#define RESHARD_PASSES_CHECK_CHECKER_H

#include "passes/check/Finding.h"

namespace reshard {

/// Throws an input error that names the first fault, unless:
/// - every element of every rollout buffer is written exactly once, from the
///   same element of the same logical tensor, with no needless loss;
/// - every window is where it is sent or unpacked from by then, and nothing
///   overwrites it;
/// - workspace is complete before a transform reads it;
/// - weights are never read after release, and the way back undoes the way in;
/// - staging, device and host peaks are within their limits.
///
/// Deadlock is ruled out by the form: a send and its receives are one record,
/// and all ranks take the steps in one order.
void checkPlan(const Plan &plan);

/// The first fault that each part of that proof finds, in a plan that has been
/// validated.
std::vector<Finding> findFaults(const Plan &plan);

} // namespace reshard

#endif // RESHARD_PASSES_CHECK_CHECKER_H
