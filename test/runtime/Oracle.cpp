#include "test/runtime/Oracle.h"

#include "runtime/core/Cast.h"

#include <cmath>

namespace reshard::test {

Oracle::Oracle(const Layouts &layouts, int version)
    : layouts(layouts), version(version), facts(layouts.tensors.size()) {
  for (const Piece &piece : layouts.pieces)
    if (layouts.bufferOf(piece).side == Side::Train)
      facts[piece.tensor].trainType = layouts.bufferOf(piece).dtype;
  for (Id id = 0; id < std::ssize(layouts.tensors); ++id) {
    const Tensor &tensor = layouts.tensors[id];
    if (tensor.role == TensorRole::LoraA)
      facts[tensor.base].loraA = id;
    if (tensor.role == TensorRole::LoraB)
      facts[tensor.base].loraB = id;
  }
}

float Oracle::stored(Id tensor, Point point) const {
  uint64_t state = tensor * 1000 + version;
  for (int64_t coordinate : point) {
    state = (state + coordinate + 1) * 0x9e3779b97f4a7c15;
    state ^= state >> 29;
  }
  // Magnitudes differ from row to row, so that shards disagree on a scale.
  float value = std::ldexp(static_cast<int32_t>(state >> 32),
                           -31 - static_cast<int>(point[Row] / 40 % 5));
  alignas(float) std::byte bytes[sizeof(float)];
  storeFloat(bytes, facts[tensor].trainType, value);
  return loadFloat(bytes, facts[tensor].trainType);
}

float Oracle::merged(Id tensor, Point point) const {
  auto [type, a, b] = facts[tensor];
  if (a == noId)
    return stored(tensor, point);
  auto [layer, expert, row, col] = point;
  float product = 0;
  for (int64_t r = 0; r < layouts.tensors[a].rows(); ++r)
    product = std::fma(stored(b, {layer, expert, row, r}),
                       stored(a, {layer, expert, r, col}), product);
  return stored(tensor, point) +
         static_cast<float>(layouts.tensors[b].loraScale) * product;
}

float Oracle::scaleOf(Id tensor, Point block) const {
  auto [entry, added] = scales.try_emplace({tensor, block});
  if (!added)
    return entry->second;
  Box bounds = layouts.tensors[tensor].bounds();
  auto within = [&](int dim) {
    return intersect(bounds[dim], {block[dim] * 128, block[dim] * 128 + 128});
  };
  float largest = 1e-4F;
  for (int64_t row = within(Row).lo; row < within(Row).hi; ++row)
    for (int64_t col = within(Col).lo; col < within(Col).hi; ++col)
      largest = std::max(
          largest,
          std::abs(merged(tensor, {block[Layer], block[Expert], row, col})));
  return entry->second = largest / 448;
}

float Oracle::expected(Id tensor, Point point, DType dtype) const {
  if (layouts.tensors[tensor].role == TensorRole::BlockScale)
    return scaleOf(layouts.tensors[tensor].base, point);
  if (dtype != DType::F8E4M3)
    return merged(tensor, point);
  Point block{point[Layer], point[Expert], point[Row] / 128, point[Col] / 128};
  return merged(tensor, point) * (1 / scaleOf(tensor, block));
}

} // namespace reshard::test
