#include "runtime/memory/Registry.h"

namespace reshard {

class Registry::Batch {
public:
  /// The pool's device, with its Host lane following the caller's work.
  Device &join(Pool &pool) {
    auto [item, isNew] = ends.try_emplace(&pool);
    if (isNew) {
      item->second = pool.device().createEvent(/*timed=*/false);
      pool.device().followCaller(pool.stream());
    }
    return pool.device();
  }

  void close() {
    for (auto &[pool, end] : ends)
      pool->device().record(Lane::Host, *end);
  }

  void leadCaller() {
    for (auto &[pool, end] : ends)
      pool->device().leadCaller(pool->stream(), *end);
  }

  void wait() {
    for (auto &[pool, end] : ends)
      pool->device().wait(*end, WaitPolicy{});
  }

  /// Keeps memory that the copies read.
  void hold(std::shared_ptr<void> memory) { held.push_back(std::move(memory)); }

  void free(bool trim) {
    if (std::exchange(held, {}).empty() || !trim)
      return;
    for (auto &[pool, _] : ends)
      pool->trim();
  }

private:
  std::map<Pool *, std::unique_ptr<Event>> ends;
  std::vector<std::shared_ptr<void>> held;
};

static bool keepsValues(Residency residency) {
  return residency == Residency::Offloaded || residency == Residency::Frozen;
}

void Registry::settle() {
  if (pending.valid())
    pending.get();
}

void Registry::freeCopy(Entry &entry) {
  if (!entry.copy.empty())
    arenas.at(&entry.storage->pool()).free(std::exchange(entry.copy, {}));
  entry.frozenAt.reset();
}

void Registry::forgetDead() {
  for (auto item = entries.begin(); item != entries.end();) {
    if (item->second.storage->alive()) {
      ++item;
      continue;
    }
    freeCopy(item->second);
    item = entries.erase(item);
  }
}

void Registry::reserveCopies(std::span<const OffloadRequest> requests) {
  std::map<Pool *, std::vector<Entry *>> lacking;
  size_t known = entries.size();
  for (const OffloadRequest &request : requests) {
    Entry &entry = entries[request.storage->key()];
    if (!entry.storage)
      entry.storage = request.storage;
    if (entry.residency != Residency::Resident)
      continue;
    entry.size = std::ssize(entry.storage->bytes());
    if (keepsValues(request.target) && std::ssize(entry.copy) != entry.size) {
      freeCopy(entry);
      lacking[&entry.storage->pool()].push_back(&entry);
    }
  }
  if (entries.size() > known || !lacking.empty())
    forgetDead();
  for (auto &[pool, group] : lacking) {
    std::vector<int64_t> sizes;
    for (const Entry *entry : group)
      sizes.push_back(entry->size);
    HostArena &arena = arenas.try_emplace(pool, pool->device()).first->second;
    std::vector<HostArena::Block> blocks = arena.allocate(sizes);
    for (size_t i = 0; i < group.size(); ++i)
      group[i]->copy = blocks[i];
  }
}

void Registry::reserve(std::span<const OffloadRequest> requests) {
  std::scoped_lock lock(mutex);
  settle();
  reserveCopies(requests);
}

void Registry::offload(std::span<const OffloadRequest> requests,
                       MoveOptions options) {
  std::scoped_lock lock(mutex);
  settle();
  reserveCopies(requests);

  auto batch = std::make_shared<Batch>();
  for (const OffloadRequest &request : requests) {
    Entry &entry = entries.at(request.storage->key());
    if (entry.residency != Residency::Resident || entry.size == 0)
      continue;
    Device &device = batch->join(entry.storage->pool());
    if (request.target == Residency::Frozen && entry.frozenAt == request.writes)
      continue;
    entry.frozenAt.reset();
    if (keepsValues(request.target))
      device.copy(Lane::Host, entry.copy.data(), entry.storage->bytes().data(),
                  entry.size);
  }
  batch->close();
  if (options.blocking)
    batch->wait();

  for (const OffloadRequest &request : requests) {
    Entry &entry = entries.at(request.storage->key());
    if (entry.size == 0)
      continue;
    if (entry.residency == Residency::Resident)
      batch->hold(entry.storage->detach());
    else if (!keepsValues(entry.residency) &&
             request.target != Residency::Vacant)
      continue;
    entry.residency = request.target;
    entry.frozenAt = request.target == Residency::Frozen
                         ? std::optional(request.writes)
                         : std::nullopt;
  }
  finish(std::move(batch), options);
}

void Registry::attachAll(std::span<Entry *const> away) {
  size_t attached = 0;
  try {
    for (; attached < away.size(); ++attached)
      away[attached]->storage->attach(away[attached]->size);
  } catch (...) {
    for (Entry *entry : away.first(attached))
      entry->storage->detach();
    away[attached]->storage->pool().trim();
    throw;
  }
}

void Registry::reload(std::span<const Storage::Key> keys, MoveOptions options) {
  std::scoped_lock lock(mutex);
  settle();
  std::vector<Entry *> away;
  for (Storage::Key key : keys) {
    auto found = entries.find(key);
    if (found == entries.end() ||
        found->second.residency == Residency::Resident)
      continue;
    if (found->second.residency == Residency::Vacant)
      refuse("managed rollout weights have no values between rollouts, so they "
             "cannot be reloaded; call enter_rollout to fill them");
    away.push_back(&found->second);
  }
  attachAll(away);

  auto batch = std::make_shared<Batch>();
  for (Entry *entry : away) {
    Storage &storage = *entry->storage;
    if (keepsValues(entry->residency))
      batch->join(storage.pool())
          .copy(Lane::Host, storage.bytes().data(), entry->copy.data(),
                entry->size);
    else
      storage.zero();
    entry->residency = Residency::Resident;
  }
  batch->close();
  batch->leadCaller();
  finish(std::move(batch), options);
}

void Registry::finish(std::shared_ptr<Batch> batch, MoveOptions options) {
  auto task = [batch = std::move(batch), trim = options.trim] {
    batch->wait();
    batch->free(trim);
  };
  if (options.blocking)
    task();
  else
    pending = std::async(std::launch::async, std::move(task));
}

void Registry::allocate(Storage::Key key) {
  std::scoped_lock lock(mutex);
  settle();
  auto found = entries.find(key);
  if (found == entries.end() || found->second.residency != Residency::Vacant)
    return;
  found->second.storage->attach(found->second.size);
  found->second.residency = Residency::Resident;
}

void Registry::wait() {
  std::scoped_lock lock(mutex);
  settle();
}

void Registry::trim() {
  std::scoped_lock lock(mutex);
  settle();
  forgetDead();
  for (auto &[_, entry] : entries)
    if (!keepsValues(entry.residency) && !entry.frozenAt)
      freeCopy(entry);
  for (auto &[_, arena] : arenas)
    arena.trim();
}

Residency Registry::residency(Storage::Key key) const {
  std::scoped_lock lock(mutex);
  auto found = entries.find(key);
  return found == entries.end() ? Residency::Resident : found->second.residency;
}

std::byte *Registry::hostCopy(Storage::Key key) {
  std::scoped_lock lock(mutex);
  settle();
  auto found = entries.find(key);
  return found != entries.end() && keepsValues(found->second.residency)
             ? found->second.copy.data()
             : nullptr;
}

int64_t Registry::hostBytes() const {
  std::scoped_lock lock(mutex);
  int64_t bytes = 0;
  for (const auto &[_, arena] : arenas)
    bytes += arena.size();
  return bytes;
}

} // namespace reshard
