#include "runtime/core/binding/TensorTable.h"

#include "runtime/core/support/Serialization.h"

namespace reshard {

Geometry Geometry::of(const LocalTensor &tensor) {
  Geometry geometry;
  int64_t packed = 1;
  for (size_t dim = tensor.shape.size(); dim-- > 0;) {
    int64_t size = tensor.shape[dim];
    int64_t stride = tensor.strides.empty() ? packed : tensor.strides[dim];
    packed *= size;
    if (size == 1)
      continue;
    if (!geometry.sizes.empty() &&
        stride == geometry.sizes.back() * geometry.strides.back()) {
      geometry.sizes.back() *= size;
    } else {
      geometry.sizes.push_back(size);
      geometry.strides.push_back(stride);
    }
  }
  if (packed <= 1)
    return {{packed}, {1}};
  std::ranges::reverse(geometry.sizes);
  std::ranges::reverse(geometry.strides);
  return geometry;
}

int64_t Geometry::span() const {
  int64_t last = 0;
  for (size_t dim = 0; dim < sizes.size(); ++dim)
    last += (sizes[dim] - 1) * strides[dim];
  return last + 1;
}

bool Geometry::unravel(Operand &operand, const Box &box) const {
  // Written in the mixed radix of `sizes`, the offset and each stride have a
  // digit per dimension. The box stays strided if adding them never carries.
  Operand rest = operand;
  operand = {operand.base};
  for (size_t dim = sizes.size(); dim-- > 0;) {
    auto takeDigit = [&](int64_t &value) {
      return std::exchange(value, value / sizes[dim]) % sizes[dim];
    };
    int64_t reach = takeDigit(rest.offset);
    operand.offset += reach * strides[dim];
    for (int axis = 0; axis < copyDims; ++axis) {
      int64_t digit = takeDigit(rest.strides[axis]);
      operand.strides[axis] += digit * strides[dim];
      reach += digit * (box[Expert + axis].size() - 1);
    }
    if (reach >= sizes[dim])
      return false;
  }
  return true;
}

TensorTable::TensorTable(const Layouts &layouts, Rank rank, Side side)
    : layouts(layouts), rank(rank), side(side) {
  for (Id id = 0; id < std::ssize(layouts.buffers); ++id) {
    const Buffer &buffer = layouts.buffers[id];
    if (buffer.side == side && contains(layouts.rankSets[buffer.ranks], rank)) {
      firstEntries[id] = count;
      count += buffer.members();
    }
  }
}

Id TensorTable::entryOf(Id id, int64_t layer, int64_t expert) const {
  const Buffer &buffer = layouts.buffers[id];
  return firstEntries.at(id) +
         (layer - buffer.layers.lo) * buffer.experts.size() +
         (expert - buffer.experts.lo);
}

const Geometry *TensorTable::geometryOf(Id entry) const {
  auto found = strided.find(entry);
  return found == strided.end() ? nullptr : &found->second;
}

std::string TensorTable::nameOf(Id entry) const {
  const Buffer &buffer = layouts.buffers[entries[entry].buffer];
  int64_t member = entry - firstEntries.at(entries[entry].buffer);
  return instanceName(buffer.name,
                      buffer.layers.lo + member / buffer.experts.size(),
                      buffer.experts.lo + member % buffer.experts.size()) +
         (buffer.chunk ? concat(" (chunk ", buffer.chunk, ')') : "");
}

bool TensorTable::lacks(Id entry) const {
  return entries[entry].tensor == noId &&
         !layouts.buffers[entries[entry].buffer].isInbox();
}

std::string TensorTable::encodeGeometries() const {
  Encoder encoder;
  for (const auto &[entry, geometry] : strided)
    encoder.number(entry).numbers(geometry.sizes).numbers(geometry.strides);
  return encoder.bytes;
}

void TensorTable::decodeGeometries(std::string bytes) {
  for (Decoder decoder(std::move(bytes)); !decoder.done();) {
    auto entry = static_cast<Id>(decoder.number());
    strided[entry] = {decoder.numbers(), decoder.numbers()};
  }
}

Operand contiguousOperand(const Buffer &buffer, const Piece &piece,
                          const Box &box) {
  return {noId,
          locate(buffer, piece, box).offset,
          {piece.strides[Expert], piece.strides[Row], piece.strides[Col]}};
}

} // namespace reshard
