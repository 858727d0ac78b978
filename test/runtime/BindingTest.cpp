// Conformance: what binding accepts, and that all ranks refuse the rest.

#include "test/runtime/Job.h"
#include "test/runtime/Plans.h"

namespace reshard::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

/// Binds after `spoil` has changed rank 1's options. Every rank must refuse.
void expectRefusal(const std::function<void(BindOptions &)> &spoil,
                   const std::vector<std::string> &parts,
                   ErrorKind kind = ErrorKind::Binding) {
  Job(shufflePlan()).run([&](Worker &worker) {
    BindOptions options = worker.options;
    if (worker.rank == 1)
      spoil(options);
    Error error = errorOf([&] { Executor executor(options); });
    expectError(error, kind, parts);
    EXPECT_THAT(error.peers, ElementsAre(1));
    EXPECT_TRUE(error.weightsIntact);
    EXPECT_TRUE(worker.rollout.isPoisoned());
    // Nothing of the refused binding gets in the way of the next.
    worker.syncTwice();
  });
}

LocalTensor renamed(LocalTensor tensor, const std::string &name,
                    std::optional<int64_t> storage = std::nullopt) {
  tensor.name = name;
  tensor.storage = storage.value_or(tensor.storage);
  return tensor;
}

TEST(Binding, SeesThroughWrappers) {
  Job(shufflePlan()).run([](Worker &worker) {
    const char *prefixes[] = {"module.", "_orig_mod.module.module.",
                              "base_model.model.", "module.base_model.model."};
    for (LocalTensor &tensor : worker.options.train->tensors) {
      if (size_t at = tensor.name.find("weight"); at != std::string::npos)
        tensor.name.insert(at, "_checkpoint_wrapped_module.base_layer.");
      tensor.name.insert(0, prefixes[worker.rank]);
    }
    worker.syncTwice();
  });
}

TEST(Binding, AcceptsAliasesAndExtras) {
  Job(shufflePlan()).run([](Worker &worker) {
    std::vector<LocalTensor> &rollout = worker.options.rollout->tensors;
    LocalTensor embed = rollout.back();
    if (worker.rank == 0)
      rollout.back().name = "head";
    else
      rollout.push_back(renamed(embed, "head"));
    rollout.push_back(renamed(embed, "shortcut.to.embed"));
    rollout.push_back(renamed(embed, "layers.0.rotary_emb.cos_sin_cache", 90));
    rollout.push_back({.name = "layers.0.mask", .optional = true});

    std::vector<LocalTensor> &train = worker.options.train->tensors;
    train.push_back({.name = "layers.0.linear_qkv._extra_state"});
    // A checkpoint may hold a tied weight twice.
    if (worker.rank == 3)
      train.push_back(renamed(train[3], "head", 91));
    worker.syncTwice();
  });
}

TEST(Binding, TakesTensorsInAnyOrder) {
  Job(shufflePlan()).run([](Worker &worker) {
    SideTensors &side = *worker.options.rollout;
    std::ranges::rotate(side.tensors, side.tensors.begin() + worker.rank);
    side.addressOf = [&, first = side.addressOf](size_t index) {
      return first(side.tensors[index].storage);
    };
    worker.syncTwice();
  });
}

TEST(Binding, ListsAllThatIsUnknownOrMissing) {
  Job(shufflePlan()).run([](Worker &worker) {
    if (worker.rank == 0) {
      worker.options.train->tensors[0].name = "stray.a";
      worker.options.train->tensors[2].name = "stray.b";
    }
    if (worker.rank >= 2)
      worker.options.rollout->tensors.pop_back();
    Error error = errorOf([&] { Executor executor(worker.options); });
    EXPECT_STREQ(error.what(),
                 "rank 0: train tensors that the plan needs are missing: "
                 "layers.0.weight, layers.2.weight\n"
                 "  train tensors that the plan does not know: stray.a, "
                 "stray.b\n"
                 "ranks 2-3: rollout tensors that the plan needs are missing: "
                 "embed");
    EXPECT_THAT(error.peers, ElementsAre(0, 2, 3));
  });
}

TEST(Binding, RefusesWrongShapesDtypesAndStrides) {
  expectRefusal(
      [](BindOptions &options) {
        options.train->tensors[1].shape = {3, 12};
        options.train->tensors[2].strides = {24};
        options.rollout->tensors[0].dtype = DType::F16;
        options.rollout->tensors[1].dtype.reset();
        options.rollout->tensors[1].otherDType = "bool";
        options.rollout->tensors[2].strides = {0, 1};
      },
      {"rank 1: ",
       ("train tensor layers.1.weight has shape [3, 12] but the plan expects "
        "[3, 24]"),
       "layers.2.weight has strides [24] for shape [3, 24]",
       ("rollout tensor layers.0.weight is float16 but the plan expects "
        "bfloat16"),
       "layers.1.weight is bool", "strides [0, 1], so its elements overlap"});
}

TEST(Binding, RefusesAnAliasThatWouldGoStale) {
  expectRefusal(
      [](BindOptions &options) {
        std::vector<LocalTensor> &tensors = options.rollout->tensors;
        tensors.push_back(renamed(tensors.back(), "head", 90));
      },
      {"embed and head are one tensor in the plan but separate copies here"});
}

TEST(Binding, RefusesTargetsThatShareMemory) {
  expectRefusal(
      [](BindOptions &options) {
        options.rollout->tensors[1].storage = 0;
        options.rollout->tensors[1].storageOffset = 16;
      },
      {"layers.0.weight and layers.1.weight share memory"});
}

TEST(Binding, RefusesDifferentPlansAndReplicas) {
  expectRefusal([](BindOptions &options) { options.checksum = 0xbad; },
                {"rank 1: has a different plan from rank 0 (checksum bad"});
  expectRefusal([](BindOptions &options) { options.replicas = {0}; },
                {"rank 1: binds replicas 0 but rank 0 binds all"});
}

TEST(Binding, SharesTheCallersRefusal) {
  expectRefusal(
      [](BindOptions &options) {
        options.backend = {};
        options.refusal = Error(ErrorKind::Input, "not a tensor");
      },
      {"rank 1: not a tensor"}, ErrorKind::Input);
}

TEST(Binding, RefusesOnlyStridesThatCarry) {
  // The buffer is [2, 3, 4], and its piece sees it as 2 rows of 12.
  PlanBuilder builder({0}, {0});
  Id tensor = builder.tensor("conv", 2, 12);
  Id source =
      builder.piece(Side::Train, tensor, {0}, {0, 2}, {0, 12}, DType::F32);
  Id target =
      builder.piece(Side::Rollout, tensor, {0}, {0, 2}, {0, 12}, DType::F32);
  builder.plan.layouts.buffers[0].shape = {2, 3, 4};
  builder.direct({builder.move(source, target)}, 16, 0, {0});
  Job(builder.plan, {.trainStrides = Strides::Gapped}).run(&Worker::syncTwice);
  Job(builder.plan, {.trainStrides = Strides::Transposed})
      .run([](Worker &worker) {
        expectError(errorOf([&] { Executor executor(worker.options); }),
                    ErrorKind::Binding,
                    {"conv has strides [12, 1, 3]", "make it contiguous"});
      });
}

TEST(Binding, RefusesASideThatTheRankLacks) {
  Job(spreadPlan(Spread::Relay)).run([](Worker &worker) {
    if (worker.rank == 3)
      std::swap(worker.options.train, worker.options.rollout);
    expectError(errorOf([&] { Executor executor(worker.options); }),
                ErrorKind::Binding,
                {"rank 3: has train tensors, but the plan puts trainer on rank "
                 "0"});
  });
}

TEST(Binding, RefusesBadOptionsAlone) {
  BindOptions options{std::make_shared<Plan>(shufflePlan()), 1, 0,
                      std::make_shared<FileStore>()};
  auto bind = [&] { Executor executor(options); };
  options.replicas = {0, 2};
  expectError(errorOf(bind), ErrorKind::Input,
              {"replicas names 2, but engine has 2; use 0 to 1"});
  options.replicas.emplace();
  expectError(errorOf(bind), ErrorKind::Input, {"replicas is empty"});
  options.wait.seconds = 0;
  expectError(errorOf(bind), ErrorKind::Input, {"timeout must be above 0"});
}

TEST(Binding, KeepsExecutorsApartOnOneStore) {
  Job(shufflePlan(), {"Staged", false}).run([](Worker &worker) {
    Executor first(worker.options);
    Executor again(worker.options);
    worker.options.name = "critic";
    Executor named(worker.options);
    int version = 0;
    for (Executor *executor : {&named, &first, &again, &first})
      worker.sync(*executor, ++version);
  });
}

TEST(Binding, WarnsIfAChosenClusterHasOtherHosts) {
  for (auto [chosen, planned, real, warning] :
       {std::tuple(true, 2, 2, ""), std::tuple(false, 2, 4, ""),
        std::tuple(true, 2, 4, "ranks 0 and 2 share a host"),
        std::tuple(true, 4, 2, "ranks 0 and 2 are on different hosts")}) {
    Plan plan = shufflePlan();
    plan.cluster.chosen = chosen;
    plan.cluster.ranksPerHost = planned;
    Job(plan, {.ranksPerHost = real}).run([text = warning](Worker &worker) {
      Executor executor(worker.options);
      if (*text)
        EXPECT_THAT(executor.warnings(), ElementsAre(HasSubstr(text)));
      else
        EXPECT_THAT(executor.warnings(), testing::IsEmpty());
      worker.sync(executor, 1);
    });
  }
}

} // namespace
} // namespace reshard::test
