#include "runtime/delta/Scans.h"

#ifdef __x86_64__
#define XXH_VECTOR 0 // Scalar. Elsewhere this is the only set, so xxHash picks.
#endif
#include "runtime/delta/Digest.h"

#include <cstring>

namespace reshard {
namespace {

template <int Width>
int64_t findOfWidth(const std::byte *before, const std::byte *after,
                    int64_t count, uint16_t *positions) {
  int64_t found = 0;
  for (int64_t i = 0; i < count; ++i) {
    positions[found] = static_cast<uint16_t>(i);
    found += std::memcmp(before + i * Width, after + i * Width, Width) != 0;
  }
  return found;
}

int64_t findChanges(const std::byte *before, const std::byte *after,
                    int64_t count, int width, uint16_t *positions) {
  auto *find = width == 1   ? findOfWidth<1>
               : width == 2 ? findOfWidth<2>
                            : findOfWidth<4>;
  return find(before, after, count, positions);
}

} // namespace

const Scans &scalarScans() {
  static constexpr Scans scans{findChanges, digest, digestPieces};
  return scans;
}

const Scans &bestScans() {
  static const Scans &best = avx512Scans() ? *avx512Scans()
                             : avx2Scans() ? *avx2Scans()
                                           : scalarScans();
  return best;
}

} // namespace reshard
