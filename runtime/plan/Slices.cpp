#include "runtime/plan/Slices.h"

namespace reshard {
namespace {

int64_t sliceBytes(const Move &move) {
  return move.box.layerVolume() * byteWidth(move.wire);
}

} // namespace

int64_t streamBytes(std::span<const Move> moves) {
  int64_t total = 0;
  for (const Move &move : moves)
    total +=
        move.box[Layer].size() * roundUp(sliceBytes(move), streamAlignment);
  return total;
}

int64_t payloadBytes(std::span<const Move> moves) {
  int64_t total = 0;
  for (const Move &move : moves)
    total += move.box[Layer].size() * sliceBytes(move);
  return total;
}

std::vector<Slice> slicesOf(const Layouts &layouts,
                            std::span<const Move> moves) {
  std::vector<Slice> slices;
  for (size_t i = 0; i < moves.size();) {
    Id buffer = layouts.pieces[moves[i].target].buffer;
    auto first = std::ssize(slices);
    for (; i < moves.size() && layouts.pieces[moves[i].target].buffer == buffer;
         ++i) {
      Slice slice{&moves[i], moves[i].box, {}};
      Range layers = moves[i].box[Layer];
      for (int64_t layer = layers.lo; layer < layers.hi; ++layer) {
        slice.box[Layer] = {layer, layer + 1};
        slices.push_back(slice);
      }
    }
    auto run = std::span(slices).subspan(first);
    auto layerOf = [](const Slice &slice) { return slice.box[Layer].lo; };
    if (!std::ranges::is_sorted(run, {}, layerOf))
      std::ranges::stable_sort(run, {}, layerOf);
  }

  int64_t cursor = 0;
  for (Slice &slice : slices) {
    slice.bytes = {cursor, cursor + sliceBytes(*slice.move)};
    cursor = roundUp(slice.bytes.hi, streamAlignment);
  }
  return slices;
}

} // namespace reshard
