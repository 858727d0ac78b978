#include "passes/cost/Traffic.h"

#include "passes/check/StagingTrace.h"
#include "passes/cost/Background.h"
#include "runtime/plan/Slices.h"

namespace reshard {
namespace {

/// A forward carries whole windows, so this includes their padding.
void addForwards(const Plan &plan, const Phase &phase, Traffic &traffic) {
  for (const Step &step : phase.steps)
    for (const Forward &forward : step.forwards)
      for (Rank to : plan.layouts.rankSets[forward.to.ranks])
        if (to != forward.from) {
          traffic.matrix[{forward.from, to}] += forward.bytes * phase.rounds;
          traffic.bytesMoved += forward.bytes * phase.rounds;
        }
}

void addPhase(const Plan &plan, const Phase &phase, Traffic &traffic) {
  const RankSets &sets = plan.layouts.rankSets;
  std::vector<int64_t> payloads = traceStaging(plan, phase).collectivePayloads;
  auto payload = payloads.begin();
  for (const Step &step : phase.steps) {
    for (const Send &send : step.sends) {
      int64_t bytes = payloadBytes(phase.streams[send.stream].moves);
      for (Rank to : sets[send.to.ranks]) {
        traffic.matrix[{send.from, to}] += bytes;
        traffic.bytesMoved += bytes;
      }
    }
    for (const Collective &collective : step.collectives) {
      int64_t members = std::ssize(sets[plan.groups[collective.group]]);
      int64_t moved = *payload++ * (members - 1);
      int64_t links =
          collective.kind == CollectiveKind::AllGather ? members : members - 1;
      traffic.bytesMoved += moved;
      forEachRingLink(plan, collective, [&](Rank from, Rank to) {
        traffic.matrix[{from, to}] += moved / links;
      });
    }
  }
}

} // namespace

void forEachRingLink(const Plan &plan, const Collective &collective,
                     const std::function<void(Rank, Rank)> &visit) {
  Ranks ring = plan.layouts.rankSets[plan.groups[collective.group]];
  for (size_t i = 0; i < ring.size(); ++i) {
    Rank next = ring[(i + 1) % ring.size()];
    if (collective.kind == CollectiveKind::AllGather || next != collective.root)
      visit(ring[i], next);
  }
}

Traffic measureTraffic(const Plan &plan) {
  Traffic traffic;
  for (const Phase &phase : plan.phases)
    if (phase.background)
      forEachSupply(plan, phase, [&](Rank from, Rank to, int64_t bytes) {
        traffic.matrix[{from, to}] += bytes;
        traffic.bytesMoved += bytes;
      });
    else if (phase.pipelined)
      addForwards(plan, phase, traffic);
    else
      addPhase(plan, phase, traffic);

  std::vector<int64_t> peers(plan.layouts.worldSize);
  for (auto [pair, bytes] : traffic.matrix) {
    auto [from, to] = pair;
    if (plan.cluster.hostOf(from) != plan.cluster.hostOf(to))
      traffic.bytesBetweenHosts += bytes;
    if (from < to || !traffic.matrix.contains({to, from})) {
      ++peers[from];
      ++peers[to];
    }
  }
  traffic.mostPeers = std::ranges::max(peers);
  return traffic;
}

} // namespace reshard
