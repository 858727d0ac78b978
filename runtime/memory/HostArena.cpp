#include "runtime/memory/HostArena.h"

#include "runtime/core/support/HostUsage.h"

namespace reshard {

static int64_t padded(int64_t bytes) {
  return roundUp(bytes, HostArena::alignment);
}

/// Lays the blocks that have no place yet end to end, from `next`.
static void placeRest(std::vector<HostArena::Block> &blocks,
                      std::span<const int64_t> sizes, std::byte *next) {
  for (size_t i = 0; i < sizes.size(); ++i) {
    if (!blocks[i].empty())
      continue;
    blocks[i] = {next, static_cast<size_t>(sizes[i])};
    next += padded(sizes[i]);
  }
}

std::vector<HostArena::Block>
HostArena::allocate(std::span<const int64_t> sizes) {
  std::vector<Block> blocks(sizes.size());
  int64_t missing = 0;
  for (int64_t bytes : sizes)
    missing += padded(bytes);
  if (missing == 0)
    return blocks;

  // State that is made anew each step, as gradients are, refills its own hole.
  if (std::byte *start = take(missing)) {
    placeRest(blocks, sizes, start);
    return blocks;
  }
  for (size_t i = 0; i < sizes.size(); ++i) {
    if (std::byte *start = take(padded(sizes[i]))) {
      blocks[i] = {start, static_cast<size_t>(sizes[i])};
      missing -= padded(sizes[i]);
    }
  }
  try {
    if (missing > 0)
      placeRest(blocks, sizes, grow(missing));
  } catch (...) {
    for (Block block : blocks)
      free(block);
    throw;
  }
  return blocks;
}

std::byte *HostArena::take(int64_t bytes) {
  Chunk *owner = nullptr;
  std::byte *start = nullptr;
  int64_t smallest = 0;
  for (auto &[_, chunk] : chunks)
    for (auto [address, size] : chunk.holes)
      if (size >= bytes && (!owner || size < smallest))
        std::tie(owner, start, smallest) = std::tuple(&chunk, address, size);
  if (!owner)
    return nullptr;
  owner->holes.erase(start);
  if (smallest > bytes)
    owner->holes.emplace(start + bytes, smallest - bytes);
  return start;
}

std::byte *HostArena::grow(int64_t bytes) {
  trim();
  // The kernel grants more than it has, and kills the process that touches it.
  std::optional<int64_t> available = readHostUsage().available;
  if (available && bytes > *available)
    throw Error(ErrorKind::Memory,
                concat("offloading needs ", bytes,
                       " more bytes of host memory, but only ", *available,
                       " are available; offload fewer kinds of state, or drop "
                       "the gradients"));
  std::unique_ptr<Memory> memory = device.allocateHost(bytes);
  std::byte *start = memory->data();
  chunks[start].memory = std::move(memory);
  return start;
}

void HostArena::free(Block block) {
  if (block.empty())
    return;
  auto &holes = std::prev(chunks.upper_bound(block.data()))->second.holes;
  auto hole = holes.emplace(block.data(), padded(block.size())).first;
  auto joinNext = [&](auto first) {
    auto next = std::next(first);
    if (next != holes.end() && first->first + first->second == next->first) {
      first->second += next->second;
      holes.erase(next);
    }
  };
  joinNext(hole);
  if (hole != holes.begin())
    joinNext(std::prev(hole));
}

void HostArena::trim() {
  std::erase_if(chunks, [](const auto &item) {
    const Chunk &chunk = item.second;
    return !chunk.holes.empty() &&
           chunk.holes.begin()->second == chunk.memory->size();
  });
}

int64_t HostArena::size() const {
  int64_t bytes = 0;
  for (const auto &[_, chunk] : chunks)
    bytes += chunk.memory->size();
  return bytes;
}

} // namespace reshard
