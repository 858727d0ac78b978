#include "runtime/core/background/Patcher.h"

#include "runtime/core/support/Threads.h"

#include <cstring>

namespace reshard {
namespace {

/// Shorter rows take longer to hash than to copy.
constexpr int64_t leastRowBytes = 256;
/// With more changes, so many cache lines are written that all may as well be.
constexpr int64_t leastBytesPerChange = 128;

/// Whether the copy moves long rows unchanged, in the order of the image.
bool movesRows(const Copy &copy) {
  int64_t width = byteWidth(copy.from), row = copy.shape[2] * width;
  const int64_t *source = copy.source.strides;
  return copy.from == copy.to && copy.target.strides[2] == width &&
         source[2] == width && (copy.shape[1] == 1 || source[1] == row) &&
         (copy.shape[0] == 1 || source[0] == copy.shape[1] * row) &&
         (row >= leastRowBytes || copy.shape[0] * copy.shape[1] == 1);
}

/// Goes through the tensors' bytes of one part, and writes the changes of each
/// piece once that has been hashed, while it is still in the nearest cache.
class PatchingReader {
public:
  PatchingReader(std::span<const std::span<std::byte>> rows, const Part &part)
      : rows(rows), changes(*part.changes), width(part.width) {}

  Bytes next() {
    constexpr size_t pieceBytes = size_t{16} << 10;
    if (width == 2)
      write<2>();
    else
      width == 1 ? write<1>() : write<4>();
    start += piece.size();
    if (rest.empty() && !rows.empty()) {
      rest = rows.front();
      rows = rows.subspan(1);
    }
    piece = rest.first(std::min(rest.size(), pieceBytes));
    rest = rest.subspan(piece.size());
    return piece;
  }

private:
  template <int Width> void write() {
    // Local copies stay in registers, which stores of bytes could not reach.
    const Change *change = changes.data(), *last = change + changes.size();
    std::byte *data = piece.data();
    size_t first = start, end = start + piece.size();
    for (; change != last && change->offset < end; ++change)
      std::memcpy(data + (change->offset - first), &change->value, Width);
    changes = {change, last};
  }

  std::span<const std::span<std::byte>> rows;
  std::span<const Change> changes;
  int width;
  std::span<std::byte> piece;
  std::span<std::byte> rest;
  /// Where `piece` lies in the part.
  size_t start = 0;
};

} // namespace

Patcher::Patcher(Binding &binding) : binding(binding) {
  CopyTable table{.numBases = static_cast<int32_t>(binding.bases.size()),
                  .writesMuch = true};
  CopyBuilder builder(binding.plan->layouts, {}, binding.inputs.rollout,
                      binding.inputs.workspace, table);
  for (const ImageStream &stream : binding.image->streams)
    if (binding.schedule.phaseBatches[stream.key.first] == 0)
      addStream(stream, builder, table);
  program = binding.device->prepare(std::move(table));
}

void Patcher::addStream(const ImageStream &stream, CopyBuilder &builder,
                        CopyTable &table) {
  const Plan &plan = *binding.plan;
  std::vector<Slice> slices =
      slicesOf(plan.layouts,
               plan.phases[stream.key.first].streams[stream.key.second].moves);
  auto next = slices.cbegin();
  for (const Part &part : binding.image->partsOf(stream)) {
    Range window{part.bytes.lo - stream.offset, part.bytes.hi - stream.offset};
    Target &target = targets.emplace_back(Target{&part});
    int64_t first = std::ssize(table.copies);
    bool isPlain = true;
    for (const Fragment &fragment :
         cutSlices(plan.layouts, next, slices.cend(), window)) {
      if (!builder.hasTarget(fragment)) {
        isPlain = false;
        continue;
      }
      Copy copy = builder.unpack(fragment, stream.offset + fragment.offset);
      copy.source.base = imageBase;
      table.copies.push_back(copy);
      target.rows.push_back(
          {fragment.offset - window.lo, fragment.bytes(), copy});
      isPlain &= movesRows(copy);
    }
    if (!isPlain)
      target.rows.clear();
    if (first < std::ssize(table.copies)) {
      target.whole = std::ssize(table.batches);
      table.batches.push_back({first, std::ssize(table.copies)});
    }
  }
}

bool Patcher::isPromising(const Target &target) {
  const Part &part = *target.part;
  return !target.rows.empty() && part.changes && part.base == target.written &&
         std::ssize(*part.changes) * leastBytesPerChange <= part.bytes.size();
}

bool Patcher::pays() const {
  int64_t balance = 0;
  for (const Target &target : targets)
    balance += (isPromising(target) ? 1 : -1) * target.part->bytes.size();
  return balance > 0;
}

bool Patcher::patch(const Target &target) const {
  const Part &part = *target.part;
  std::array<std::byte, streamAlignment> zeros{};
  std::vector<std::span<std::byte>> rows;
  int64_t filled = 0;
  auto padTo = [&](int64_t offset) {
    if (offset > filled)
      rows.emplace_back(zeros.data(), offset - filled);
  };
  for (const auto &[offset, bytes, copy] : target.rows) {
    padTo(offset);
    for (int64_t i = 0; i < copy.shape[0]; ++i)
      for (int64_t j = 0; j < copy.shape[1]; ++j)
        rows.emplace_back(copy.target.at(binding.bases.data(), i, j, 0),
                          copy.shape[2] * byteWidth(copy.to));
    filled = offset + bytes;
  }
  padTo(part.bytes.size());
  // The same changes took the image from that digest to the one it has now.
  PatchingReader reader(rows, part);
  return bestScans().digestPieces([&] { return reader.next(); }) == part.base;
}

void Patcher::write() {
  std::vector<uint8_t> patched(targets.size());
  binding.device->hostThreads()->forEach(
      std::ssize(targets), [&](int64_t index) {
        patched[index] = isPromising(targets[index]) && patch(targets[index]);
      });
  for (int32_t base = 0; base < std::ssize(binding.bases); ++base)
    program->setBase(base, binding.bases[base]);
  for (size_t index = 0; index < targets.size(); ++index)
    if (!patched[index] && targets[index].whole != noId)
      program->launch(Lane::Unpack, targets[index].whole);
}

void Patcher::noteWritten() {
  for (Target &target : targets)
    target.written = target.part->digest;
}

} // namespace reshard
