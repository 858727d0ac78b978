#include "runtime/core/support/HostUsage.h"

#include <gtest/gtest.h>

#include <fstream>

namespace reshard {
namespace {

namespace fs = std::filesystem;

class HostUsageTest : public testing::Test {
protected:
  void SetUp() override {
    write("proc/self/status", "Name:\tpython\nVmRSS:\t   12 kB\n");
    write("proc/meminfo", "MemTotal: 99 kB\nMemAvailable: 50 kB\n");
  }
  void TearDown() override { fs::remove_all(root); }

  void write(const fs::path &file, const char *text) {
    fs::create_directories((root / file).parent_path());
    std::ofstream(root / file) << text;
  }

  fs::path root =
      fs::path(testing::TempDir()) / ("reshard-" + std::to_string(getpid()));
};

TEST_F(HostUsageTest, NoCgroup) {
  HostUsage usage = readHostUsage(root);
  EXPECT_EQ(usage.rss, 12 * 1024);
  EXPECT_EQ(usage.available, 50 * 1024);
  EXPECT_EQ(usage.cgroupUsed, std::nullopt);
}

TEST_F(HostUsageTest, Version2WithALimitAbove) {
  write("proc/self/cgroup", "0::/pod/job\n");
  write("sys/fs/cgroup/pod/job/memory.current", "700\n");
  write("sys/fs/cgroup/pod/job/memory.max", "max\n");
  write("sys/fs/cgroup/pod/job/memory.stat", "anon 1\nshmem 300\n");
  write("sys/fs/cgroup/pod/memory.current", "900\n");
  write("sys/fs/cgroup/pod/memory.max", "1000\n");
  write("sys/fs/cgroup/pod/memory.stat", "inactive_file 20\nactive_file 5\n");
  HostUsage usage = readHostUsage(root);
  EXPECT_EQ(usage.cgroupUsed, 700);
  EXPECT_EQ(usage.cgroupShared, 300);
  EXPECT_EQ(usage.cgroupLimit, 1000);
  EXPECT_EQ(usage.available, 125);
}

TEST_F(HostUsageTest, Version1InAContainerThatSeesOnlyItself) {
  write("proc/self/cgroup", "0::/\n4:cpu,memory:/docker/1f\n");
  write("sys/fs/cgroup/memory/memory.usage_in_bytes", "700\n");
  write("sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712\n");
  write("sys/fs/cgroup/memory/memory.stat", "shmem 1\ntotal_shmem 300\n");
  HostUsage usage = readHostUsage(root);
  EXPECT_EQ(usage.cgroupUsed, 700);
  EXPECT_EQ(usage.cgroupShared, 300);
  EXPECT_EQ(usage.cgroupLimit, std::nullopt);
  EXPECT_EQ(usage.available, 50 * 1024);
}

} // namespace
} // namespace reshard
