// Deltas, relays and patches in one job, above all for the sanitizers.
// test/python has the behaviour of background syncs.

#include "runtime/plan/Images.h"
#include "runtime/plan/PlanFile.h"
#include "test/runtime/CompiledPlans.h"
#include "test/runtime/Job.h"

namespace reshard::test {
namespace {

TEST(Background, DeltasThereAndBackGiveTheFirstVersion) {
  std::optional<std::filesystem::path> folder = compiledPlans();
  if (!folder)
    GTEST_SKIP() << noCompiledPlans;
  Job job(loadPlan(*folder / "deltas.rplan"), allSetups[2]);
  job.run([&](Worker &worker) {
    Executor executor(worker.options);
    int64_t whole = worker.sync(executor, 1).bytesReceived;
    for (int version = 2; version < 8; ++version) {
      worker.train.fill(1);
      if (const auto &side = worker.options.train; side && version % 2 == 0)
        for (size_t index = 0; index < side->tensors.size(); ++index)
          *side->addressOf(index) ^= std::byte{1};
      executor.start({.version = version});
      worker.train.poison();
      pollUntil({30}, "the version", [&] { return executor.ready(); });
      EXPECT_LE(executor.commit().bytesReceived, whole / 100);
      EXPECT_EQ(worker.rollout.faults(1).empty(),
                version % 2 == 1 || !worker.options.rollout);
    }
    job.meet("done", job.plan->layouts.worldSize);
  });
}

TEST(Background, AStreamEntersEachHostOnceAndLeavesItAtMostOnce) {
  const std::vector<Rank> takers{1, 2, 3, 4, 5, 6, 7};
  auto hostOf = [](Rank rank) { return rank / 2; };
  EXPECT_THAT(suppliersOf(0, takers, 0, hostOf),
              testing::ElementsAre(0, 0, 2, 2, 4, 4, 6));
  EXPECT_THAT(suppliersOf(0, takers, 1, hostOf),
              testing::ElementsAre(0, 3, 7, 5, 0, 7, 5));
}

} // namespace
} // namespace reshard::test
