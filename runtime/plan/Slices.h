// The order of the bytes in a stream.
//
// A slice is one layer of one move, in wire dtype, ordered by expert, row and
// column, and starting on a multiple of streamAlignment. Moves come in the
// order listed, except that neighbours that write the same buffer advance
// together, layer by layer, so that a fused tensor is finished in one go.

#ifndef RESHARD_RUNTIME_PLAN_SLICES_H
#define RESHARD_RUNTIME_PLAN_SLICES_H

#include "runtime/plan/Plan.h"

namespace reshard {

/// A phase, and a stream's index within it.
using StreamKey = std::pair<int64_t, int64_t>;

struct Slice {
  const Move *move = nullptr;
  /// The move's box, cut down to one layer.
  Box box;
  /// Where it lies in the stream, without the padding that follows.
  Range bytes;
};

/// The length of a stream of `moves`, with padding.
int64_t streamBytes(std::span<const Move> moves);

/// The bytes of weights in `moves`, without padding.
int64_t payloadBytes(std::span<const Move> moves);

/// The slices of a stream of `moves`, in order.
std::vector<Slice> slicesOf(const Layouts &layouts,
                            std::span<const Move> moves);

} // namespace reshard

#endif // RESHARD_RUNTIME_PLAN_SLICES_H
