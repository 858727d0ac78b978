// The CPU back end under the conformance suite, and what only it can show.

#include "runtime/cpu/CpuBackend.h"
#include "test/runtime/Backend.h"
#include "test/runtime/Job.h"
#include "test/runtime/Plans.h"
#include "test/runtime/SocketNetwork.h"

#include <fstream>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <malloc.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

namespace reshard::test {

Backend makeBackend(Rank) { return makeCpuBackend(2, connectSockets); }

namespace {

using enum DType;

/// Makes process_vm_readv fail in this process, as a container's profile may.
void denyPulls() {
  sock_filter code[] = {
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_readv, 0, 1),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)};
  sock_fprog program{std::size(code), code};
  ASSERT_EQ(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
  ASSERT_EQ(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program), 0);
}

/// Descriptors, threads and shared mappings of reshard's.
std::array<int64_t, 3> countResources() {
  auto count = [](const char *folder) {
    return std::distance(std::filesystem::directory_iterator(folder), {});
  };
  int64_t mappings = 0;
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);)
    mappings += line.find("memfd:reshard") != std::string::npos;
  return {count("/proc/self/fd"), count("/proc/self/task"), mappings};
}

TEST(Cpu, PullsUnlessARankCannot) {
  Job(shufflePlan()).run([](Worker &worker) {
    EXPECT_TRUE(Executor(worker.options).pulls());
    if (worker.rank == 3)
      denyPulls();
    Executor executor(worker.options);
    EXPECT_FALSE(executor.pulls());
    worker.sync(executor, 1);
  });
}

/// Large enough for threads, streaming stores, several bounces and calls, and
/// gaps between rows both above and below what is read along.
TEST(Cpu, MovesLargeTensors) {
  for (const Shuffle &shuffle : {Shuffle{BF16, BF16, 4402, 130, 1 << 22},
                                 Shuffle{BF16, BF16, 130, 4402, 1 << 22},
                                 Shuffle{F32, BF16, 130, 4402, 1 << 22}})
    for (bool pulls : {true, false})
      Job(shufflePlan(shuffle), {.pulls = pulls}).run([](Worker &worker) {
        Executor executor(worker.options);
        worker.sync(executor, 1);
      });
}

TEST(Cpu, ReachesPastTwoBillionElements) {
  constexpr Range rows{0, 65537};
  constexpr Range cols{0, 32768};
  constexpr int64_t edge = int64_t{1} << 31;
  PlanBuilder builder({0}, {1});
  Id tensor = builder.tensor("huge", rows.hi, cols.hi);
  Move move =
      builder.move(builder.piece(Side::Train, tensor, {0}, rows, cols, U8),
                   builder.piece(Side::Rollout, tensor, {1}, rows, cols, U8));
  builder.direct({move}, 48 << 20, 0, {1});
  for (bool pulls : {true, false}) {
    // The job's own plan is small: filling two gigabytes would take too long.
    Job(PlanBuilder({0}, {1}).plan, {.pulls = pulls}).run([&](Worker &worker) {
      auto memory = worker.options.backend.device->allocate(rows.hi * cols.hi);
      std::byte *data = memory->data();
      const int64_t markers[] = {0, edge - 1, edge, memory->size() - 1};
      for (int64_t at : markers)
        data[at] = std::byte(worker.rank == 0 ? at % 251 + 1 : 0);
      worker.options.plan = std::make_shared<Plan>(builder.plan);
      SideTensors &side =
          worker.rank == 0 ? *worker.options.train : *worker.options.rollout;
      side.tensors = {{"huge", 0, U8, "", {rows.hi, cols.hi}}};
      side.addressOf = [data](size_t) { return data; };
      Executor(worker.options).run();
      for (int64_t at : markers)
        EXPECT_EQ(data[at], std::byte(at % 251 + 1));
    });
  }
}

TEST(Cpu, RefusesAnUnmappedTarget) {
  Job(shufflePlan()).run([](Worker &worker) {
    // Linux never maps the first page.
    if (worker.rank == 1)
      worker.options.rollout->addressOf = [](size_t) {
        return reinterpret_cast<std::byte *>(64);
      };
    Executor executor(worker.options);
    expectError(errorOf([&] { executor.run(); }), ErrorKind::Memory,
                {"rank 1: the memory of rollout tensor layers.0.weight"});
  });
}

TEST(Cpu, NeedsANetworkBetweenHosts) {
  Job(shufflePlan(), {.ranksPerHost = 2}).run([](Worker &worker) {
    worker.options.backend = makeCpuBackend(1);
    EXPECT_THAT(errorOf([&] { Executor executor(worker.options); }).what(),
                testing::HasSubstr("no network"));
  });
}

TEST(Cpu, AFrozenStoreIsATimeout) {
  struct FrozenStore : Store {
    void set(const std::string &, const std::string &) override { pause(); }
    std::optional<std::string> get(const std::string &) override {
      pause();
      return std::nullopt;
    }
    int64_t add(const std::string &, int64_t) override { return pause(); }
    void erase(const std::string &) override { pause(); }
  };
  Job(shufflePlan(), {.timeout = 0.2}).run([](Worker &worker) {
    worker.options.store = std::make_shared<FrozenStore>();
    expectError(errorOf([&] { Executor executor(worker.options); }),
                ErrorKind::Timeout, {"waiting for the store to answer"});
  });
}

TEST(Cpu, AThousandRunsLeaveNothingBehind) {
  for (const test::Setup &setup : {allSetups[0], allSetups[2]}) {
    Job job(shufflePlan({.window = 1024}), setup);
    job.run([&](Worker &worker) {
      // The device keeps its threads, so have it start them first.
      worker.syncTwice();
      auto unbound = countResources();
      {
        Executor executor(worker.options);
        auto runAndCount = [&](int runs, const std::string &name) {
          for (int i = 0; i < runs; ++i)
            executor.run();
          job.meet(name + " ran", 4);
          int64_t keys = job.store->countKeys();
          job.meet(name + " counted", 4);
          return std::tuple(countResources(), keys, mallinfo2().uordblks);
        };
        auto [resources, keys, heap] = runAndCount(50, "few");
        auto [laterResources, laterKeys, laterHeap] = runAndCount(1000, "many");
        EXPECT_EQ(laterResources, resources);
        // The test's own meetings add up to three.
        EXPECT_LE(laterKeys, keys + 3);
        EXPECT_LE(laterHeap, heap + 8000);
        worker.sync(executor, 3);
      }
      // A joined thread takes a moment to leave the list.
      pollUntil({5}, "resources to be freed",
                [&] { return countResources() == unbound; });
    });
  }
}

} // namespace
} // namespace reshard::test
