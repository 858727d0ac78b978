#include "runtime/core/switch/Inventory.h"

namespace reshard {
namespace {

/// The storages of one side's planned tensors, in the order of their rounds.
struct SideStorages {
  SideStorages(const Executor &executor, JobView &job, Side side) {
    for (int64_t id : executor.storages(side)) {
      std::shared_ptr<Storage> storage = job.storageOf(side, id);
      if (!storage)
        continue;
      if (!places.emplace(storage->key(), ordered.size()).second)
        throw Error(ErrorKind::Binding,
                    concat(sideName(side),
                           " tensors have moved into a shared buffer since "
                           "they were bound; make a new executor"));
      ordered.emplace_back(id, std::move(storage));
    }
  }

  /// Any other comes after all of these.
  size_t placeOf(Storage::Key key) const {
    auto found = places.find(key);
    return found == places.end() ? ordered.size() : found->second;
  }

  std::vector<std::pair<int64_t, std::shared_ptr<Storage>>> ordered;
  std::unordered_map<Storage::Key, size_t> places;
};

void requireApart(const SideStorages &train, const SideStorages &rollout) {
  for (const auto &[id, storage] : train.ordered)
    if (rollout.places.contains(storage->key()))
      throw Error(ErrorKind::Binding,
                  "train and rollout tensors share memory, which this plan "
                  "frees on one side; give "
                  "each side its own, or compile with resident rollout memory "
                  "and no weight offload");
}

bool canMove(const Storage &storage, Inventory &inventory) {
  const char *reason = storage.whyImmovable();
  if (reason)
    inventory.immovable.insert(reason);
  return !reason;
}

/// Takes the storages that stay out of `state`. The largest that fit come
/// first, so the room that is left over is less than any one that leaves.
void setAside(Action offload, std::vector<StateStorage> &state,
              Inventory &inventory) {
  std::vector<std::pair<int64_t, StateStorage *>> bySize;
  for (StateStorage &each : state)
    if (each.kind == offload.state)
      bySize.emplace_back(std::ssize(each.storage->bytes()), &each);
  std::ranges::stable_sort(bySize, std::greater(),
                           [](const auto &entry) { return entry.first; });
  for (int64_t room = offload.stays; auto [bytes, each] : bySize)
    if (bytes <= room) {
      room -= bytes;
      inventory.staying[static_cast<size_t>(offload.state)].add(
          std::move(each->storage));
    }
  std::erase_if(state, [](const StateStorage &each) { return !each.storage; });
}

} // namespace

int64_t bytesOf(const PlannedStorages &storages) {
  int64_t bytes = 0;
  for (const auto &[id, storage] : storages)
    bytes += registry().sizeOf(*storage);
  return bytes;
}

std::optional<StateKind> leavingKind(Action action) {
  if (action.kind == ActionKind::TransferAndOffload)
    return StateKind::Weights;
  if (action.kind == ActionKind::Offload || action.kind == ActionKind::Release)
    return action.state;
  return std::nullopt;
}

Inventory takeInventory(const Executor &executor, const MemoryPlan &plan,
                        JobView &job) {
  auto leaves = [&](StateKind kind) {
    return std::ranges::any_of(
        plan.enter, [&](Action action) { return leavingKind(action) == kind; });
  };
  Inventory inventory;
  std::vector<StateStorage> state = job.findTrainState();
  // What the user has offloaded stays the user's to reload.
  std::erase_if(state, [&](const StateStorage &each) {
    return !leaves(each.kind) ||
           registry().residency(each.storage->key()) != Residency::Resident ||
           !canMove(*each.storage, inventory);
  });

  for (Action action : plan.enter)
    if (action.kind == ActionKind::Offload && action.stays > 0)
      setAside(action, state, inventory);

  bool managed = plan.rollout == RolloutMemory::Managed;
  if (managed || leaves(StateKind::Weights)) {
    SideStorages train(executor, job, Side::Train);
    SideStorages rollout(executor, job, Side::Rollout);
    requireApart(train, rollout);
    for (auto &[id, storage] : rollout.ordered)
      if (managed && canMove(*storage, inventory)) {
        inventory.managed.add(storage);
        inventory.rollout.emplace(id, std::move(storage));
      }
    // Reloaded in the order in which they leave, they free whole pages as they
    // do so the next time.
    std::vector<StateStorage> planned(managed ? train.ordered.size() : 0);
    for (StateStorage &each : state)
      if (size_t place = train.placeOf(each.storage->key());
          place < planned.size())
        planned[place] = std::move(each);
    for (size_t place = 0; place < planned.size(); ++place)
      if (const auto &[storage, kind] = planned[place]; storage) {
        inventory[kind].add(storage);
        inventory.train.emplace(train.ordered[place].first, storage);
      }
  }
  for (StateStorage &each : state)
    if (each.storage)
      inventory[each.kind].add(std::move(each.storage));
  return inventory;
}

} // namespace reshard
