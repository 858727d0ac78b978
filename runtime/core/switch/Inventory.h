// Finds what one switch will move, before anything does.

#ifndef RESHARD_RUNTIME_CORE_SWITCH_INVENTORY_H
#define RESHARD_RUNTIME_CORE_SWITCH_INVENTORY_H

#include "runtime/core/Executor.h"
#include "runtime/core/switch/JobView.h"
#include "runtime/core/switch/StorageSet.h"

#include <set>

namespace reshard {

/// The storages that hold one side's tensors, by the numbers of
/// Executor::storages. Those that cannot move are left out.
using PlannedStorages = std::unordered_map<int64_t, std::shared_ptr<Storage>>;

/// What they take on the device when they are there.
int64_t bytesOf(const PlannedStorages &storages);

struct Inventory {
  /// By kind, the training state that leaves. Weights that leave during the
  /// transfer are in that order.
  std::array<StorageSet, numStateKinds> leaving;
  /// By kind, what stays although the rest of its kind leaves.
  std::array<StorageSet, numStateKinds> staying;
  /// The rollout's weights, if they are managed.
  StorageSet managed;
  /// Filled in for a side whose storages come or go during the transfer.
  PlannedStorages train;
  PlannedStorages rollout;
  /// What kinds of memory have to stay where they are.
  std::set<std::string> immovable;

  StorageSet &operator[](StateKind kind) {
    return leaving[static_cast<size_t>(kind)];
  }
};

/// The kind of state that an action of the way in takes off the device, if any.
std::optional<StateKind> leavingKind(Action action);

/// Throws a binding error if the storages are not as the plan needs them.
Inventory takeInventory(const Executor &executor, const MemoryPlan &plan,
                        JobView &job);

} // namespace reshard

#endif // RESHARD_RUNTIME_CORE_SWITCH_INVENTORY_H
