// The order of offloads and wake-ups around the transfer.

#ifndef RESHARD_PASSES_SUPPORT_SWITCHORDER_H
#define RESHARD_PASSES_SUPPORT_SWITCHORDER_H

#include "runtime/plan/Plan.h"

#include <bitset>

namespace reshard {

/// Indexed by StateKind.
using StateKinds = std::bitset<numStateKinds>;

/// The way in that offloads nothing.
std::vector<Action> plainEntry();

/// The way back from `enter`.
std::vector<Action> orderExit(std::span<const Action> enter);

/// The way in that copies least while keeping `plan` within its limits, and
/// then overlaps most with the transfer. It offloads exactly `requested`, or
/// chooses if there is no request. Throws an input error with the least limit
/// that would work.
std::vector<Action> orderWithinLimits(const Plan &plan,
                                      std::optional<StateKinds> requested);

/// The lowest peak on a device that orderWithinLimits could reach.
int64_t leastDeviceBytes(const Plan &plan, std::optional<StateKinds> requested);

} // namespace reshard

#endif // RESHARD_PASSES_SUPPORT_SWITCHORDER_H
