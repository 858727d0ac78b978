#include "runtime/core/binding/CopyBuilder.h"

#include "runtime/plan/Conversion.h"

#include <bit>

namespace reshard {
namespace {

constexpr int64_t workspaceAlignment = 256;

/// Cuts a range of row-major positions in an array of `sizes` into boxes. Each
/// has one index in the dimensions before `firstWide`. Calls `emit` with the
/// first position and the ranges of each.
template <typename Emit>
void forEachBox(Range positions, std::span<const int64_t> sizes,
                size_t firstWide, std::span<Range> box, Emit emit) {
  for (int64_t at = positions.lo; at < positions.hi;) {
    int64_t rest = at;
    int64_t volume = 1;
    // A dimension can have several indices only if the faster ones are whole.
    bool whole = true;
    for (size_t dim = sizes.size(); dim-- > 0;) {
      int64_t index = rest % sizes[dim];
      rest /= sizes[dim];
      int64_t count = 1;
      if (whole && dim >= firstWide)
        count = std::min(sizes[dim] - index, (positions.hi - at) / volume);
      box[dim] = {index, index + count};
      volume *= count;
      whole = whole && count == sizes[dim];
    }
    emit(at);
    at += volume;
  }
}

void setShape(Copy &copy, const Box &box) {
  for (int axis = 0; axis < copyDims; ++axis)
    copy.shape[axis] = box[Expert + axis].size();
}

Operand packedOperand(const Copy &copy, DType dtype, int64_t offset) {
  int64_t width = byteWidth(dtype);
  return {
      stagingBase,
      offset,
      {copy.shape[1] * copy.shape[2] * width, copy.shape[2] * width, width}};
}

/// Orders the dimensions by the target's strides and merges what is contiguous.
Copy simplify(const Copy &copy) {
  if (copy.transform != noId)
    return copy;
  std::array order{2, 1, 0};
  std::ranges::sort(order, {},
                    [&](int axis) { return copy.target.strides[axis]; });
  Copy result = copy;
  for (int axis = 0; axis < copyDims; ++axis) {
    result.shape[axis] = 1;
    result.source.strides[axis] = byteWidth(copy.from);
    result.target.strides[axis] = byteWidth(copy.to);
  }
  int last = copyDims;
  for (int axis : order) {
    auto continues = [&](Operand Copy::*operand) {
      return (copy.*operand).strides[axis] ==
             (result.*operand).strides[last] * result.shape[last];
    };
    if (copy.shape[axis] == 1)
      continue;
    if (last == copyDims || !continues(&Copy::source) ||
        !continues(&Copy::target)) {
      --last;
      result.source.strides[last] = copy.source.strides[axis];
      result.target.strides[last] = copy.target.strides[axis];
    }
    result.shape[last] *= copy.shape[axis];
  }
  return result;
}

} // namespace

WorkspaceMap::WorkspaceMap(const Layouts &layouts, Rank rank) {
  for (Id id = 0; id < std::ssize(layouts.buffers); ++id) {
    const Buffer &buffer = layouts.buffers[id];
    if (buffer.side != Side::Workspace ||
        !contains(layouts.rankSets[buffer.ranks], rank))
      continue;
    offsets[id] = roundUp(bytes, workspaceAlignment);
    bytes = offsets[id] + buffer.elements() * byteWidth(buffer.dtype);
  }
}

bool splitsExperts(const Layouts &layouts, const Move &move) {
  return layouts.bufferOf(layouts.pieces[move.source]).perExpert() ||
         layouts.bufferOf(layouts.pieces[move.target]).perExpert();
}

void cutSlice(const Layouts &layouts, const Slice &slice, Range window,
              std::vector<Fragment> &fragments) {
  const Move &move = *slice.move;
  int64_t width = byteWidth(move.wire);
  Range bytes = intersect(slice.bytes, window);
  const Box &whole = slice.box;
  std::array sizes{whole[Expert].size(), whole[Row].size(), whole[Col].size()};
  std::array<Range, copyDims> ranges;
  forEachBox(
      {(bytes.lo - slice.bytes.lo) / width,
       (bytes.hi - slice.bytes.lo) / width},
      sizes, splitsExperts(layouts, move), ranges, [&](int64_t position) {
        Box box = whole;
        for (int axis = 0; axis < copyDims; ++axis) {
          int64_t corner = whole[Expert + axis].lo;
          box[Expert + axis] = {corner + ranges[axis].lo,
                                corner + ranges[axis].hi};
        }
        fragments.push_back({&move, box, slice.bytes.lo + position * width});
      });
}

std::vector<Fragment> cutSlices(const Layouts &layouts, SliceIterator &next,
                                SliceIterator end, Range window) {
  std::vector<Fragment> fragments;
  for (; next != end && next->bytes.lo < window.hi; ++next) {
    if (next->bytes.hi > window.lo)
      cutSlice(layouts, *next, window, fragments);
    if (next->bytes.hi > window.hi)
      break;
  }
  return fragments;
}

Operand CopyBuilder::operandOf(const Piece &piece, const Box &box,
                               const TensorBases &tensors) const {
  const Buffer &buffer = layouts.bufferOf(piece);
  Operand operand = contiguousOperand(buffer, piece, box);
  int64_t start = 0;
  if (buffer.side == Side::Workspace) {
    operand.base = workspaceBase;
    start = workspace.offsets.at(piece.buffer);
  } else {
    Address address = locate(buffer, piece, box);
    Id entry =
        tensors.table->entryOf(piece.buffer, address.layer, address.expert);
    operand.base = tensors.firstBase + entry;
    // Matching has made sure that the whole piece unravels.
    if (const Geometry *geometry = tensors.table->geometryOf(entry))
      geometry->unravel(operand, box);
  }
  int64_t width = byteWidth(buffer.dtype);
  operand.offset = start + operand.offset * width;
  for (int64_t &stride : operand.strides)
    stride *= width;
  return operand;
}

Copy CopyBuilder::readSource(const Piece &piece, const Box &box,
                             bool withScales) {
  Copy copy{.from = layouts.bufferOf(piece).dtype};
  setShape(copy, box);
  copy.source = operandOf(piece, box, train);
  if (!withScales && piece.loraA == noId)
    return copy;

  Transform transform;
  if (withScales) {
    const Encoding &encoding = encodingOf(layouts, piece);
    transform.scales =
        operandOf(layouts.pieces[piece.scales], blocksOf(box, encoding), {});
    transform.rowInBlock = box[Row].lo % encoding.blockRows;
    transform.colInBlock = box[Col].lo % encoding.blockCols;
    transform.rowShift = std::countr_zero<uint64_t>(encoding.blockRows);
    transform.colShift = std::countr_zero<uint64_t>(encoding.blockCols);
    // Dividing by a power of two is the same as multiplying.
    bool powerOfTwo = encoding.scale != ScaleType::Float32;
    transform.scaling = {static_cast<float>(encoding.floor), powerOfTwo,
                         encoding.divides && !powerOfTwo};
  }
  if (piece.loraA != noId) {
    const Piece &a = layouts.pieces[piece.loraA];
    const Piece &b = layouts.pieces[piece.loraB];
    transform.loraRank = a.box[Row].size();
    transform.loraScale = layouts.tensors[b.tensor].loraScale;
    transform.loraAType = layouts.bufferOf(a).dtype;
    transform.loraBType = layouts.bufferOf(b).dtype;
    transform.loraA =
        operandOf(a, {{box[Layer], box[Expert], a.box[Row], box[Col]}}, {});
    transform.loraB =
        operandOf(b, {{box[Layer], box[Expert], box[Row], b.box[Col]}}, {});
  }
  copy.transform = std::ssize(table.transforms);
  table.transforms.push_back(transform);
  return copy;
}

bool CopyBuilder::hasTarget(const Fragment &fragment) const {
  const Piece &piece = layouts.pieces[fragment.move->target];
  const Buffer &buffer = layouts.bufferOf(piece);
  if (buffer.side != Side::Rollout)
    return true;
  Address at = locate(buffer, piece, fragment.box);
  return !rollout.table->lacks(
      rollout.table->entryOf(piece.buffer, at.layer, at.expert));
}

Copy CopyBuilder::pack(const Fragment &fragment, int64_t offset) {
  const Move &move = *fragment.move;
  const Piece &piece = layouts.pieces[move.source];
  Conversion conversion = conversionOf(layouts, move);
  bool quantizes = conversion == Conversion::Quantize;
  Copy copy = readSource(piece, fragment.box, quantizes);
  copy.op = quantizes ? CopyOp::Quantize : CopyOp::Cast;
  copy.to = conversion == Conversion::Exponent ? DType::F8E8M0 : move.wire;
  copy.target = packedOperand(copy, move.wire, offset);
  return simplify(copy);
}

Copy CopyBuilder::unpack(const Fragment &fragment, int64_t offset) const {
  const Piece &piece = layouts.pieces[fragment.move->target];
  const Buffer &buffer = layouts.bufferOf(piece);
  bool combines = buffer.side == Side::Workspace &&
                  layouts.tensors[piece.tensor].role == TensorRole::BlockScale;
  Copy copy{combines ? CopyOp::Max : CopyOp::Cast, fragment.move->wire,
            buffer.dtype};
  setShape(copy, fragment.box);
  copy.source = packedOperand(copy, copy.from, offset);
  copy.target = operandOf(piece, fragment.box, rollout);
  return simplify(copy);
}

Copy CopyBuilder::readBack(const Fragment &fragment, int64_t offset) const {
  const Piece &piece = layouts.pieces[fragment.move->target];
  DType dtype = layouts.bufferOf(piece).dtype;
  Copy copy{CopyOp::Cast, dtype, dtype};
  setShape(copy, fragment.box);
  copy.source = operandOf(piece, fragment.box, rollout);
  copy.target = packedOperand(copy, dtype, offset);
  return simplify(copy);
}

Copy CopyBuilder::transfer(const Fragment &fragment,
                           const TensorBases &origin) const {
  const Piece &source = layouts.pieces[fragment.move->source];
  const Piece &target = layouts.pieces[fragment.move->target];
  Copy copy{CopyOp::Cast, layouts.bufferOf(source).dtype,
            layouts.bufferOf(target).dtype};
  setShape(copy, fragment.box);
  copy.source = operandOf(source, fragment.box, origin);
  copy.target = operandOf(target, fragment.box, rollout);
  return simplify(copy);
}

std::vector<Copy> CopyBuilder::measure(const Piece &piece) {
  std::vector<Copy> copies;
  forEachMember(layouts.bufferOf(piece), piece, [&](const Box &box) {
    copies.push_back(readSource(piece, box, true));
    copies.back().op = CopyOp::Measure;
    copies.back().to = DType::F32;
  });
  return copies;
}

std::vector<Copy> CopyBuilder::fill(const Padding &padding) const {
  const Buffer &buffer = layouts.buffers[padding.buffer];
  int64_t width = byteWidth(buffer.dtype);
  Id first = rollout.table->entryOf(padding.buffer, buffer.layers.lo,
                                    buffer.experts.lo);
  const Geometry packed{{buffer.elements()}, {1}};
  std::vector<Copy> copies;
  for (Id entry = first; entry < first + buffer.members(); ++entry) {
    if (rollout.table->lacks(entry))
      continue;
    const Geometry *strided = rollout.table->geometryOf(entry);
    const Geometry &geometry = strided ? *strided : packed;
    int dims = std::ssize(geometry.sizes);
    std::vector<Range> box(dims);
    auto emit = [&](int64_t) {
      Copy copy{CopyOp::Zero, buffer.dtype, buffer.dtype};
      copy.target.base = rollout.firstBase + entry;
      for (int dim = 0; dim < dims; ++dim) {
        int64_t stride = geometry.strides[dim] * width;
        copy.target.offset += box[dim].lo * stride;
        if (int axis = dim + copyDims - dims; axis >= 0) {
          copy.shape[axis] = box[dim].size();
          copy.target.strides[axis] = stride;
        }
      }
      copies.push_back(simplify(copy));
    };
    forEachBox(padding.elements, geometry.sizes, std::max(dims - copyDims, 0),
               box, emit);
  }
  return copies;
}

Copy CopyBuilder::clearWorkspace() const {
  return {.op = CopyOp::Zero,
          .shape = {1, 1, workspace.bytes},
          .target = {workspaceBase, 0, {1, 1, 1}}};
}

} // namespace reshard
