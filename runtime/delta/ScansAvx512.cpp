// AVX2's scans with a wider digest, which keeps up with memory where AVX2's
// does not. The pragmas are as in ScansAvx2.cpp.

#include "runtime/delta/Scans.h"

#ifdef __x86_64__

#ifndef __clang__
// GCC 12 warns of the undefined lanes in its own intrinsics.
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif

#include <cassert>
#include <climits>
#include <cstdlib>
#include <cstring>
#include <immintrin.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512f"))),               \
                             apply_to = function)
#else
#pragma GCC push_options
#pragma GCC target("avx512f")
#endif

#define XXH_VECTOR 3 // AVX-512
#include "runtime/delta/Digest.h"

#ifdef __clang__
#pragma clang attribute pop
#else
#pragma GCC pop_options
#endif

const reshard::Scans *reshard::avx512Scans() {
  if (!avx2Scans() || !__builtin_cpu_supports("avx512f"))
    return nullptr;
  static const Scans scans{avx2Scans()->findChanges, digest, digestPieces};
  return &scans;
}

#else

const reshard::Scans *reshard::avx512Scans() { return nullptr; }

#endif
