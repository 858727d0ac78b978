#include "passes/cost/Background.h"

#include "runtime/plan/Images.h"
#include "runtime/plan/Slices.h"

namespace reshard {
namespace {

/// The slowest rank's copies between its image and the tensors at one end.
StageCost costOfEnd(const Plan &plan, const Phase &phase, Places Stream::*end,
                    Id Move::*piece) {
  const Layouts &layouts = plan.layouts;
  const Cluster &cluster = plan.cluster;
  // A cluster that is only assumed says nothing about a CPU.
  bool onHost = plan.memory.device == TargetDevice::Cpu && cluster.chosen;
  const Link &link = onHost ? cluster.device : cluster.pcie;
  std::vector<int64_t> byRank(layouts.worldSize);
  for (const Stream &stream : phase.streams) {
    int64_t bytes = payloadBytes(stream.moves);
    if (onHost)
      for (const Move &move : stream.moves)
        bytes += move.box.volume() *
                 byteWidth(layouts.bufferOf(layouts.pieces[move.*piece]).dtype);
    for (Rank rank : layouts.rankSets[(stream.*end).ranks])
      byRank[rank] += bytes;
  }
  auto most = std::ranges::max_element(byRank);
  return {link.latency + static_cast<double>(*most) / link.bandwidth,
          onHost ? Resource::DeviceMemory : Resource::Pcie,
          static_cast<Rank>(most - byRank.begin())};
}

/// TCP goes by one address of each host, and so by one of its NICs.
StageCost costOfWire(const Plan &plan, const Phase &phase) {
  const Cluster &cluster = plan.cluster;
  std::map<std::pair<int32_t, bool>, int64_t> byDirection;
  forEachSupply(plan, phase, [&](Rank from, Rank to, int64_t bytes) {
    if (cluster.hostOf(from) == cluster.hostOf(to))
      return;
    byDirection[{cluster.hostOf(from), false}] += bytes;
    byDirection[{cluster.hostOf(to), true}] += bytes;
  });
  StageCost cost;
  for (auto [direction, bytes] : byDirection)
    cost.keepSlower({cluster.nic.latency +
                         static_cast<double>(bytes) / cluster.nic.bandwidth,
                     Resource::Nic, direction.first * cluster.ranksPerHost});
  return cost;
}

} // namespace

void forEachSupply(const Plan &plan, const Phase &phase,
                   const std::function<void(Rank, Rank, int64_t)> &visit) {
  const RankSets &sets = plan.layouts.rankSets;
  for (int64_t turn = 0; const Stream &stream : phase.streams) {
    Ranks takers = sets[stream.unpack.ranks];
    std::vector<Rank> suppliers =
        suppliersOf(sets[stream.pack.ranks].front(), takers, turn++,
                    [&](Rank rank) { return plan.cluster.hostOf(rank); });
    int64_t bytes = payloadBytes(stream.moves);
    for (size_t i = 0; i < takers.size(); ++i)
      visit(suppliers[i], takers[i], bytes);
  }
}

BackgroundCost costOfBackground(const Plan &plan, const Phase &phase) {
  return {costOfEnd(plan, phase, &Stream::pack, &Move::source),
          costOfWire(plan, phase),
          costOfEnd(plan, phase, &Stream::unpack, &Move::target)};
}

} // namespace reshard
