// The host memory of a background plan.

#ifndef RESHARD_PASSES_CHECK_HOSTBUFFERS_H
#define RESHARD_PASSES_CHECK_HOSTBUFFERS_H

#include "runtime/plan/Plan.h"

namespace reshard {

/// Throws a Finding unless each rank has at most one host buffer, with as much
/// to spare as it needs, and no two streams share a byte of its image.
void checkHostBuffers(const Plan &plan);

/// Bytes by rank.
std::vector<int64_t> hostBufferBytes(const Plan &plan);

/// For a host that pins more than `limit`, the ways in which a background plan
/// would fit, each after a semicolon. Empty for any other plan.
std::string waysToPinLess(const Plan &plan, int64_t limit);

} // namespace reshard

#endif // RESHARD_PASSES_CHECK_HOSTBUFFERS_H
