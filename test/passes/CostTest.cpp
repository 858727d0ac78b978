// Bounds, simulated times and peaks that were worked out by hand.

#include "dialect/Clusters.h"
#include "passes/Compiler.h"
#include "passes/check/MemoryModel.h"
#include "passes/cost/Copies.h"
#include "passes/cost/LowerBound.h"
#include "passes/cost/Simulator.h"
#include "passes/cost/Traffic.h"
#include "passes/cost/Wire.h"
#include "runtime/plan/Files.h"
#include "test/import/Inspect.h"

#include <gtest/gtest.h>

namespace reshard {
namespace {

/// Qwen2.5-7B, in bytes of bf16, by how vLLM cuts them.
constexpr int64_t hidden = 3584;
constexpr int64_t cutByRows =
    2 * (2 * 152064 * hidden +
         28 * ((hidden + 2 * 512) * (hidden + 1) + 2 * 18944 * hidden));
constexpr int64_t cutByColumns = 2 * 28 * (hidden + 18944) * hidden;
constexpr int64_t uncut = 2 * (2 * 28 + 1) * hidden;
constexpr int64_t modelBytes = cutByRows + cutByColumns + uncut;
static_assert(modelBytes == 2 * 7'615'616'512);

Layouts qwen(const char *train, const char *rollout,
             Placement placement = Placement::Colocated) {
  return test::import(test::realConfig("Qwen2.5-7B"), train, rollout,
                      placement);
}

TEST(LowerBound, OneHost) {
  // Rank 1 holds rows from the first half, and wants the second.
  constexpr int64_t intoRank1 =
      cutByRows / 2 + (cutByColumns / 2 + uncut) * 7 / 8;
  LowerBound bound =
      lowerBound(qwen("fsdp2:dp=8", "vllm:tp=2,replicas=4"), defaultCluster());
  EXPECT_DOUBLE_EQ(bound.seconds, intoRank1 / 378e9);
  EXPECT_EQ(bound.cut, "into rank 1");
  // Half of the ranks hold an eighth of the rows that they want.
  EXPECT_EQ(bound.bytes, 8 * intoRank1 - 4 * (cutByRows / 8));
}

TEST(LowerBound, AByteEntersAHostOnce) {
  LowerBound bound =
      lowerBound(qwen("fsdp2:dp=16", "hf:replicas=8", Placement::Separate),
                 defaultCluster());
  EXPECT_DOUBLE_EQ(bound.seconds, modelBytes / (8 * 46e9));
  EXPECT_EQ(bound.cut, "into host 2");
  EXPECT_EQ(bound.bytes, 8 * modelBytes);
}

TEST(LowerBound, OneSender) {
  Cluster cluster = defaultCluster();
  cluster.ranksPerHost = cluster.nicsPerHost = 1;
  LowerBound bound = lowerBound(
      qwen("hf:dtype=fp32", "vllm:tp=4", Placement::Separate), cluster);
  EXPECT_DOUBLE_EQ(bound.seconds, modelBytes / 46e9);
  EXPECT_EQ(bound.cut, "out of rank 0");
}

TEST(LowerBound, NothingToSend) {
  LowerBound bound = lowerBound(qwen("hf", "vllm"), defaultCluster());
  EXPECT_EQ(bound.bytes, 0);
  EXPECT_DOUBLE_EQ(bound.seconds, modelBytes / 3350e9);
}

/// Three rounds cross the link inside a host, and then the network.
Plan slowRelay(const char *path = "docs/examples/relay.mlir") {
  Cluster cluster = defaultCluster();
  cluster.ranksPerHost = cluster.nicsPerHost = 2;
  cluster.device = {1e18, 1};
  cluster.local = {16, 2};
  cluster.nic = {8, 3};
  return compile(SourceIR{readFile(path), path}, {.cluster = cluster});
}

TEST(Simulator, ReplaysARelay) {
  Plan plan = slowRelay();
  // A round has 54 of the 160 bytes. Only the first pack and the last unpack
  // are not hidden behind the wire.
  Simulation simulation = simulate(plan);
  EXPECT_NEAR(simulation.seconds - 2 * simulation.barrierSeconds,
              1 + 3 * (54 / 16.0 + 2 + 54 / 8.0 + 3) + 1, 1e-9);
  EXPECT_EQ(simulation.bottleneck.resource, Resource::Nic);
  EXPECT_EQ(measureTraffic(plan).bytesMoved, 320);
  EXPECT_EQ(measureTraffic(plan).bytesBetweenHosts, 160);
}

TEST(Simulator, OverlapsTheHopsOfAPipeline) {
  Plan plan = slowRelay("docs/examples/pipeline.mlir");
  // Only the first round's first hop is not hidden. Windows travel whole.
  Simulation simulation = simulate(plan);
  EXPECT_NEAR(simulation.seconds - 2 * simulation.barrierSeconds,
              1 + (64 / 16.0 + 2) + 3 * (64 / 8.0 + 3) + 1, 1e-9);
}

TEST(Simulator, ReadsAnOffloadedWeightForEachStream) {
  // Each of two engine ranks takes its own half, and both take the rest.
  Plan plan = compile(qwen("hf", "vllm:tp=2", Placement::Separate), {});
  auto readSeconds = [&] {
    double seconds = 0;
    for (const Phase &phase : plan.phases)
      seconds +=
          static_cast<double>(phase.rounds) *
          (costOfCopies(plan, phase, {.weightsOnHost = true}).pack.seconds -
           plan.cluster.device.latency);
    return seconds;
  };
  EXPECT_NEAR(readSeconds(), modelBytes / 55e9, 1e-9);
  // An origin that is a taker too copies from its tensor, and packs from it.
  plan = compile(qwen("hf", "hf:replicas=2"), {});
  EXPECT_NEAR(readSeconds(), 2 * modelBytes / 55e9, 1e-9);
}

TEST(Simulator, CountsMergesAndHandOvers) {
  auto timesOf = [](const char *train) {
    return simulate(compile(qwen(train, "vllm"), {}));
  };
  EXPECT_GT(timesOf("hf:lora=64,lora_alpha=1").seconds,
            2 * timesOf("hf:lora=4,lora_alpha=1").seconds);
  // Two processes copy through staging, where one copies once.
  Simulation plain = timesOf("hf");
  EXPECT_GT(plain.splitSeconds, 1.9 * plain.seconds);
}

/// One step of messages of a gigabyte, on hosts with no latency.
double stepSeconds(const std::vector<std::pair<Rank, Rank>> &pairs,
                   bool overlaps = false, double nicBandwidth = 50e9) {
  constexpr int64_t bytes = 1'000'000'000;
  Plan plan{.cluster = defaultCluster()};
  plan.cluster.local = {400e9, 0};
  plan.cluster.nic = {nicBandwidth, 0};
  Phase &phase = plan.phases.emplace_back();
  Move move{.wire = DType::U8};
  move.box[Row] = {0, bytes};
  phase.streams = {{{move}, bytes}};
  phase.steps.emplace_back();
  for (auto [from, to] : pairs)
    phase.steps[0].sends.push_back(
        {0, from, 0, {plan.layouts.rankSets.intern({to}), {0}}});
  Links links(plan.cluster, 24, overlaps);
  return Wire(plan, phase, links).cost({0, 1}).seconds();
}

TEST(Wire, MessagesLeaveOnTheReceiversRail) {
  EXPECT_DOUBLE_EQ(stepSeconds({{0, 8}, {1, 16}}), 2 / 50.0);
  EXPECT_DOUBLE_EQ(stepSeconds({{0, 8}, {0, 17}}), 1 / 50.0);
}

TEST(Wire, OnlyAPipelineOverlapsBothKindsOfLink) {
  EXPECT_DOUBLE_EQ(stepSeconds({{0, 8}, {0, 1}}), 1 / 50.0 + 1 / 400.0);
  EXPECT_DOUBLE_EQ(stepSeconds({{0, 8}, {0, 1}}, true), 1 / 50.0);
}

TEST(Wire, APeerGetsOnlyItsChannels) {
  EXPECT_DOUBLE_EQ(stepSeconds({{0, 8}}, false, 100e9), 1 / 56.0);
  EXPECT_DOUBLE_EQ(stepSeconds({{0, 1}}, true), 1 / 112.0);
  // A second message to a peer waits for the group that has the first.
  EXPECT_DOUBLE_EQ(stepSeconds({{0, 1}, {0, 1}, {0, 8}}, true),
                   1 / 50.0 + 1 / 112.0);
}

TEST(Ring, UsesTheNicsThatEveryHostHas) {
  Cluster cluster = defaultCluster();
  cluster.local.latency = cluster.nic.latency = 0;
  auto seconds = [&](std::vector<Rank> group) {
    return Ring(cluster, group).cost(CollectiveKind::Broadcast, 1e9).seconds;
  };
  EXPECT_DOUBLE_EQ(seconds({0, 1, 2}), 1 / 378.0);
  EXPECT_DOUBLE_EQ(seconds({0, 1, 8, 9}), 1 / 92.0);
  EXPECT_DOUBLE_EQ(seconds({0, 8, 9}), 1 / 46.0);
}

TEST(MemoryModel, ManagedWeightsAreNeverBothWhole) {
  CompileOptions options{.offload = std::vector{StateKind::Weights},
                         .rolloutMemory = RolloutMemory::Managed,
                         .trainState = std::vector<StateKind>{}};
  auto weightsAtPeak = [&](const char *train) {
    Plan plan = compile(qwen(train, "vllm"), options);
    MemoryPeaks peaks = MemoryModel(plan).peaks(plan.memory.enter);
    EXPECT_EQ(peaks.pinnedPerRank, modelBytes);
    return peaks.device[MemoryUse::TrainWeights] +
           peaks.device[MemoryUse::RolloutWeights];
  };
  constexpr int64_t embedding = 2 * 152064 * hidden;
  EXPECT_EQ(weightsAtPeak("fsdp2"), modelBytes + embedding);
  // A flat buffer cannot leave until all of it has been read.
  EXPECT_EQ(weightsAtPeak("megatron"), 2 * modelBytes);
}

} // namespace
} // namespace reshard
