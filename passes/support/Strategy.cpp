#include "passes/support/Strategy.h"

#include "dialect/Progress.h"
#include "passes/Export.h"
#include "passes/Stages.h"
#include "passes/cost/Simulator.h"
#include "passes/support/Routing.h"
#include "passes/support/Topology.h"
#include "runtime/plan/Channels.h"
#include "runtime/plan/Validate.h"

#include "mlir/IR/OwningOpRef.h"

#include <cmath>

using namespace mlir;

namespace reshard::ir {
namespace {

/// A move costs the compiler about as much as this many takers of a send.
constexpr int64_t takersPerMove = 3;
/// In moves, of which the compiler handles about 200,000 a second. The first
/// bounds one trial, and the second all of them.
constexpr int64_t mostWork = 150'000;
constexpr int64_t workBudget = 300'000;

/// There is nothing to gain if a single link could carry it all in this time.
constexpr double leastSeconds = 1e-3;

struct Strategy {
  bool pipelined = false;
  bool gather = false;
  std::optional<Optimization> without;

  void applyTo(TransitionOp transition) const {
    transition.setPipelined(pipelined);
    if (gather)
      transition.setGather(true);
    if (without)
      disable(transition, *without);
  }
};

/// A plan that fits comes before a fast one.
struct Score {
  int64_t bytesOver = INT64_MAX;
  double seconds = INFINITY;

  auto operator<=>(const Score &) const = default;
};

/// What the routes take at the least, whatever carries them and in any order.
double leastSecondsOf(const Links &links, ArrayRef<Route> routes) {
  const Cluster &cluster = links.cluster;
  LinkLoad load(links);
  std::vector<int64_t> intake(links.numRanks());
  std::map<const Rank *, std::pair<Ranks, int64_t>> spread;
  for (const Route &route : routes) {
    if (!route.from)
      continue;
    auto bytes = static_cast<double>(route.bytes);
    Ranks takers = route.via && !links.overlaps ? route.over : route.to;
    auto &[ranks, total] = spread[takers.data()];
    ranks = takers;
    total += route.bytes;
    if (contains(takers, *route.from))
      intake[*route.from] -= route.bytes;
    if (route.via && route.via != route.from)
      load.add(*route.from, *route.via, bytes);
    else if (!route.via)
      for (Rank to : route.to)
        if (links.isRemote(*route.from, to))
          load.add(*route.from, to, bytes);
  }
  for (const auto &[ranks, total] : llvm::make_second_range(spread))
    for (Rank rank : ranks)
      intake[rank] += total;
  return std::max(load.busiestSeconds(),
                  static_cast<double>(std::ranges::max(intake)) /
                      (cluster.local.bandwidth + cluster.nic.bandwidth));
}

class StrategySearch {
public:
  explicit StrategySearch(TransitionOp transition)
      : transition(transition), cluster(transition.cluster()) {
    for (MoveOp move : transition.getOps<MoveOp>()) {
      ++moves;
      bytes += move.bytes();
      hasChoice |= move.sourceOp().holders().getValue().size() > 1;
    }
  }

  void run() {
    double slowest = std::min(cluster.nic.bandwidth, cluster.local.bandwidth);
    if (static_cast<double>(bytes) / slowest < leastSeconds)
      return;
    std::vector<Strategy> strategies = candidates();
    // With no time to try any, a limit calls for the one with fewer
    // connections. So do more hosts than a relay can reach in one NCCL group.
    if (moves > mostWork) {
      if (!transition.getDeviceMemory() && !transition.getAutoOffload() &&
          cluster.hostOf(transition.getWorldSize() - 1) < peersPerNcclGroup)
        strategies.front().applyTo(transition);
      return;
    }
    if (strategies.size() == 1)
      return;
    Strategy best;
    for (const Strategy &strategy : strategies) {
      // The first two are always tried: the plain way, and the pipeline.
      if (&strategy - strategies.data() > 1 && work + moves > workBudget)
        break;
      Score score = attempt(strategy);
      if (score < bestScore) {
        bestScore = score;
        best = strategy;
      }
    }
    best.applyTo(transition);
  }

private:
  /// The likeliest come first.
  std::vector<Strategy> candidates() {
    constexpr int64_t mostPairs = int64_t{1} << 22;
    int64_t ranks = transition.getWorldSize();
    bool manyHosts = ranks > cluster.ranksPerHost;
    std::vector<bool> kinds{false};
    if (manyHosts && ranks * cluster.ranksPerHost <= mostPairs &&
        transition.enables(Optimization::Pipeline) &&
        transition.enables(Optimization::Relay))
      kinds.insert(kinds.begin(), true);
    std::vector<Strategy> strategies{{.pipelined = kinds.front()}};
    if (kinds.front())
      strategies.push_back({.pipelined = false});

    // Whoever disables something wants to see the rest at work.
    using enum Optimization;
    for (Optimization optimization : {Balance, Relay, Collectives, Merge})
      if (!transition.enables(optimization))
        return strategies;
    strategies.push_back({.gather = true});
    for (Optimization without : {Collectives, Merge, Relay, Balance})
      for (bool pipelined : kinds)
        if (!(without == Relay && pipelined) &&
            (without != Relay || manyHosts) &&
            (without != Balance || hasChoice))
          strategies.push_back({.pipelined = pipelined, .without = without});
    return strategies;
  }

  /// The work of spelling out the phases' sends. In a pipeline, that of taking
  /// each relay's lane to each host.
  int64_t workOf(TransitionOp trial) const {
    int64_t takers = 0;
    int64_t flows = 0;
    for (PhaseOp phase : trial.getOps<PhaseOp>()) {
      DenseSet<std::pair<RanksAttr, Attribute>> lanes;
      for (StreamOp stream : phase.getOps<StreamOp>()) {
        MoveOp lead = stream.lead();
        if (stream.getBy() || !lead.getFrom())
          continue;
        if (!phase.getPipelined())
          takers += std::ssize(lead.getTo());
        else if (lanes.insert({lead.getToAttr(), lead.getViaAttr()}).second)
          flows += std::ssize(splitByHost(cluster, lead.getTo()));
      }
    }
    return takers / takersPerMove + flows;
  }

  Score attempt(const Strategy &strategy) try {
    OwningOpRef<TransitionOp> trial = transition.clone();
    strategy.applyTo(*trial);
    chooseSources(*trial);
    relay(*trial);
    auto routed = llvm::to_vector(trial->getOps<MoveOp>());
    work += std::ssize(routed) / 3;
    Links links(cluster, transition.getWorldSize(), strategy.pipelined);
    if (bestScore.bytesOver == 0 &&
        leastSecondsOf(links, routesOf(routed)) >= bestScore.seconds)
      return {};
    schedule(*trial);
    formCollectives(*trial);
    int64_t more = std::ssize(routed) + workOf(*trial);
    if (more > mostWork && bestScore.bytesOver != INT64_MAX)
      return {};
    work += more;
    splitRounds(*trial);
    assignStaging(*trial);
    Plan plan = exportPlan(*trial);
    return {bytesOverLimit(*trial, plan), simulateRun(plan)};
  } catch (const Error &) {
    // If no strategy works, the passes will say why the plain one does not.
    return {};
  }

  TransitionOp transition;
  Cluster cluster;
  int64_t moves = 0;
  int64_t bytes = 0;
  bool hasChoice = false;
  int64_t work = 0;
  Score bestScore;
};

/// The runtime routes a background plan's weights, so it has no strategy.
void requireFitForBackground(TransitionOp transition) {
  if (transition.getGather() || transition.isPipelined())
    refuse("a background sync sends shard to shard, by its own route; leave "
           "the strategy out");
  std::map<Side, std::vector<Rank>> ranks;
  for (MeshOp mesh : transition.getOps<MeshOp>())
    ranks[mesh.getSide()] = mesh.getRanks().vec();
  requireSeparate(ranks[Side::Train], ranks[Side::Rollout]);
}

} // namespace

void chooseStrategy(TransitionOp transition) {
  if (transition.isBackground())
    requireFitForBackground(transition);
  else if (!transition.getPipelined() && !transition.getGather())
    StrategySearch(transition).run();
}

} // namespace reshard::ir
