#include "passes/check/MemoryModel.h"

#include "dialect/Quantities.h"
#include "runtime/plan/Error.h"
#include "runtime/plan/Overheads.h"

#include <numeric>
#include <set>
#include <utility>

namespace reshard {
namespace {

/// A plan for no named cluster that stays below this is taken for a CPU run,
/// which has no NCCL and keeps no tables on a device. It would be far from
/// filling any GPU.
constexpr int64_t leastGpuPlanBytes = int64_t{8} << 30;

MemoryUse useOf(Side side) {
  if (side == Side::Workspace)
    return MemoryUse::Workspace;
  return side == Side::Train ? MemoryUse::TrainWeights
                             : MemoryUse::RolloutWeights;
}

MemoryUse useOf(StateKind kind) { return static_cast<MemoryUse>(kind); }

} // namespace

std::string_view memoryUseName(MemoryUse use) {
  constexpr std::array<std::string_view, numMemoryUses> names{
      "grads",           "master",   "optimizer", "train_weights",
      "rollout_weights", "kv_cache", "staging",   "workspace",
      "connections",     "tables",   "reserve"};
  return names[static_cast<size_t>(use)];
}

int64_t MemoryState::total() const {
  return std::accumulate(device.begin(), device.end(), int64_t{0});
}

std::string describe(const MemoryPeaks &peaks) {
  std::multimap<int64_t, MemoryUse, std::greater<>> uses;
  for (int use = 0; use < numMemoryUses; ++use)
    if (peaks.device.device[use] > 0)
      uses.emplace(peaks.device.device[use], static_cast<MemoryUse>(use));
  std::string parts;
  for (auto [bytes, use] : uses)
    parts += concat(parts.empty() ? "" : ", ", memoryUseName(use), " ",
                    formatBytes(bytes));
  std::ranges::replace(parts, '_', ' ');
  return concat("rank ", peaks.rank, " needs ",
                formatBytes(peaks.device.total()), " ", peaks.device.moment,
                " (", parts, ")");
}

MemoryModel::MemoryModel(const Plan &plan)
    : plan(plan), everything(plan.layouts.worldSize) {
  const Layouts &layouts = plan.layouts;
  for (const Buffer &buffer : layouts.buffers)
    for (Rank rank : layouts.rankSets[buffer.ranks])
      everything[rank][useOf(buffer.side)] +=
          buffer.members() * storageBytes(buffer);
  for (const TrainState &state : layouts.states)
    for (Rank rank : layouts.rankSets[state.ranks])
      everything[rank][useOf(state.kind)] += state.bytes;
  for (Rank rank : layouts.rollout.ranks)
    everything[rank][MemoryUse::KvCache] = plan.memory.kvCache;

  int64_t most = 0;
  for (Rank rank = 0; rank < layouts.worldSize; ++rank) {
    everything[rank][MemoryUse::Staging] = plan.slots * plan.slotBytes[rank];
    everything[rank][MemoryUse::Reserve] = plan.memory.reserve;
    most = std::max(most, everything[rank].total());
  }
  if (plan.cluster.chosen || most >= leastGpuPlanBytes) {
    addConnections();
    addTables();
  }
}

/// A GPU keeps a descriptor for each tensor of each move, and cutting a move at
/// the edge of a window makes up to five more.
void MemoryModel::addTables() {
  const Layouts &layouts = plan.layouts;
  std::map<Id, int64_t> bytesBySet;
  for (const Phase &phase : plan.phases) {
    for (const Stream &stream : phase.streams) {
      int64_t copies = 5 * (phase.rounds - 1);
      bool transforms = false;
      for (const Move &move : stream.moves) {
        const Piece &source = layouts.pieces[move.source];
        copies += move.box[Layer].size() * move.box[Expert].size();
        transforms |= source.scales != noId || source.loraA != noId;
      }
      bytesBySet[stream.pack.ranks] +=
          copies * (transforms ? transformDescriptorBytes : descriptorBytes);
      bytesBySet[stream.unpack.ranks] += copies * descriptorBytes;
    }
    for (Id id : phase.measures) {
      const Piece &piece = layouts.pieces[id];
      bytesBySet[piece.ranks] += piece.box[Layer].size() *
                                 piece.box[Expert].size() *
                                 transformDescriptorBytes;
    }
  }
  for (auto [ranks, bytes] : bytesBySet)
    for (Rank rank : layouts.rankSets[ranks])
      everything[rank][MemoryUse::Tables] += bytes;
}

void MemoryModel::addConnections() {
  const Cluster &cluster = plan.cluster;
  const RankSets &sets = plan.layouts.rankSets;
  auto connect = [&](Rank a, Rank b) {
    int64_t bytes = cluster.hostOf(a) == cluster.hostOf(b)
                        ? cluster.localPeerMemory
                        : cluster.remotePeerMemory;
    everything[a][MemoryUse::Connections] += bytes;
    everything[b][MemoryUse::Connections] += bytes;
  };

  std::set<std::pair<Rank, Rank>> pairs;
  for (const Phase &phase : plan.phases)
    for (const Step &step : phase.steps)
      for (const Send &send : step.sends)
        for (Rank to : sets[send.to.ranks])
          if (pairs.insert(std::minmax(send.from, to)).second)
            connect(send.from, to);
  // Each group has a communicator of its own, which connects a ring.
  for (Id group : plan.groups) {
    Ranks ring = sets[group];
    for (size_t i = ring.size() == 2 ? 1 : 0; i < ring.size(); ++i)
      connect(ring[i], ring[(i + 1) % ring.size()]);
  }
}

std::vector<LiveWeights> MemoryModel::liveWeights(Rank rank, bool everyRound) {
  if (!lifetimes)
    lifetimes.emplace(plan);
  if (everyRound)
    return lifetimes->curve(rank);
  auto [entry, isNew] = fullestRounds.try_emplace(rank);
  if (isNew)
    entry->second =
        std::ranges::max(lifetimes->curve(rank), {}, [](LiveWeights live) {
          return live.train + live.rollout;
        });
  return {entry->second};
}

std::vector<MemoryState>
MemoryModel::walk(Rank rank, std::span<const Action> enter, bool everyRound) {
  const MemoryState &all = everything[rank];
  MemoryState now = all;
  now[MemoryUse::KvCache] = 0;
  if (plan.memory.rollout != RolloutMemory::Resident)
    now[MemoryUse::RolloutWeights] = 0;

  std::vector<MemoryState> states;
  auto record = [&](const char *moment) {
    states.emplace_back(now).moment = moment;
  };
  auto wake = [&](MemoryUse use, const char *moment) {
    now[use] = all[use];
    record(moment);
  };
  record("while training");
  for (Action action : enter) {
    ++now.action;
    switch (action.kind) {
    case ActionKind::Offload:
      now.pinned += now[useOf(action.state)];
      [[fallthrough]];
    case ActionKind::Release:
      now[useOf(action.state)] = 0;
      record("after an offload");
      break;
    case ActionKind::WakeWeights:
      if (plan.memory.rollout == RolloutMemory::Engine)
        wake(MemoryUse::RolloutWeights, "when the engine wakes its weights");
      break;
    case ActionKind::TransferAndOffload:
      now.pinned += now[MemoryUse::TrainWeights];
      if (plan.memory.rollout == RolloutMemory::Managed) {
        for (LiveWeights live : liveWeights(rank, everyRound)) {
          now[MemoryUse::TrainWeights] = live.train;
          now[MemoryUse::RolloutWeights] = live.rollout;
          record("during the transfer");
          states.back().round = live.round;
        }
      }
      now[MemoryUse::TrainWeights] = 0;
      [[fallthrough]];
    case ActionKind::Transfer:
      wake(MemoryUse::RolloutWeights, "at the end of the transfer");
      break;
    default:
      wake(MemoryUse::KvCache, "during rollout");
    }
  }
  return states;
}

std::vector<MemoryState> MemoryModel::timeline(Rank rank,
                                               std::span<const Action> enter) {
  return walk(rank, enter, /*everyRound=*/true);
}

MemoryPeaks MemoryModel::peaks(std::span<const Action> enter) {
  MemoryPeaks peaks;
  std::map<int32_t, int64_t> pinnedOnHost;
  for (Rank rank = 0; rank < plan.layouts.worldSize; ++rank) {
    std::vector<MemoryState> states = walk(rank, enter, /*everyRound=*/false);
    MemoryState fullest = std::ranges::max(states, {}, &MemoryState::total);
    if (fullest.total() > peaks.device.total()) {
      peaks.rank = rank;
      peaks.device = fullest;
    }
    int64_t pinned = states.back().pinned;
    peaks.pinnedPerRank = std::max(peaks.pinnedPerRank, pinned);
    peaks.pinnedPerHost = std::max(
        peaks.pinnedPerHost, pinnedOnHost[plan.cluster.hostOf(rank)] += pinned);
  }
  return peaks;
}

} // namespace reshard
