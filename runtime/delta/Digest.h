// The digests of Scans, for a file that has chosen xxHash's instructions. Each
// such file gets a copy of its own.

#ifndef RESHARD_RUNTIME_DELTA_DIGEST_H
#define RESHARD_RUNTIME_DELTA_DIGEST_H

#include "runtime/delta/Scans.h"

// A page ahead, since the processor's own prefetching stops at the end of one.
#define XXH_PREFETCH_DIST 4096
#define XXH_INLINE_ALL
#include <xxhash.h>

namespace reshard {

static inline uint64_t digest(Bytes bytes) {
  return XXH3_64bits(bytes.data(), bytes.size());
}

static inline uint64_t digestPieces(const std::function<Bytes()> &next) {
  XXH3_state_t state;
  XXH3_INITSTATE(&state);
  XXH3_64bits_reset(&state);
  for (Bytes piece = next(); !piece.empty(); piece = next())
    XXH3_64bits_update(&state, piece.data(), piece.size());
  return XXH3_64bits_digest(&state);
}

} // namespace reshard

#endif // RESHARD_RUNTIME_DELTA_DIGEST_H
