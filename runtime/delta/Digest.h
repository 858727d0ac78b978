// Scans::digest, for a file that has chosen xxHash's instructions. Each such
// file gets a copy of its own.

#ifndef RESHARD_RUNTIME_DELTA_DIGEST_H
#define RESHARD_RUNTIME_DELTA_DIGEST_H

#include "runtime/delta/Scans.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace reshard {

static inline uint64_t digestPieces(std::span<const Bytes> pieces) {
  if (pieces.size() == 1)
    return XXH3_64bits(pieces[0].data(), pieces[0].size());
  XXH3_state_t state;
  XXH3_INITSTATE(&state);
  XXH3_64bits_reset(&state);
  for (Bytes piece : pieces)
    XXH3_64bits_update(&state, piece.data(), piece.size());
  return XXH3_64bits_digest(&state);
}

} // namespace reshard

#endif // RESHARD_RUNTIME_DELTA_DIGEST_H
