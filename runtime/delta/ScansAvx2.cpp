// Only what lies between the pragmas uses AVX2, and all of that is private to
// this file. So whatever it shares with other files is included above them.

#include "runtime/delta/Scans.h"

#ifdef __x86_64__

#include <cassert>
#include <climits>
#include <cstdlib>
#include <cstring>
#include <immintrin.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,bmi,popcnt"))),       \
                             apply_to = function)
#else
#pragma GCC push_options
#pragma GCC target("avx2,bmi,popcnt")
#endif

#define XXH_VECTOR 2 // AVX2
#include "runtime/delta/Digest.h"

namespace reshard {
namespace {

constexpr int64_t vectorBytes = 32;
constexpr int64_t groupElements = 64;

template <int Width>
__m256i equalAt(const std::byte *before, const std::byte *after, int vector) {
  __m256i a = _mm256_loadu_si256(
      reinterpret_cast<const __m256i *>(before + vector * vectorBytes));
  __m256i b = _mm256_loadu_si256(
      reinterpret_cast<const __m256i *>(after + vector * vectorBytes));
  if (Width == 1)
    return _mm256_cmpeq_epi8(a, b);
  return Width == 2 ? _mm256_cmpeq_epi16(a, b) : _mm256_cmpeq_epi32(a, b);
}

/// A bit for each of 32 elements that is the same in both.
template <int Width>
uint32_t equalMask(const std::byte *before, const std::byte *after) {
  if (Width == 1)
    return _mm256_movemask_epi8(equalAt<1>(before, after, 0));
  if (Width == 2) {
    // Packing works within each half of a vector, which the permutation undoes.
    __m256i packed = _mm256_packs_epi16(equalAt<2>(before, after, 0),
                                        equalAt<2>(before, after, 1));
    return _mm256_movemask_epi8(_mm256_permute4x64_epi64(packed, 0b11011000));
  }
  uint32_t mask = 0;
  for (int vector = 0; vector < 4; ++vector)
    mask |= static_cast<uint32_t>(_mm256_movemask_ps(
                _mm256_castsi256_ps(equalAt<4>(before, after, vector))))
            << 8 * vector;
  return mask;
}

template <int Width>
int64_t findOfWidth(const std::byte *before, const std::byte *after,
                    int64_t count, uint16_t *positions) {
  uint16_t *next = positions;
  int64_t first = 0;
  for (; first + groupElements <= count; first += groupElements) {
    int64_t low = first * Width, high = low + groupElements / 2 * Width;
    uint64_t changed =
        ~(equalMask<Width>(before + low, after + low) |
          uint64_t{equalMask<Width>(before + high, after + high)} << 32);
    uint16_t *end = next + _mm_popcnt_u64(changed);
    // Writing a few too many costs less than a branch that guesses wrongly.
    do {
      for (int64_t i = 0; i < positionSlack; ++i) {
        *next++ = static_cast<uint16_t>(first + _tzcnt_u64(changed));
        changed = _blsr_u64(changed);
      }
    } while (changed != 0);
    next = end;
  }
  int64_t rest =
      scalarScans().findChanges(before + first * Width, after + first * Width,
                                count - first, Width, next);
  for (; rest > 0; --rest)
    *next++ += first;
  return next - positions;
}

int64_t findChanges(const std::byte *before, const std::byte *after,
                    int64_t count, int width, uint16_t *positions) {
  auto *find = width == 1   ? findOfWidth<1>
               : width == 2 ? findOfWidth<2>
                            : findOfWidth<4>;
  return find(before, after, count, positions);
}

} // namespace
} // namespace reshard

#ifdef __clang__
#pragma clang attribute pop
#else
#pragma GCC pop_options
#endif

const reshard::Scans *reshard::avx2Scans() {
  static constexpr Scans scans{findChanges, digest, digestPieces};
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi")
             ? &scans
             : nullptr;
}

#else

const reshard::Scans *reshard::avx2Scans() { return nullptr; }

#endif
