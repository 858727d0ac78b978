#include "runtime/core/background/Patcher.h"

#include "runtime/core/support/Threads.h"

#include <cstring>

namespace reshard {
namespace {

/// Shorter rows take longer to hash than to copy.
constexpr int64_t leastRowBytes = 256;

/// Whether the copy moves long rows unchanged, in the order of the image.
bool movesRows(const Copy &copy) {
  int64_t width = byteWidth(copy.from), row = copy.shape[2] * width;
  const int64_t *source = copy.source.strides;
  return copy.from == copy.to && copy.target.strides[2] == width &&
         source[2] == width && (copy.shape[1] == 1 || source[1] == row) &&
         (copy.shape[0] == 1 || source[0] == copy.shape[1] * row) &&
         (row >= leastRowBytes || copy.shape[0] * copy.shape[1] == 1);
}

} // namespace

Patcher::Patcher(Binding &binding) : binding(binding) {
  CopyTable table{.numBases = static_cast<int32_t>(binding.bases.size())};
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
  return !target.rows.empty() && part.changes && part.base == target.written;
}

bool Patcher::pays() const {
  int64_t balance = 0;
  for (const Target &target : targets)
    balance += (isPromising(target) ? 1 : -1) * target.part->bytes.size();
  return balance > 0;
}

bool Patcher::patch(const Target &target) const {
  static constexpr std::array<std::byte, streamAlignment> zeros{};
  const Part &part = *target.part;
  std::byte *const *bases = binding.bases.data();
  std::vector<Bytes> pieces;
  int64_t end = 0;
  auto padTo = [&](int64_t offset) {
    if (offset > end)
      pieces.emplace_back(zeros.data(), offset - end);
  };
  for (const auto &[offset, bytes, copy] : target.rows) {
    padTo(offset);
    for (int64_t i = 0; i < copy.shape[0]; ++i)
      for (int64_t j = 0; j < copy.shape[1]; ++j)
        pieces.emplace_back(copy.target.at(bases, i, j, 0),
                            copy.shape[2] * byteWidth(copy.to));
    end = offset + bytes;
  }
  padTo(part.bytes.size());
  if (bestScans().digest(pieces) != part.base)
    return false;

  // The same changes took the image from that digest to the one it has now.
  auto piece = pieces.begin();
  size_t start = 0;
  for (Change change : *part.changes) {
    while (change.offset - start >= piece->size())
      start += piece++->size();
    if (piece->data() == zeros.data())
      return false;
    auto *place = const_cast<std::byte *>(&(*piece)[change.offset - start]);
    if (part.width == 2)
      std::memcpy(place, &change.value, 2);
    else
      std::memcpy(place, &change.value, part.width);
  }
  return true;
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
