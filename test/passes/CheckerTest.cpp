// The checker can fail: compiled plans are damaged, and each must be refused.

#include "passes/check/Checker.h"

#include "dialect/Clusters.h"
#include "passes/Compiler.h"
#include "runtime/plan/Error.h"
#include "runtime/plan/Inboxes.h"
#include "runtime/plan/PlanFile.h"
#include "test/import/Inspect.h"

#include <gmock/gmock.h>

#include <random>

namespace reshard {
namespace {

using testing::HasSubstr;

Plan compileTiny(const char *train, const char *rollout,
                 CompileOptions options = {}, std::string_view changes = "") {
  options.cluster = defaultCluster();
  options.cluster->ranksPerHost = options.cluster->nicsPerHost = 2;
  return compile(
      test::import(test::tinyConfig("llama", changes), train, rollout),
      options);
}

/// Has sends, relays, and collectives across and inside hosts.
Plan relayedPlan() {
  return compileTiny("fsdp2:dp=8", "vllm:tp=2,replicas=4", {.staging = 4096});
}

/// Has lanes that are cut, forwards to self, and a helper.
Plan pipelinedPlan() {
  Cluster cluster = defaultCluster();
  cluster.ranksPerHost = cluster.nicsPerHost = 2;
  cluster.nic.bandwidth = 1e4;
  Plan plan = compile(test::import(test::tinyConfig("llama"), "fsdp2:dp=3",
                                   "vllm:replicas=5", Placement::Separate),
                      {.staging = 16384, .cluster = cluster});
  EXPECT_TRUE(plan.phases.front().pipelined);
  return plan;
}

constexpr std::string_view blockSizes = R"(
    "hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 2,
    "num_key_value_heads": 2, "head_dim": 128)";

Plan transformedPlan() {
  return compileTiny("fsdp2:dp=3,lora=2,lora_alpha=2", "vllm:quant=fp8", {},
                     blockSizes);
}

template <typename Action> std::string refusalOf(Action action) {
  try {
    action();
    return "accepted";
  } catch (const Error &error) {
    return error.what();
  }
}

std::string verdict(const Plan &plan) {
  return refusalOf([&] { checkPlan(plan); });
}

/// Damages each element of a list in turn, and expects every result to fail.
template <typename Damage>
void expectEachRefused(const Plan &plan, auto listsOf, Damage damage) {
  Plan copy = plan;
  int tried = 0;
  for (auto *list : listsOf(copy)) {
    const auto original = *list;
    for (size_t i = 0; i < original.size(); i += 3, ++tried) {
      damage(*list, list->begin() + static_cast<ptrdiff_t>(i));
      ASSERT_NE(verdict(copy), "accepted") << "element " << i;
      *list = original;
    }
  }
  EXPECT_GT(tried, 1);
  EXPECT_EQ(verdict(copy), "accepted");
}

template <auto outer, auto inner> auto everyList(Plan &plan) {
  std::vector<decltype(&((plan.phases[0].*outer)[0].*inner))> lists;
  for (Phase &phase : plan.phases)
    for (auto &owner : phase.*outer)
      lists.push_back(&(owner.*inner));
  return lists;
}

constexpr auto moves = everyList<&Phase::streams, &Stream::moves>;
constexpr auto sends = everyList<&Phase::steps, &Step::sends>;
constexpr auto collectives = everyList<&Phase::steps, &Step::collectives>;

constexpr auto forwards = everyList<&Phase::steps, &Step::forwards>;

constexpr auto drop = [](auto &list, auto at) { list.erase(at); };
constexpr auto repeat = [](auto &list, auto at) { list.push_back(*at); };

TEST(Checker, RefusesAnythingDropped) {
  Plan plan = relayedPlan();
  expectEachRefused(plan, moves, drop);
  expectEachRefused(plan, sends, drop);
  expectEachRefused(plan, collectives, drop);
}

TEST(Checker, RefusesAnythingDoubled) {
  Plan plan = relayedPlan();
  for (Phase &phase : plan.phases)
    phase.rounds *= 4;
  expectEachRefused(plan, moves, repeat);
  expectEachRefused(plan, sends, repeat);
  expectEachRefused(plan, collectives, repeat);
}

TEST(Checker, RefusesAnythingShifted) {
  Plan plan = relayedPlan();
  expectEachRefused(plan, moves, [](auto &, auto move) {
    move->box[Row] = {move->box[Row].lo + 1, move->box[Row].hi + 1};
  });
  auto shift = [](auto &, auto transfer) {
    transfer->offset += streamAlignment;
  };
  expectEachRefused(plan, sends, shift);
}

TEST(Checker, RefusesAnyDamageToAForward) {
  Plan plan = pipelinedPlan();
  expectEachRefused(plan, forwards, drop);
  expectEachRefused(plan, forwards, repeat);
  expectEachRefused(plan, forwards, [](auto &, auto forward) {
    forward->offset += streamAlignment;
  });
  expectEachRefused(plan, forwards, [](auto &, auto forward) {
    forward->bytes -= streamAlignment;
  });
  expectEachRefused(plan, forwards, [](auto &, auto forward) {
    forward->to.offsets.back() += streamAlignment;
  });
}

TEST(Checker, RefusesBytesThatWaitInAPipeline) {
  Plan plan = pipelinedPlan();
  std::vector<Step> &steps = plan.phases.front().steps;
  steps.insert(steps.begin() + 1, Step());
  EXPECT_THAT(verdict(plan), HasSubstr("may hold another round's bytes"));
}

TEST(Checker, HoldsAPlanToTheEnginesThatItServes) {
  auto compileFor = [](std::vector<int32_t> replicas) {
    return compileTiny("fsdp2:dp=4", "vllm:replicas=4", {.replicas = replicas});
  };
  Plan plan = compileFor({0, 3});
  plan.layouts.replicas = {0, 1, 3};
  EXPECT_THAT(verdict(plan), HasSubstr("on rank 1"));
  plan.layouts.replicas = {0};
  EXPECT_THAT(verdict(plan), HasSubstr("rank 3 is left out, but gets weights"));
}

TEST(Checker, RefusesStepsOutOfOrder) {
  Plan plan = relayedPlan();
  auto phase = std::ranges::find_if(
      plan.phases, [](const Phase &phase) { return phase.steps.size() > 1; });
  ASSERT_NE(phase, plan.phases.end());
  std::ranges::reverse(phase->steps);
  EXPECT_THAT(verdict(plan), testing::AnyOf(HasSubstr("has not arrived"),
                                            HasSubstr("overwritten"),
                                            HasSubstr("cuts through")));
}

TEST(Checker, RefusesTheWrongSource) {
  Plan plan = relayedPlan();
  Move &move = plan.phases[0].streams[0].moves[0];
  ++move.source;
  EXPECT_NE(verdict(plan), "accepted");
}

TEST(Checker, RefusesAnIncompleteListOfRelays) {
  Plan plan = relayedPlan();
  for (Phase &phase : plan.phases)
    phase.relayed.clear();
  EXPECT_THAT(verdict(plan), HasSubstr("streams that it relays"));
}

TEST(Checker, RefusesTransformsWithoutTheirOperands) {
  const Plan plan = transformedPlan();
  ASSERT_FALSE(plan.phases[1].measures.empty());

  Plan damaged = plan;
  damaged.phases[1].waits = false;
  EXPECT_THAT(verdict(damaged), HasSubstr("is read before it has arrived"));

  damaged = plan;
  damaged.phases[2].waits = damaged.phases[3].waits = false;
  EXPECT_THAT(verdict(damaged),
              HasSubstr("is read before it has been measured"));

  // With three holders of a block, the first must wait to hear from the others.
  damaged = compileTiny("fsdp2:dp=6", "vllm:quant=fp8", {}, blockSizes);
  damaged.phases[1].waits = false;
  EXPECT_THAT(verdict(damaged), HasSubstr("misses part of a block"));

  damaged = plan;
  damaged.phases[1] = {.waits = true, .measures = plan.phases[1].measures};
  EXPECT_THAT(verdict(damaged), HasSubstr("misses part of a block"));

  damaged = plan;
  for (Piece &piece : damaged.layouts.pieces)
    piece.loraA = piece.loraB = noId;
  EXPECT_THAT(verdict(damaged), HasSubstr("without its LoRA factors"));
}

TEST(Checker, RefusesASwitchThatLosesStateOrMemory) {
  const Plan plan =
      compileTiny("fsdp2:dp=2", "vllm:tp=2",
                  {.offload = std::vector{StateKind::Grads, StateKind::Weights},
                   .rolloutMemory = RolloutMemory::Engine});
  auto after = [&](auto damage) {
    Plan damaged = plan;
    damage(damaged.memory);
    return verdict(damaged);
  };
  EXPECT_THAT(
      after([](MemoryPlan &m) { m.enter[0].state = StateKind::Weights; }),
      HasSubstr("releasing weights would lose them"));
  EXPECT_THAT(after([](MemoryPlan &m) { std::swap(m.enter[1], m.enter[2]); }),
              HasSubstr("before it wakes them"));
  EXPECT_THAT(after([](MemoryPlan &m) { m.exit.pop_back(); }),
              HasSubstr("does not restore grads"));
  EXPECT_THAT(after([](MemoryPlan &m) { std::swap(m.exit[0], m.exit[1]); }),
              HasSubstr("must start with sleep"));
  EXPECT_THAT(after([](MemoryPlan &m) { m.deviceLimit = 100; }),
              HasSubstr("over the limit of 100 B"));
  EXPECT_THAT(after([](MemoryPlan &m) { m.hostLimit = 100; }),
              HasSubstr("a host pins"));
}

TEST(PlanFile, RoundTrips) {
  for (const Plan &plan : {relayedPlan(), transformedPlan(), pipelinedPlan()}) {
    std::string bytes = serializePlan(plan);
    EXPECT_EQ(serializePlan(parsePlan(bytes)), bytes);
    EXPECT_EQ(verdict(parsePlan(bytes)), "accepted");
  }
}

TEST(PlanFile, ARankDecodesOnlyItsOwnStreams) {
  const Plan whole = compileTiny("fsdp2:dp=8", "vllm:pp=2,replicas=4");
  Plan part = parsePlanFor(serializePlan(whole), 3);
  int own = 0, others = 0;
  for (size_t phase = 0; phase < whole.phases.size(); ++phase) {
    EXPECT_EQ(targetsOf(part.layouts, part.phases[phase]),
              targetsOf(whole.layouts, whole.phases[phase]));
    for (size_t id = 0; const Stream &stream : whole.phases[phase].streams) {
      size_t moves = part.phases[phase].streams[id++].moves.size();
      bool handles = contains(whole.layouts.rankSets[stream.pack.ranks], 3) ||
                     contains(whole.layouts.rankSets[stream.unpack.ranks], 3);
      EXPECT_EQ(moves, handles ? stream.moves.size() : 0);
      ++(handles ? own : others);
    }
  }
  EXPECT_GT(std::min(own, others), 0);
  EXPECT_THAT(refusalOf([&] { serializePlan(part); }),
              HasSubstr("only a whole plan"));
}

TEST(PlanFile, RefusesDamage) {
  const std::string bytes = serializePlan(relayedPlan());
  auto parse = [](const std::string &text) {
    return refusalOf([&] { parsePlan(text); });
  };
  EXPECT_THAT(parse(""), HasSubstr("not a reshard plan"));
  EXPECT_THAT(parse(bytes.substr(0, 10)), HasSubstr("cut short"));
  EXPECT_THAT(parse(bytes + "x"), HasSubstr("after its header"));
  EXPECT_THAT(parse(std::string(bytes).replace(4, 1, "\x05")),
              HasSubstr("format version 5"));
  std::mt19937 random(1); // NOLINT(bugprone-random-generator-seed)
  for (int trial = 0; trial < 200; ++trial) {
    std::string flipped = bytes;
    flipped[random() % bytes.size()] ^= static_cast<char>(1 << random() % 8);
    ASSERT_NE(parse(flipped), "accepted");
  }
}

TEST(PlanFile, ChecksOffsetsEvenWithTheRightChecksum) {
  auto after = [plan = relayedPlan()](auto damage) {
    Plan damaged = plan;
    damage(damaged);
    return refusalOf([&] { parsePlan(serializePlan(damaged)); });
  };
  EXPECT_THAT(after([](Plan &p) { p.layouts.pieces[0].offset = INT64_MAX; }),
              HasSubstr("reaches outside"));
  EXPECT_THAT(after([](Plan &p) { p.layouts.pieces[0].strides[Row] = -1; }),
              HasSubstr("reaches outside"));
  EXPECT_THAT(
      after([](Plan &p) { p.phases[0].streams[0].moves[0].target = -2; }),
      HasSubstr("piece -2 does not exist"));
  EXPECT_THAT(
      after([](Plan &p) { p.phases[0].streams[0].pack.offsets = {1 << 20}; }),
      HasSubstr("fit a slot"));
}

TEST(Checker, BatchesTakeTurnsAfterTheEnginesTensors) {
  Layouts layouts = test::import(test::tinyConfig("llama"), "hf", "hf");
  layouts.replayScratch = 0;
  int32_t batches = 0;
  for (Buffer &buffer : layouts.buffers)
    if (buffer.side == Side::Rollout && !buffer.perLayer()) {
      buffer.use = BufferUse::Loader;
      buffer.batch = ++batches;
    }
  const Plan plan = compile(layouts, {});
  ASSERT_GT(batches, 1);
  for (size_t last = plan.phases.size() - batches; last < plan.phases.size();
       ++last) {
    Plan swapped = plan;
    std::swap(swapped.phases[last - 1], swapped.phases[last]);
    EXPECT_THAT(verdict(swapped), HasSubstr("is written after inbox"));
  }
  Plan mixed = plan;
  mixed.layouts
      .buffers[plan.layouts
                   .pieces[plan.phases.back().streams[0].moves[0].target]
                   .buffer]
      .batch = 1;
  EXPECT_THAT(verdict(mixed), HasSubstr("each batch needs phases of its own"));
}

} // namespace
} // namespace reshard
