// Conformance on the compiler's own plans.

#include "runtime/plan/PlanFile.h"
#include "test/runtime/CompiledPlans.h"
#include "test/runtime/Job.h"

namespace reshard::test {
namespace {

class Compiled : public testing::TestWithParam<test::Setup> {
protected:
  void SetUp() override {
    std::optional<std::filesystem::path> folder = compiledPlans();
    if (!folder)
      GTEST_SKIP() << noCompiledPlans;
    for (const auto &entry : std::filesystem::directory_iterator(*folder))
      plans.push_back(entry.path());
    std::ranges::sort(plans);
    ASSERT_FALSE(plans.empty());
  }

  std::vector<std::filesystem::path> plans;
};

INSTANTIATE_TEST_SUITE_P(Conformance, Compiled,
                         testing::Values(allSetups[0], allSetups[1],
                                         allSetups[4],
                                         Setup{"TransposedTwoHosts", true,
                                               false, 2, Strides::Transposed,
                                               Strides::Transposed}),
                         testing::PrintToStringParamName());

TEST_P(Compiled, PlansGiveExactWeights) {
  for (const std::filesystem::path &path : plans) {
    SCOPED_TRACE(path.stem());
    Job(loadPlan(path), GetParam()).run([](Worker &worker) {
      Executor executor(worker.options);
      worker.sync(executor, 1);
      // The second time, memory comes and goes as in a managed switch.
      RunOptions run{.verify = true};
      run.allocate = [&](int64_t storage) { worker.rollout.allocate(storage); };
      run.offload = [&](int64_t storage) { worker.train.offload(storage); };
      worker.sync(executor, 2, run);
    });
  }
}

} // namespace
} // namespace reshard::test
