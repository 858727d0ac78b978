#include "runtime/core/execution/Digester.h"

#include "runtime/plan/Overheads.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace reshard {

/// Staging may be tiny, or the partner's, so digests have their own buffer.
constexpr int64_t scratchBytes = verifyScratchBytes;
/// So many copies are described in less than a page of device memory.
constexpr size_t mostCopies = driverPageBytes / 2 / transformDescriptorBytes;

static DType targetType(const Layouts &layouts, const Move &move) {
  return layouts.bufferOf(layouts.pieces[move.target]).dtype;
}

void cutForDigests(const Layouts &layouts, const Slice &slice,
                   std::vector<Fragment> &fragments) {
  // As targets the wire's bytes may be several times as many.
  int64_t growth =
      byteWidth(targetType(layouts, *slice.move)) / byteWidth(slice.move->wire);
  int64_t step = scratchBytes / std::max<int64_t>(growth, 2);
  for (int64_t at = slice.bytes.lo; at < slice.bytes.hi; at += step)
    cutSlice(layouts, slice, {at, at + step}, fragments);
}

Digester::Digester(Binding &binding)
    : binding(binding), layouts(binding.plan->layouts), device(*binding.device),
      builder(layouts, binding.inputs.train, binding.inputs.rollout,
              binding.inputs.workspace, table),
      trainReader(layouts, {}, binding.inputs.train, binding.inputs.workspace,
                  table) {}

int64_t Digester::reserve(int64_t elements, DType held, DType hashed) {
  if (segments.size() == mostCopies)
    flush();
  int64_t bytes = elements * byteWidth(held);
  if (segments.empty() || used + bytes > scratchBytes) {
    table.batches.push_back({std::ssize(segments), std::ssize(segments)});
    used = 0;
  }
  ++table.batches.back().hi;
  segments.push_back({used, elements, held, hashed});
  return std::exchange(used, roundUp(used + bytes, streamAlignment));
}

void Digester::addSource(const Fragment &fragment) {
  int64_t offset = reserve(fragment.box.volume(), fragment.move->wire,
                           targetType(layouts, *fragment.move));
  table.copies.push_back(builder.pack(fragment, offset));
}

void Digester::addTarget(const Fragment &fragment, Side side) {
  DType dtype = targetType(layouts, *fragment.move);
  int64_t offset = reserve(fragment.box.volume(), dtype, dtype);
  table.copies.push_back(
      (side == Side::Train ? trainReader : builder).readBack(fragment, offset));
}

int64_t Digester::hash(const Segment &segment, const std::byte *scratch) {
  const std::byte *data = scratch + segment.offset;
  int64_t width = byteWidth(segment.hashed);
  if (segment.held != segment.hashed) {
    converted.resize(segment.elements * width);
    for (int64_t i = 0; i < segment.elements; ++i)
      convertElement(&converted[i * width], segment.hashed,
                     data + i * byteWidth(segment.held), segment.held);
    data = converted.data();
  }
  return XXH3_64bits(data, segment.elements * width);
}

int64_t Digester::ofPacked(const Fragment &fragment, const std::byte *stream) {
  return hash({fragment.offset, fragment.box.volume(), fragment.move->wire,
               targetType(layouts, *fragment.move)},
              stream);
}

void Digester::flush() {
  if (segments.empty())
    return;
  Binding::Scratch &scratch = binding.scratch;
  if (!scratch.host)
    scratch.host = device.allocateHost(scratchBytes);
  if (!scratch.device)
    scratch.device = device.allocate(scratchBytes);
  // Only the bases in use get numbers, or each flush would cost as much as the
  // rank has tensors. Staging and workspace keep theirs.
  std::vector<std::byte *> bases{scratch.device->data(),
                                 binding.bases[workspaceBase]};
  for (Copy &copy : table.copies)
    if (copy.source.base >= firstTensorBase) {
      bases.push_back(binding.bases[copy.source.base]);
      copy.source.base = std::ssize(bases) - 1;
    }
  std::vector<Range> batches = table.batches;
  table.numBases = std::ssize(bases);
  scratch.program = device.prepare(std::exchange(table, {}));
  for (int32_t base = 0; base < std::ssize(bases); ++base)
    scratch.program->setBase(base, bases[base]);

  Event &copied = *binding.laneEnds[static_cast<int>(Lane::Pack)];
  for (int32_t batch = 0; batch < std::ssize(batches); ++batch) {
    const Segment &last = segments[batches[batch].hi - 1];
    scratch.program->launch(Lane::Pack, batch);
    device.copy(Lane::Pack, scratch.host->data(), scratch.device->data(),
                last.offset + last.elements * byteWidth(last.held));
    device.record(Lane::Pack, copied);
    device.wait(copied, binding.coordinator->watchful);
    for (int64_t i = batches[batch].lo; i < batches[batch].hi; ++i)
      digests.push_back(hash(segments[i], scratch.host->data()));
  }
  scratch.program.reset();
  segments.clear();
}

Digests Digester::finish() {
  flush();
  return std::exchange(digests, {});
}

std::vector<Id> Digester::findUnfilled(const Padding &padding) {
  DType dtype = layouts.buffers[padding.buffer].dtype;
  int64_t width = byteWidth(dtype), step = scratchBytes / width;
  std::vector<std::byte> zeros(std::min(step, padding.elements.size()) * width);
  std::vector<std::pair<Id, int64_t>> expected;
  Padding part = padding;
  for (int64_t at = padding.elements.lo; at < padding.elements.hi; at += step) {
    part.elements = intersect({at, at + step}, padding.elements);
    // Each copy that would write zeros is turned round, to read what is there.
    for (Copy copy : builder.fill(part)) {
      expected.emplace_back(copy.target.base - binding.inputs.rollout.firstBase,
                            XXH3_64bits(zeros.data(), copy.elements() * width));
      copy.op = CopyOp::Cast;
      copy.source = copy.target;
      copy.target = {stagingBase,
                     reserve(copy.elements(), dtype, dtype),
                     {copy.shape[1] * copy.shape[2] * width,
                      copy.shape[2] * width, width}};
      table.copies.push_back(copy);
    }
  }
  Digests found = finish();
  std::vector<Id> entries;
  for (size_t i = 0; i < found.size(); ++i)
    if (found[i] != expected[i].second)
      entries.push_back(expected[i].first);
  return entries;
}

} // namespace reshard
