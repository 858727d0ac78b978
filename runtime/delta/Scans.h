// The passes of a delta that read every byte, with the widest instructions that
// the processor has. Every set gives the same results.

#ifndef RESHARD_RUNTIME_DELTA_SCANS_H
#define RESHARD_RUNTIME_DELTA_SCANS_H

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>

namespace reshard {

using Bytes = std::span<const std::byte>;

/// So many elements are compared in one go.
inline constexpr int64_t blockElements = int64_t{1} << 15;
/// A scan may write so many positions past those that it reports.
inline constexpr int64_t positionSlack = 4;

struct Scans {
  /// Lists, ascending, where two arrays of up to blockElements differ, and
  /// returns how often. Elements have `width` bytes: 1, 2 or 4.
  int64_t (*findChanges)(const std::byte *before, const std::byte *after,
                         int64_t count, int width, uint16_t *positions);
  /// XXH3-64.
  uint64_t (*digest)(Bytes bytes);
  /// The same of all that `next` gives, up to an empty piece. A piece has been
  /// read by the time that it is called again.
  uint64_t (*digestPieces)(const std::function<Bytes()> &next);
};

const Scans &scalarScans();
/// Each is null unless the processor has those instructions.
const Scans *avx2Scans();
const Scans *avx512Scans();
const Scans &bestScans();

inline uint64_t digestOf(Bytes bytes) { return bestScans().digest(bytes); }

} // namespace reshard

#endif // RESHARD_RUNTIME_DELTA_SCANS_H
