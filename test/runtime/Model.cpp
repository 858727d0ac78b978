#include "test/runtime/Model.h"

#include <numeric>

namespace reshard::test {

void copyNow(Device &device, std::byte *target, const std::byte *source,
             int64_t bytes) {
  std::unique_ptr<Event> done = device.createEvent(false);
  device.copy(Lane::Host, target, source, bytes);
  device.record(Lane::Host, *done);
  device.wait(*done, {30});
}

Model::Model(const Layouts &layouts, Side side, Rank rank, Device &device,
             Strides strides)
    : layouts(layouts), side(side), rank(rank), device(device) {
  for (Id id = 0; id < std::ssize(layouts.buffers); ++id) {
    const Buffer &buffer = layouts.buffers[id];
    if (buffer.side != side || !contains(layouts.rankSets[buffer.ranks], rank))
      continue;
    for (int64_t layer = buffer.layers.lo; layer < buffer.layers.hi; ++layer)
      for (int64_t e = buffer.experts.lo; e < buffer.experts.hi; ++e)
        add(id, layer, e, strides);
  }
  int64_t largest = 1;
  for (const Member &member : members)
    largest = std::max(largest, member.bytes);
  bounce = device.allocateHost(largest);
  for (size_t index = 0; index < members.size(); ++index)
    allocate(index);
}

void Model::add(Id id, int64_t layer, int64_t expert, Strides strides) {
  const Buffer &buffer = layouts.buffers[id];
  LocalTensor tensor{instanceName(buffer.name, layer, expert), buffer.chunk,
                     buffer.dtype};
  tensor.shape = tensor.strides = buffer.shape;
  tensor.storage = std::ssize(tensors);
  std::vector<size_t> fastestFirst(buffer.shape.size());
  std::iota(fastestFirst.rbegin(), fastestFirst.rend(), 0);
  if (strides == Strides::Transposed && fastestFirst.size() >= 2)
    std::swap(fastestFirst[0], fastestFirst[1]);
  int64_t stride = strides == Strides::Gapped ? 2 : 1;
  for (size_t dim : fastestFirst)
    tensor.strides[dim] = std::exchange(stride, stride * buffer.shape[dim]);
  tensors.push_back(tensor);
  members.push_back({id, layer, expert,
                     std::max<int64_t>(stride, 1) * byteWidth(buffer.dtype)});
}

SideTensors Model::describe() {
  return {tensors, [this](size_t index) {
            const std::unique_ptr<Memory> &memory = members.at(index).memory;
            return memory ? memory->data() : nullptr;
          }};
}

int64_t Model::byteOf(size_t index, int64_t position) const {
  const LocalTensor &tensor = tensors[index];
  int64_t offset = 0;
  for (size_t dim = tensor.shape.size(); dim-- > 0;) {
    offset += position % tensor.shape[dim] * tensor.strides[dim];
    position /= tensor.shape[dim];
  }
  return offset * byteWidth(*tensor.dtype);
}

void Model::paint(size_t index, const Piece &piece, const Oracle &oracle,
                  Bytes &image) const {
  const Member &member = members[index];
  const Buffer &buffer = layouts.bufferOf(piece);
  const Box &box = piece.box;
  for (int64_t l = 0; l < box[Layer].size(); ++l)
    for (int64_t e = 0; e < box[Expert].size(); ++e) {
      if ((buffer.perLayer() && piece.firstLayer + l != member.layer) ||
          (buffer.perExpert() && piece.firstExpert + e != member.expert))
        continue;
      for (int64_t at = 0; at < box[Row].size() * box[Col].size(); ++at) {
        Point point{l, e, at / box[Col].size(), at % box[Col].size()};
        int64_t position = piece.offset;
        for (int dim = 0; dim < numDims; ++dim) {
          position += point[dim] * piece.strides[dim];
          point[dim] += box[dim].lo;
        }
        storeFloat(&image[byteOf(index, position)], buffer.dtype,
                   side == Side::Train
                       ? oracle.stored(piece.tensor, point)
                       : oracle.expected(piece.tensor, point, buffer.dtype));
      }
    }
}

Model::Bytes Model::imageOf(size_t index, const Oracle &oracle) const {
  Bytes image = poisonFor(index);
  auto isHere = [&](const auto &part) {
    return part.buffer == members[index].buffer &&
           contains(layouts.rankSets[part.ranks], rank);
  };
  for (const Piece &piece : layouts.pieces)
    if (isHere(piece))
      paint(index, piece, oracle, image);
  for (const Padding &padding : layouts.paddings)
    if (isHere(padding))
      for (int64_t at = padding.elements.lo; at < padding.elements.hi; ++at)
        storeFloat(&image[byteOf(index, at)], *tensors[index].dtype, 0);
  return image;
}

/// All ones is a NaN in every floating-point type.
Model::Bytes Model::poisonFor(size_t index) const {
  return Bytes(members[index].bytes, std::byte{0xff});
}

Model::Bytes Model::read(size_t index) {
  const Member &member = members[index];
  copyNow(device, bounce->data(), member.memory->data(), member.bytes);
  return {bounce->data(), bounce->data() + member.bytes};
}

void Model::write(size_t index, const Bytes &image) {
  std::ranges::copy(image, bounce->data());
  copyNow(device, members[index].memory->data(), bounce->data(),
          std::ssize(image));
}

void Model::fill(int version) {
  Oracle oracle(layouts, version);
  for (size_t index = 0; index < members.size(); ++index)
    write(index, imageOf(index, oracle));
}

void Model::poison() {
  for (size_t index = 0; index < members.size(); ++index)
    if (members[index].memory)
      write(index, poisonFor(index));
}

std::vector<std::string> Model::faults(int version) {
  Oracle oracle(layouts, version);
  std::vector<std::string> names;
  for (size_t index = 0; index < members.size(); ++index)
    if (!members[index].memory || read(index) != imageOf(index, oracle))
      names.push_back(tensors[index].name);
  return names;
}

bool Model::isPoisoned() {
  for (size_t index = 0; index < members.size(); ++index)
    if (members[index].memory && read(index) != poisonFor(index))
      return false;
  return true;
}

void Model::release(size_t index) {
  write(index, poisonFor(index));
  released.push_back(std::move(members[index].memory));
}

void Model::allocate(size_t index) {
  if (members[index].memory)
    release(index);
  members[index].memory = device.allocate(members[index].bytes);
  write(index, poisonFor(index));
}

void Model::offload(size_t index) {
  Bytes image = read(index);
  release(index);
  members[index].memory = device.allocateHost(members[index].bytes);
  std::ranges::copy(image, members[index].memory->data());
}

} // namespace reshard::test
