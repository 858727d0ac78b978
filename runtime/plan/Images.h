// How a background plan's weights lie in host memory, and which way they take.
//
// A rank's image holds every stream that it packs or unpacks in a background
// phase, whole, at the stream's offset there.

#ifndef RESHARD_RUNTIME_PLAN_IMAGES_H
#define RESHARD_RUNTIME_PLAN_IMAGES_H

#include "runtime/plan/Plan.h"

#include <functional>

namespace reshard {

/// The most that one part of a stream has. Parts are compared, encoded and
/// hashed each by itself.
inline constexpr int64_t partBytes = int64_t{512} << 10;

/// A part's delta takes at most one in so many of its bytes.
inline constexpr int64_t deltaShare = 2;

/// What a rank needs beside an image. With deltas, a trainer keeps the version
/// before, and an engine the deltas that it has taken.
int64_t spareBytes(SyncMode mode, Side side, int64_t image);

/// The first one that has the rank, or an empty one.
HostBuffer hostBufferOf(const Plan &plan, Rank rank);

/// Says from which rank each of `takers` gets a stream. The stream enters each
/// host once, and the hosts pass it on in a chain, so that no NIC carries it
/// twice in one direction. Different values of `turn` give different chains.
std::vector<Rank> suppliersOf(Rank origin, Ranks takers, int64_t turn,
                              const std::function<int64_t(Rank)> &hostOf);

} // namespace reshard

#endif // RESHARD_RUNTIME_PLAN_IMAGES_H
