#include "passes/check/MemoryModel.h"

#include "dialect/Quantities.h"
#include "passes/check/HostBuffers.h"
#include "runtime/plan/Error.h"
#include "runtime/plan/Inboxes.h"
#include "runtime/plan/Overheads.h"

#include <numeric>
#include <utility>

namespace reshard {
namespace {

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
      "connections",     "tables",   "reserve",   "allocator"};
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
    : plan(plan), everything(plan.layouts.worldSize),
      roundings(roundingBytes(plan)), arenas(arenaBytes(plan.layouts)),
      largestStorages(plan.layouts.worldSize) {
  const Layouts &layouts = plan.layouts;
  forEachAllocation(
      layouts, [&](const Buffer &buffer, Rank rank, int64_t count) {
        everything[rank][useOf(buffer.side)] += count * storageBytes(buffer);
        if (buffer.side == Side::Train)
          largestStorages[rank] =
              std::max(largestStorages[rank], storageBytes(buffer));
      });
  for (const TrainState &state : layouts.states)
    for (Rank rank : layouts.rankSets[state.ranks])
      everything[rank][useOf(state.kind)] += state.bytes;
  for (Rank rank : layouts.rollout.ranks)
    everything[rank][MemoryUse::KvCache] = plan.memory.kvCache;

  // Plans that state no device were proved with these only for a named cluster.
  std::optional<TargetDevice> device = plan.memory.device;
  std::vector<int64_t> tables(layouts.worldSize), connections(tables);
  if (device || plan.cluster.chosen)
    tables = tableBytes(plan);
  if (device ? device == TargetDevice::Cuda : plan.cluster.chosen)
    connections = connectionBytes(plan);
  std::vector<int64_t> kept = keptBytes(plan), images = hostBufferBytes(plan);
  for (Rank rank = 0; rank < layouts.worldSize; ++rank) {
    everything[rank].pinned = kept[rank] + images[rank];
    everything[rank][MemoryUse::Workspace] += arenas[rank];
    everything[rank][MemoryUse::Staging] = plan.slots * plan.slotBytes[rank];
    everything[rank][MemoryUse::Reserve] = plan.memory.reserve;
    everything[rank][MemoryUse::Tables] = tables[rank];
    everything[rank][MemoryUse::Connections] = connections[rank];
  }
}

int64_t MemoryModel::copiedBytes(Rank rank, Action offload) const {
  int64_t all = everything[rank][useOf(offload.state)];
  int64_t weights = everything[rank][MemoryUse::TrainWeights];
  if (all <= offload.stays)
    return 0;
  if (plan.layouts.train.flatStorage || weights == 0)
    return all;
  // No storage is a larger share of its kind than the largest of the weights.
  auto largest =
      static_cast<int64_t>(__int128_t{all} * largestStorages[rank] / weights);
  return std::min(all, all - offload.stays + largest);
}

/// What the driver has given out and nothing in `now` uses. Of the training
/// state, only `reloaded` bytes are in memory that the runtime chose.
int64_t MemoryModel::unusedBytes(Rank rank, const MemoryState &now,
                                 int64_t reloaded) const {
  if (plan.memory.device != TargetDevice::Cuda)
    return 0;
  // NCCL's connections are tried out on a small buffer.
  int64_t bytes = now[MemoryUse::Connections] > 0 ? driverPageBytes : 0;
  for (MemoryUse own :
       {MemoryUse::Staging, MemoryUse::Workspace, MemoryUse::Tables})
    bytes += roundUp(now[own], driverPageBytes) - now[own];

  if (arenas[rank] > 0)
    bytes += driverPageBytes;

  // Its two sides may be two processes, each with a table of its own.
  if (everything[rank][MemoryUse::TrainWeights] > 0 &&
      everything[rank][MemoryUse::RolloutWeights] > 0)
    bytes += driverPageBytes;

  const Rounding &rounding = roundings[rank];
  auto states = std::span(now.device).first(numStateKinds);
  if (std::ranges::max(states) > 0)
    bytes += rounding.train;
  // The last page of each size is part empty. So is the first, once weights
  // leave from the front.
  bool midway = now.round >= 0;
  if (reloaded > 0)
    bytes += (midway ? 2 : 1) * (driverPageBytes + torchLargePageBytes);
  if (now[MemoryUse::RolloutWeights] > 0)
    bytes += midway ? rounding.partialRollout : rounding.rollout;
  return bytes;
}

/// The replay's temporaries, which torch's allocator gives out.
void MemoryModel::addReplay(Rank rank, MemoryState &state) const {
  int64_t scratch = plan.layouts.replayScratch.value_or(0);
  if (scratch == 0 || everything[rank][MemoryUse::RolloutWeights] == 0)
    return;
  state[MemoryUse::Workspace] += scratch;
  if (plan.memory.device == TargetDevice::Cuda)
    state[MemoryUse::Allocator] += driverPageBytes + torchLargePageBytes;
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
  auto record = [&](const char *moment, int64_t round = -1) {
    MemoryState &state = states.emplace_back(now);
    state.moment = moment;
    state.round = round;
    int64_t reloaded = 0;
    for (Action action : enter)
      if (action.kind == ActionKind::Offload)
        reloaded += now[useOf(action.state)];
      else if (action.kind == ActionKind::TransferAndOffload)
        reloaded += now[MemoryUse::TrainWeights];
    state[MemoryUse::Allocator] = unusedBytes(rank, state, reloaded);
  };
  auto wake = [&](MemoryUse use, const char *moment) {
    now[use] = all[use];
    record(moment);
  };
  // Verifying takes a buffer and a table of its own for a moment.
  auto verifyAndReplay = [&] {
    if (plan.memory.device == TargetDevice::Cuda)
      states.back()[MemoryUse::Tables] +=
          verifyScratchBytes + roundUp(all[MemoryUse::Tables], driverPageBytes);
    addReplay(rank, states.back());
  };
  record("while training");
  for (Action action : enter) {
    ++now.action;
    switch (action.kind) {
    case ActionKind::Offload:
      now.pinned += copiedBytes(rank, action);
      [[fallthrough]];
    case ActionKind::Release:
      now[useOf(action.state)] =
          std::min(now[useOf(action.state)], action.stays);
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
          record("during the transfer", live.round);
          if (plan.layouts.replayScratch)
            verifyAndReplay();
        }
      }
      now[MemoryUse::TrainWeights] = 0;
      [[fallthrough]];
    case ActionKind::Transfer:
      wake(MemoryUse::RolloutWeights, "at the end of the transfer");
      verifyAndReplay();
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
    const MemoryState &last = states.back();
    if (last[MemoryUse::RolloutWeights] > 0)
      peaks.besideCache =
          std::max(peaks.besideCache, last.total() - last[MemoryUse::KvCache]);
    int64_t pinned = last.pinned;
    peaks.pinnedPerRank = std::max(peaks.pinnedPerRank, pinned);
    peaks.pinnedPerHost = std::max(
        peaks.pinnedPerHost, pinnedOnHost[plan.cluster.hostOf(rank)] += pinned);
  }
  return peaks;
}

} // namespace reshard
