// The double's device memory. Its addresses fault when the host touches them;
// only queued work reaches the bytes, through a second mapping.

#ifndef RESHARD_TEST_CUDA_DOUBLE_MEMORY_H
#define RESHARD_TEST_CUDA_DOUBLE_MEMORY_H

#include <cstddef>
#include <cstdint>
#include <sys/types.h>

namespace reshard::fake {

struct Region {
  uintptr_t start = 0;
  size_t bytes = 0;
  /// Where the host can reach the bytes.
  std::byte *backing = nullptr;
  /// -1 for pinned host memory.
  int device = -1;
  bool mapped = true;
  bool imported = false;
  /// Where it lies in the process's heap file.
  off_t offset = 0;

  bool covers(uintptr_t address, size_t count) const {
    return address >= start && address + count <= start + bytes;
  }
};

/// The device allocation or pinned range around `address`, or null.
const Region *regionAt(uintptr_t address);

/// The bytes behind an address, or null unless a device can reach them all.
std::byte *reach(const void *address, size_t bytes);

/// Names a file in a way that another process of this user can open.
struct SharedFile {
  pid_t process = 0;
  int descriptor = -1;

  /// Makes a sparse file in memory, which stays open.
  static SharedFile create(off_t bytes);
  /// Returns a new descriptor, or -1 if the owner has gone.
  int open() const;
};

} // namespace reshard::fake

#endif // RESHARD_TEST_CUDA_DOUBLE_MEMORY_H
