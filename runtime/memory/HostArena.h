// Host memory for offloaded state: pinned once, at its exact size, and reused.

#ifndef RESHARD_RUNTIME_MEMORY_HOSTARENA_H
#define RESHARD_RUNTIME_MEMORY_HOSTARENA_H

#include "runtime/core/Device.h"

#include <map>
#include <span>

namespace reshard {

/// Grows by one chunk for each request that its holes cannot hold.
class HostArena {
public:
  using Block = std::span<std::byte>;
  static constexpr int64_t alignment = 64;

  explicit HostArena(Device &device) : device(device) {}

  /// One block for each size. If it throws, it has handed out none.
  std::vector<Block> allocate(std::span<const int64_t> sizes);
  void free(Block block);
  /// Gives the system every chunk that holds no block.
  void trim();

  /// The bytes taken from the system.
  int64_t size() const;

private:
  struct Chunk {
    std::unique_ptr<Memory> memory;
    /// Sizes by address. No two touch.
    std::map<std::byte *, int64_t> holes;
  };

  /// Takes from the smallest hole that is large enough, or returns null.
  std::byte *take(int64_t bytes);
  std::byte *grow(int64_t bytes);

  Device &device;
  std::map<std::byte *, Chunk> chunks;
};

} // namespace reshard

#endif // RESHARD_RUNTIME_MEMORY_HOSTARENA_H
