// The difference between two versions of an array, as few bytes.
//
// Elements count as unsigned integers, so every pattern of bits is exact. For
// each block of blockElements, a delta has the number of changes plus one, as a
// gamma code. For each change it then has the elements skipped since the last,
// as a Rice code whose parameter follows from that number; the sign of the
// difference; and its magnitude, as a gamma code. An optimizer's step moves a
// float to a neighbour, which is a difference of 1 and takes two bits.

#ifndef RESHARD_RUNTIME_DELTA_DELTA_H
#define RESHARD_RUNTIME_DELTA_DELTA_H

#include "runtime/delta/Scans.h"

#include <optional>

namespace reshard {

/// Arrays have equal sizes, below 4 GiB and a multiple of `width`: 1, 2 or 4.
///
/// Returns how much of `delta` it has filled. Returns nothing if that has too
/// little room, or so much has changed that a delta is not worth its time.
std::optional<int64_t> encodeDelta(Bytes before, Bytes after, int width,
                                   std::span<std::byte> delta,
                                   const Scans &scans = bestScans());

/// An element's new value.
struct Change {
  /// In bytes.
  uint32_t offset = 0;
  uint32_t value = 0;
};

/// Applies a delta in place, lists as many of its changes as `changes` holds,
/// and returns how many there were. `delta` may be any bytes: if they are no
/// delta of such an array it returns nothing, and may have changed the array.
std::optional<int64_t> applyDelta(Bytes delta, std::span<std::byte> array,
                                  int width, std::span<Change> changes = {});

} // namespace reshard

#endif // RESHARD_RUNTIME_DELTA_DELTA_H
