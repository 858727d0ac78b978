// How much host memory this process and its cgroup use, and how much is left.

#ifndef RESHARD_RUNTIME_CORE_SUPPORT_HOSTUSAGE_H
#define RESHARD_RUNTIME_CORE_SUPPORT_HOSTUSAGE_H

#include <cstdint>
#include <filesystem>
#include <optional>

namespace reshard {

/// Bytes. A figure is empty if the system does not give it.
struct HostUsage {
  std::optional<int64_t> rss;
  /// All that the cgroup is charged for, shared memory and file cache included.
  std::optional<int64_t> cgroupUsed;
  std::optional<int64_t> cgroupShared;
  /// The lowest limit on the cgroup or one above it.
  std::optional<int64_t> cgroupLimit;
  /// What could still be taken without swapping or passing a cgroup's limit.
  std::optional<int64_t> available;
};

/// Reads `proc` and `sys/fs/cgroup`, version 1 or 2, under `root`.
HostUsage readHostUsage(const std::filesystem::path &root = "/");

} // namespace reshard

#endif // RESHARD_RUNTIME_CORE_SUPPORT_HOSTUSAGE_H
