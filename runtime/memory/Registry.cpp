#include "runtime/memory/Registry.h"

#include <unistd.h>

namespace reshard {

class Registry::Lock {
public:
  explicit Lock(const Registry &registry) : registry(registry) {
    // A wait's interrupt callback runs the caller's signal handlers.
    if (registry.holder == std::this_thread::get_id())
      refuse("a signal handler cannot offload or reload during another move");
    registry.mutex.lock();
    registry.holder = std::this_thread::get_id();
  }
  Lock(const Lock &) = delete;
  ~Lock() {
    registry.holder = std::thread::id();
    registry.mutex.unlock();
  }

private:
  const Registry &registry;
};

class Registry::Batch {
public:
  explicit Batch(const MoveOptions &options) : options(options) {}

  /// The pool's device, with its Host lane following the caller's work.
  Device &join(Pool &pool) {
    auto [item, isNew] = ends.try_emplace(&pool);
    if (isNew) {
      item->second = pool.device().createEvent(/*timed=*/false);
      // A copy behind work that has stalled could not be taken back.
      if (options.blocking)
        pool.device().awaitCaller(pool.stream(), options.wait);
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

  /// Copying all of a trainer's state may take longer than a short timeout that
  /// is meant for peers.
  void wait(WaitPolicy policy) {
    policy.seconds = std::max(policy.seconds, WaitPolicy().seconds);
    for (auto &[pool, end] : ends)
      pool->device().wait(*end, policy);
  }

  /// Keeps memory that the copies read.
  void hold(std::shared_ptr<void> memory) { held.push_back(std::move(memory)); }

  void free() {
    if (std::exchange(held, {}).empty() || !options.trim)
      return;
    for (auto &[pool, _] : ends)
      pool->trim();
  }

private:
  MoveOptions options;
  std::map<Pool *, std::unique_ptr<Event>> ends;
  std::vector<std::shared_ptr<void>> held;
};

/// The process whose thread finishes a call that did not block.
static std::atomic<pid_t> pendingProcess;

static bool keepsValues(Residency residency) {
  return residency == Residency::Offloaded || residency == Residency::Frozen;
}

void Registry::settle(const WaitPolicy &policy) {
  if (!pending.valid())
    return;
  // A forked child lacks the thread, for which even a destructor would wait.
  if (pendingProcess != getpid()) {
    static auto &inherited = *new std::vector<std::future<void>>;
    return inherited.push_back(std::move(pending));
  }
  for (Deadline deadline(policy);
       pending.wait_for(Deadline::slice) != std::future_status::ready;)
    deadline.check("an earlier offload or reload");
  pending.get();
}

void Registry::freeCopy(Entry &entry) {
  if (!entry.copy.empty())
    arenas.at(&entry.storage->pool()).free(std::exchange(entry.copy, {}));
  entry.frozenAt.reset();
  entry.copiedAhead = false;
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

/// Returns the entry of each request.
std::vector<Registry::Entry *>
Registry::reserveCopies(std::span<const OffloadRequest> requests) {
  std::vector<Entry *> found;
  found.reserve(requests.size());
  std::map<Pool *, std::vector<Entry *>> lacking;
  size_t known = entries.size();
  for (const OffloadRequest &request : requests) {
    Entry &entry = entries[request.storage->key()];
    found.push_back(&entry);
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
  return found;
}

void Registry::reserve(std::span<const OffloadRequest> requests,
                       const WaitPolicy &policy) {
  Lock lock(*this);
  settle(policy);
  reserveCopies(requests);
}

void Registry::offload(std::span<const OffloadRequest> requests,
                       const MoveOptions &options) {
  Lock lock(*this);
  settle(options.wait);
  std::vector<Entry *> found = reserveCopies(requests);

  auto batch = std::make_shared<Batch>(options);
  for (size_t i = 0; i < requests.size(); ++i) {
    const OffloadRequest &request = requests[i];
    Entry &entry = *found[i];
    if (entry.residency != Residency::Resident || entry.size == 0)
      continue;
    Device &device = batch->join(entry.storage->pool());
    if (request.target == Residency::Frozen && entry.frozenAt == request.writes)
      continue;
    entry.frozenAt.reset();
    if (!std::exchange(entry.copiedAhead, false) && keepsValues(request.target))
      device.copy(Lane::Host, entry.copy.data(), entry.storage->bytes().data(),
                  entry.size);
  }
  batch->close();
  if (options.blocking)
    batch->wait(options.wait);

  for (size_t i = 0; i < requests.size(); ++i) {
    const OffloadRequest &request = requests[i];
    Entry &entry = *found[i];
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

void Registry::copyAhead(std::span<const OffloadRequest> requests,
                         const WaitPolicy &policy) {
  Lock lock(*this);
  settle(policy);
  Batch batch({.wait = policy});
  for (Entry *entry : reserveCopies(requests)) {
    if (entry->residency != Residency::Resident || entry->size == 0 ||
        entry->copiedAhead)
      continue;
    Device &device = batch.join(entry->storage->pool());
    entry->frozenAt.reset();
    device.copy(Lane::Host, entry->copy.data(), entry->storage->bytes().data(),
                entry->size);
    entry->copiedAhead = true;
  }
}

void Registry::dropCopiesAhead(std::span<const Storage::Key> keys,
                               const WaitPolicy &policy) {
  Lock lock(*this);
  settle(policy);
  Batch batch({.blocking = false});
  for (Storage::Key key : keys)
    if (auto found = entries.find(key);
        found != entries.end() &&
        std::exchange(found->second.copiedAhead, false))
      batch.join(found->second.storage->pool());
  batch.close();
  batch.wait(policy);
}

void Registry::attachAll(std::span<Entry *const> away, Packing packing) {
  size_t attached = 0;
  try {
    std::map<Pool *, std::shared_ptr<void>> scopes;
    for (; attached < away.size(); ++attached) {
      Entry &entry = *away[attached];
      if (Pool &pool = entry.storage->pool(); !scopes.contains(&pool))
        scopes[&pool] = pool.pack(packing);
      entry.storage->attach(entry.size);
      entry.packedAt =
          packing == Packing::Tight ? entry.storage->bytes().data() : nullptr;
    }
  } catch (...) {
    for (Entry *entry : away.first(attached))
      entry->storage->detach();
    away[attached]->storage->pool().trim();
    throw;
  }
}

void Registry::reload(std::span<const Storage::Key> keys,
                      const MoveOptions &options) {
  Lock lock(*this);
  settle(options.wait);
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
  auto batch = std::make_shared<Batch>(options);
  // This may wait, so it comes before anything has moved. The Host lane then
  // follows all that could have used the new memory.
  for (Entry *entry : away)
    batch->join(entry->storage->pool());
  attachAll(away, options.packing);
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

void Registry::finish(std::shared_ptr<Batch> batch,
                      const MoveOptions &options) {
  auto finishLater = [&] {
    pendingProcess = getpid();
    pending = std::async(std::launch::async, [batch] {
      batch->wait({});
      batch->free();
    });
  };
  if (!options.blocking)
    return finishLater();
  try {
    batch->wait(options.wait);
  } catch (...) {
    // The copies go on, and the host memory must stay until they end.
    finishLater();
    throw;
  }
  batch->free();
}

void Registry::adoptEmptied(const Storage &storage, int64_t size) {
  Lock lock(*this);
  Entry &entry = entries.at(storage.key());
  entry.storage->detach();
  entry.size = size;
  entry.residency = Residency::Vacant;
}

void Registry::allocate(std::span<const Storage::Key> keys) {
  Lock lock(*this);
  settle();
  std::vector<Entry *> vacant;
  for (Storage::Key key : keys)
    if (auto found = entries.find(key);
        found != entries.end() && found->second.residency == Residency::Vacant)
      vacant.push_back(&found->second);
  attachAll(vacant, Packing::Apart);
  for (Entry *entry : vacant)
    entry->residency = Residency::Resident;
}

void Registry::wait(const WaitPolicy &policy) {
  Lock lock(*this);
  settle(policy);
}

void Registry::trim() {
  Lock lock(*this);
  settle();
  forgetDead();
  for (auto &[_, entry] : entries)
    if (!keepsValues(entry.residency) && !entry.frozenAt && !entry.copiedAhead)
      freeCopy(entry);
  for (auto &[_, arena] : arenas)
    arena.trim();
}

Residency Registry::residency(Storage::Key key) const {
  Lock lock(*this);
  auto found = entries.find(key);
  return found == entries.end() ? Residency::Resident : found->second.residency;
}

bool Registry::isPacked(Storage::Key key) const {
  Lock lock(*this);
  auto found = entries.find(key);
  return found != entries.end() && found->second.packedAt &&
         found->second.packedAt == found->second.storage->bytes().data();
}

int64_t Registry::sizeOf(const Storage &storage) const {
  Lock lock(*this);
  auto found = entries.find(storage.key());
  return found == entries.end() ||
                 found->second.residency == Residency::Resident
             ? std::ssize(storage.bytes())
             : found->second.size;
}

std::byte *Registry::hostCopy(Storage::Key key) {
  Lock lock(*this);
  settle();
  auto found = entries.find(key);
  return found != entries.end() && keepsValues(found->second.residency)
             ? found->second.copy.data()
             : nullptr;
}

int64_t Registry::hostBytes() const {
  Lock lock(*this);
  int64_t bytes = 0;
  for (const auto &[_, arena] : arenas)
    bytes += arena.size();
  return bytes;
}

Registry &registry() {
  static auto &instance = *new Registry;
  return instance;
}

} // namespace reshard
