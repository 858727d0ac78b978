// When the trainer's state leaves on the way into a rollout, and what of it.

#include "runtime/core/switch/Room.h"
#include "runtime/core/switch/Switch.h"
#include "runtime/plan/Overheads.h"

namespace reshard {

/// What the partly used pages of new weights may take.
static constexpr int64_t partPages =
    3 * (driverPageBytes + torchLargePageBytes);

static int64_t bytesOf(const PlannedStorages &storages, int64_t id) {
  auto found = storages.find(id);
  return found == storages.end() ? 0 : registry().sizeOf(*found->second);
}

/// From the plan, since the rank's engine may be in another process.
static int64_t rolloutBytesOn(const Layouts &layouts, Rank rank) {
  int64_t bytes = 0;
  for (const Buffer &buffer : layouts.buffers)
    if (buffer.side == Side::Rollout && !buffer.isInbox() &&
        contains(layouts.rankSets[buffer.ranks], rank))
      bytes += buffer.members() * buffer.elements() * byteWidth(buffer.dtype);
  return bytes;
}

bool Switch::offloadsInTransfer() const {
  return std::ranges::count(plan.enter, ActionKind::TransferAndOffload,
                            &Action::kind) != 0;
}

std::span<const Action> Switch::actionsBeforeTransfer() const {
  return {plan.enter.begin(),
          std::ranges::find_if(plan.enter, &Action::transfers)};
}

std::span<const Action> Switch::actionsAfterTransfer() const {
  return std::span(plan.enter)
      .subspan(std::min(actionsBeforeTransfer().size() + 1, plan.enter.size()));
}

std::optional<int64_t> Switch::freeBytes() const {
  std::optional<Room> device = room();
  return device ? device->freeBytes() : std::nullopt;
}

/// Only a GPU copies while other work goes on.
void Switch::copyAhead(std::span<const Action> actions) {
  attempt("starting the offloads", [&] {
    if (!freeBytes())
      return;
    copiesAhead = true;
    for (Action action : actions) {
      // The hook runs before the weights leave, and might write them.
      bool mayChange =
          action.state == StateKind::Weights && isEngine && hooks.afterUpdate;
      if (action.kind == ActionKind::Offload && !mayChange)
        registry().copyAhead(
            (*inventory)[action.state].requests(Residency::Offloaded), policy);
    }
  });
}

void Switch::takeOff(StateKind kind, Residency target) {
  trainerAhead = true;
  const StorageSet &leaving = (*inventory)[kind];
  const char *verb = target == Residency::Released ? "release" : "offload";
  if (!leaving.empty())
    attempt(concat("the ", verb, " of ", stateKindName(kind)), [&] {
      part(concat(verb, '_', stateKindName(kind)), [&] {
        registry().offload(leaving.requests(target), moveOptions());
        if (std::optional<Room> device = room())
          device->releaseCache();
      });
    });
}

/// The plan cannot know all that the device holds. So what it lets stay until
/// after the transfer leaves now, if the engine's weights might not fit.
void Switch::takeOffEarly() {
  std::span<const Action> later = actionsAfterTransfer();
  auto overlaps = [](Action action) {
    return action.kind == ActionKind::Offload &&
           action.state != StateKind::Weights;
  };
  // Every process must come to the same meetings.
  trainerAhead |= std::ranges::any_of(later, overlaps);
  int64_t needed =
      binding() ? rolloutBytesOn(binding()->plan->layouts, rank) : 0;
  auto isShort = [&] {
    return needed > 0 &&
           freeBytes().value_or(INT64_MAX) < needed + needed / 8 + partPages;
  };
  for (Action action : later)
    if (overlaps(action) && isShort())
      takeOff(action.state, Residency::Offloaded);
  if (plan.rollout == RolloutMemory::Resident)
    return;
  takeOffRest(needed);
  // Weights are the last resort, since they are then sent from the host.
  for (Action action : later)
    if (action.kind == ActionKind::Offload && !overlaps(action)) {
      trainerAhead = true;
      if (freeBytes().value_or(INT64_MAX) < needed)
        takeOff(action.state, Residency::Offloaded);
    }
}

/// Likewise for what the plan lets stay throughout, unless the host has a
/// limit.
void Switch::takeOffRest(int64_t neededBytes) {
  for (Action action : plan.enter) {
    if (action.stays == 0 || plan.hostLimit)
      continue;
    trainerAhead = true;
    StorageSet &rest = inventory->staying[static_cast<size_t>(action.state)];
    if (freeBytes().value_or(INT64_MAX) < neededBytes) {
      (*inventory)[action.state].takeFrom(rest);
      takeOff(action.state, Residency::Offloaded);
    }
  }
}

/// The most by which the rank's weights grow, in any round.
int64_t Switch::growthDuringTransfer() const {
  const std::vector<StorageUse> &lastReads = binding()->schedule.lastReads;
  auto leaving = lastReads.begin();
  int64_t now = 0, most = 0;
  for (int64_t round = 0; round < std::ssize(arrivingBytes); ++round) {
    for (; leaving != lastReads.end() && leaving->round < round; ++leaving)
      now -= bytesOf(inventory->train, leaving->storage);
    now += arrivingBytes[round];
    most = std::max(most, now);
  }
  return most;
}

/// The plan counts on each weight's memory reaching the driver as it leaves.
/// That holds only for what an earlier switch has reloaded: the job's own
/// segments stay until their last tensor has gone. So other weights leave now,
/// as all do when room is short or storages are larger than the plan knew, and
/// are sent from the host.
void Switch::prepareLeavingWeights() {
  trainerAhead = true;
  if (sharesMore)
    return takeOff(StateKind::Weights, Residency::Offloaded);
  std::optional<int64_t> free = freeBytes();
  if (!free)
    return;
  bool packed = std::ranges::all_of(inventory->train, [](const auto &item) {
    return registry().isPacked(item.second->key());
  });
  if (!packed || growthDuringTransfer() + partPages > *free)
    takeOff(StateKind::Weights, Residency::Offloaded);
  else
    room()->expectLeaving(bytesOf(inventory->train));
}

void Switch::allocateInRound(std::span<const int64_t> ids) {
  std::vector<Storage::Key> keys;
  for (int64_t id : ids)
    if (auto found = inventory->rollout.find(id);
        found != inventory->rollout.end())
      keys.push_back(found->second->key());
  registry().allocate(keys);
}

void Switch::offloadInRound(std::span<const int64_t> ids) {
  std::vector<OffloadRequest> requests;
  for (int64_t id : ids)
    if (auto found = inventory->train.find(id); found != inventory->train.end())
      requests.push_back({found->second});
  MoveOptions move = moveOptions();
  // On a CPU, the next round's storages can use the heap as it is.
  move.trim = executor->hasPartner() || room()->freeBytes();
  registry().offload(requests, move);
}

} // namespace reshard
