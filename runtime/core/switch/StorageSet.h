// Storages that a switch moves together.

#ifndef RESHARD_RUNTIME_CORE_SWITCH_STORAGESET_H
#define RESHARD_RUNTIME_CORE_SWITCH_STORAGESET_H

#include "runtime/memory/Registry.h"

namespace reshard {

/// It keeps them alive, as the registry asks.
class StorageSet {
public:
  void add(std::shared_ptr<Storage> storage) {
    keys.push_back(storage->key());
    lives.push_back(storage->retain());
    storages.push_back(std::move(storage));
  }
  void takeFrom(StorageSet &other) {
    for (std::shared_ptr<Storage> &storage : other.storages)
      add(std::move(storage));
    other = {};
  }
  bool empty() const { return keys.empty(); }

  std::vector<OffloadRequest> requests(Residency target) const {
    std::vector<OffloadRequest> all;
    all.reserve(storages.size());
    for (const std::shared_ptr<Storage> &storage : storages)
      all.push_back({storage, target});
    return all;
  }

  std::vector<Storage::Key> keys;

private:
  std::vector<std::shared_ptr<Storage>> storages;
  std::vector<std::shared_ptr<void>> lives;
};

} // namespace reshard

#endif // RESHARD_RUNTIME_CORE_SWITCH_STORAGESET_H
