#include "runtime/core/support/HostUsage.h"

#include <algorithm>
#include <fstream>
#include <sstream>
#include <string>

namespace reshard {
namespace {

namespace fs = std::filesystem;

/// What one version of cgroups calls things.
struct CgroupNames {
  const char *mount;
  const char *used;
  const char *limit;
  const char *shared;
  const char *activeFiles;
  const char *inactiveFiles;
};

constexpr CgroupNames version1 = {
    "sys/fs/cgroup/memory", "memory.usage_in_bytes", "memory.limit_in_bytes",
    "total_shmem",          "total_active_file",     "total_inactive_file"};
constexpr CgroupNames version2 = {"sys/fs/cgroup", "memory.current",
                                  "memory.max",    "shmem",
                                  "active_file",   "inactive_file"};

/// Version 1 spells "no limit" as a number near 2^63.
constexpr int64_t noLimit = int64_t{1} << 62;

struct Cgroup {
  const CgroupNames *names = &version2;
  /// Relative to the mount.
  fs::path path;
};

} // namespace

static std::optional<int64_t> readNumber(const fs::path &file) {
  int64_t number = 0;
  if (std::ifstream(file) >> number)
    return number;
  return std::nullopt;
}

/// Reads a line like `name 12` or `name 12 kB`.
static std::optional<int64_t> readField(const fs::path &file,
                                        std::string_view name) {
  std::ifstream in(file);
  for (std::string line; std::getline(in, line);) {
    std::istringstream words(line);
    std::string key;
    int64_t number = 0;
    if (words >> key >> number && key == name)
      return line.ends_with("kB") ? number * 1024 : number;
  }
  return std::nullopt;
}

/// On a machine with both versions, the memory controller is in version 1.
static Cgroup findCgroup(const fs::path &root) {
  Cgroup found;
  std::ifstream in(root / "proc/self/cgroup");
  for (std::string id, controllers, path; std::getline(in, id, ':') &&
                                          std::getline(in, controllers, ':') &&
                                          std::getline(in, path);) {
    if (("," + controllers + ",").find(",memory,") != std::string::npos)
      return {&version1, fs::path(path).relative_path()};
    if (controllers.empty())
      found.path = fs::path(path).relative_path();
  }
  return found;
}

static void lowerTo(std::optional<int64_t> &value, int64_t bound) {
  value = std::min(value.value_or(bound), bound);
}

static void addCgroup(const fs::path &folder, const CgroupNames &names,
                      HostUsage &usage) {
  std::optional<int64_t> used = readNumber(folder / names.used);
  if (!used)
    return;
  fs::path stat = folder / "memory.stat";
  if (!usage.cgroupUsed) {
    usage.cgroupUsed = used;
    usage.cgroupShared = readField(stat, names.shared);
  }
  int64_t limit = readNumber(folder / names.limit).value_or(noLimit);
  if (limit >= noLimit)
    return;
  int64_t fileCache = readField(stat, names.activeFiles).value_or(0) +
                      readField(stat, names.inactiveFiles).value_or(0);
  lowerTo(usage.cgroupLimit, limit);
  lowerTo(usage.available, std::max<int64_t>(0, limit - *used + fileCache));
}

HostUsage readHostUsage(const fs::path &root) {
  HostUsage usage;
  usage.rss = readField(root / "proc/self/status", "VmRSS:");
  usage.available = readField(root / "proc/meminfo", "MemAvailable:");
  // Limits above the cgroup bind it too. A container may see only the top.
  auto [names, path] = findCgroup(root);
  for (; !path.empty(); path = path.parent_path())
    addCgroup(root / names->mount / path, *names, usage);
  addCgroup(root / names->mount, *names, usage);
  return usage;
}

} // namespace reshard
