// The way into a rollout.

#include "runtime/core/support/Serialization.h"
#include "runtime/core/switch/Room.h"
#include "runtime/core/switch/Sharing.h"
#include "runtime/core/switch/Switch.h"
#include "runtime/plan/Mesh.h"

#include <random>

namespace reshard {

/// For each round, the bytes of the rollout storages that it is first to write.
static std::vector<int64_t> arrivingBytesOf(const Binding &binding) {
  std::unordered_map<int64_t, int64_t> byStorage;
  for (const TensorEntry &entry : binding.rollout->table.entries)
    byStorage[entry.storage] += entry.bytes;
  std::vector<int64_t> bytes(binding.schedule.rounds.size() + 1);
  for (StorageUse write : binding.schedule.firstWrites)
    bytes[write.round] += byStorage[write.storage];
  return bytes;
}

static void addTime(RunStats &stats, const std::string &name, double seconds) {
  auto found = std::ranges::find(stats.phases, name,
                                 &std::pair<std::string, double>::first);
  if (found == stats.phases.end())
    stats.phases.emplace_back(name, seconds);
  else
    found->second += seconds;
}

RunStats Switch::enter(RunOptions runOptions) {
  RunStats result;
  observe("enter_rollout", [&] {
    makeRoom(std::move(runOptions));
    transfer();
    result = finish();
  });
  return result;
}

void Switch::advance(Progress from, const std::function<void()> &step,
                     Progress to) {
  if (progress != from || !executor)
    refuse("the steps into a rollout are makeRoom, transfer and finish, in "
           "that order");
  Clock::time_point start = Clock::now();
  try {
    step();
  } catch (Error &error) {
    if (failure)
      error.weightsIntact &= failure->weightsIntact;
    // Managed weights have been freed.
    if (vacated && !inventory->managed.empty())
      error.weightsIntact = false;
    turnBack(&error);
    throw;
  } catch (...) {
    turnBack(nullptr);
    throw;
  }
  progress = to;
  stats.seconds += secondsSince(start);
}

void Switch::makeRoom(RunOptions runOptions) {
  if (inventory)
    refuse("the executor is already in a rollout; call exit_rollout first");
  if (!executor)
    refuse("the executor is closed; make a new one");
  if (binding())
    policy = binding()->coordinator->policy;
  if (!seed)
    introduce();
  options = std::move(runOptions);
  failure = std::exchange(options.refusal, std::nullopt);
  stats = {};
  vacated = false;
  inventory.emplace();
  ++entries;
  advance(
      Progress::Idle,
      [&] {
        job.useRolloutRandom(*seed);
        attempt("preparing the switch",
                [&] { part("reserve", [&] { survey(); }); });
        meet();
        if (plan.rollout == RolloutMemory::Managed)
          attempt("freeing the rollout's weights", [&] { vacate(); });
        copyAhead(actionsBeforeTransfer());
        for (Action action : actionsBeforeTransfer())
          follow(action);
      },
      Progress::HasRoom);
}

void Switch::transfer() {
  advance(
      Progress::HasRoom,
      [&] {
        copyAhead(actionsAfterTransfer());
        options.stream = job.pool().stream();
        options.refusal = failure;
        if (plan.rollout == RolloutMemory::Managed)
          options.allocateAll = [&](std::span<const int64_t> ids) {
            allocateInRound(ids);
          };
        if (offloadsInTransfer())
          options.offloadAll = [&](std::span<const int64_t> ids) {
            offloadInRound(ids);
          };
        RunStats run;
        observe("transfer", [&] { run = executor->run(options); });
        setFilled(true);
        for (const auto &[name, seconds] : run.phases)
          addTime(stats, name, seconds);
        stats.bytesSent = run.bytesSent;
        stats.bytesReceived = run.bytesReceived;
        stats.spans = std::move(run.spans);
        trainerAhead = false;
        // A module's buffers are left, which the plan does not know.
        if (offloadsInTransfer()) {
          takeOff(StateKind::Weights, Residency::Offloaded);
          job.pool().trim();
        }
        if (isEngine)
          tell("after_update", hooks.afterUpdate);
      },
      Progress::Transferred);
}

RunStats Switch::finish() {
  advance(
      Progress::Transferred,
      [&] {
        for (Action action : actionsAfterTransfer())
          follow(action);
        meet();
      },
      Progress::Idle);
  return std::move(stats);
}

/// Does local work, unless some has failed already.
void Switch::attempt(std::string_view step,
                     const std::function<void()> &work) try {
  if (!failure)
    work();
} catch (const std::exception &cause) {
  failure = failureOf(step, cause);
}

void Switch::part(const std::string &name, const std::function<void()> &work) {
  Clock::time_point start = Clock::now();
  observe(name, work);
  addTime(stats, name, secondsSince(start));
}

void Switch::meet() {
  part("meet", [&] { executor->agree(failure); });
  trainerAhead = false;
}

/// What the processes tell each other before their first rollout. The first
/// rank of a tensor-parallel group lends the group its initial seed, and an
/// engine tells its trainer when its weights will need memory.
void Switch::introduce() {
  uint64_t initial = job.initialSeed();
  Rank leader = rank;
  // A mesh that was read from unlike servers has them all in one group, though
  // in a background sync each binds by itself.
  if (isEngine) {
    std::vector<Rank> group =
        ranksAlong(binding()->plan->layouts.rollout, "tp", rank);
    leader = *std::ranges::find_if(group, [&](Rank each) {
      return binding()->roles.has(each, Side::Rollout);
    });
  }
  if (isEngine && offloadsInTransfer())
    arrivingBytes = arrivingBytesOf(*binding());
  if (binding() && offloadsInTransfer())
    for (const auto *side : {&binding()->train, &binding()->rollout})
      sharesMore |= *side && sharesMoreThanPlanned((*side)->table);
  std::string seedKey = concat("seeds/", leader),
              bytesKey = concat("arriving/", rank);
  bool split = executor->hasPartner() && offloadsInTransfer();
  auto withStore = [&](const std::function<void(StoreClient &)> &use) {
    if (binding())
      binding()->collectively([&] { use(binding()->coordinator->store); });
  };
  withStore([&](StoreClient &store) {
    if (isEngine && leader == rank)
      store.set(seedKey, std::to_string(initial));
    if (isEngine && split)
      store.set(bytesKey,
                Encoder().numbers(arrivingBytes).number(sharesMore).bytes);
  });
  executor->agree();
  withStore([&](StoreClient &store) {
    if (leader != rank)
      initial = std::stoull(store.require(seedKey));
    if (!isEngine && split) {
      Decoder engine(store.require(bytesKey));
      arrivingBytes = engine.numbers();
      sharesMore |= engine.number() != 0;
    }
    binding()->coordinator->settle();
  });
  std::seed_seq parts{initial, initial >> 32, static_cast<uint64_t>(leader)};
  seed = std::mt19937_64(parts)() >> 1;
}

/// Finds the state, and all the host memory for it, before anything moves.
void Switch::survey() {
  registry().wait(policy);
  Inventory found = takeInventory(*executor, plan, job);
  if (!found.rollout.empty())
    requireNothingElse(binding()->rollout->table, found.rollout);
  std::vector<OffloadRequest> copied;
  for (Action action : plan.enter)
    if (auto kind = leavingKind(action);
        kind && action.kind != ActionKind::Release)
      std::ranges::move(found[*kind].requests(Residency::Offloaded),
                        std::back_inserter(copied));
  registry().reserve(copied, policy);
  // Dead activations may fill the cache, whether or not anything leaves.
  if (std::optional<Room> device = room())
    device->releaseCache();
  for (const std::string &memory : found.immovable)
    warn(concat("reshard leaves ", memory, " where it is"));
  inventory = std::move(found);
}

/// Only the first switch finds managed weights still there.
void Switch::vacate() {
  saveKept();
  vacated = true;
  std::vector<OffloadRequest> requests =
      inventory->managed.requests(Residency::Vacant);
  registry().offload(requests, moveOptions());
  // The caller may have resized them to nothing, which loses their sizes.
  std::unordered_map<int64_t, int64_t> extents;
  for (const auto &[id, storage] : inventory->rollout) {
    if (registry().sizeOf(*storage) > 0)
      continue;
    if (extents.empty())
      extents = job.rolloutExtents();
    registry().adoptEmptied(*storage, extents.at(id));
  }
}

void Switch::follow(Action action) {
  switch (action.kind) {
  case ActionKind::Offload:
    return takeOff(action.state, Residency::Offloaded);
  case ActionKind::Release:
    return takeOff(action.state, Residency::Released);
  case ActionKind::WakeWeights:
    return wakeWeights();
  case ActionKind::WakeCache:
    return wakeCache();
  default:
    refuse("the plan's way in has an action that is out of place; check it "
           "with `reshard verify`");
  }
}

void Switch::wakeWeights() {
  if (offloadsInTransfer())
    prepareLeavingWeights();
  takeOffEarly();
  // It lasts until the hook has returned.
  std::shared_ptr<void> packing;
  std::optional<int64_t> expectedFree;
  wokenEarly = 0;
  wake("wake_weights", hooks.wakeWeights, [&](Room &device) {
    if (plan.rollout == RolloutMemory::Managed)
      return device.require(bytesOf(inventory->rollout),
                            "the engine's weights");
    if (!hooks.wakeWeights)
      return;
    SleepingWeights asleep = device.sleepingWeights();
    cacheAsleep |= asleep.bytes > 0;
    device.require(asleep.bytes, "the engine's weights");
    if (asleep.freed)
      packing = job.pool().pack(Packing::Tight);
    expectedFree = *device.freeBytes() - asleep.bytes;
  });
  if (expectedFree)
    attempt("counting the free memory", [&] {
      wokenEarly = std::max<int64_t>(*expectedFree - *room()->freeBytes(), 0);
    });
}

void Switch::wakeCache() {
  takeOffRest(plan.kvCache);
  wake("wake_cache", hooks.wakeCache, [&](Room &device) {
    // After a sleep that freed little, the cache is still there.
    if (!hooks.wakeCache || (hasSlept && !cacheAsleep))
      return;
    // The hooks before this one may have left something.
    device.releaseCache();
    device.require(plan.kvCache - wokenEarly, "the KV cache",
                   /*mayBeAwake=*/!cacheAsleep);
  });
}

void Switch::wake(const char *name, const std::function<void()> &hook,
                  const std::function<void(Room &)> &check) {
  if (trainerAhead)
    meet();
  if (!isEngine)
    return;
  if (Room device = *room(); device.freeBytes())
    attempt(concat("making room for ", name), [&] { check(device); });
  engineAwake |= !failure;
  tell(name, hook);
}

void Switch::tell(const char *name, const std::function<void()> &hook) try {
  if (!failure)
    part(name, [&] { callHook(name, hook); });
} catch (const Error &error) {
  failure = error;
}

} // namespace reshard
