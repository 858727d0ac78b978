// Which storages are off their device, and their host copies.

#ifndef RESHARD_RUNTIME_MEMORY_REGISTRY_H
#define RESHARD_RUNTIME_MEMORY_REGISTRY_H

#include "runtime/memory/HostArena.h"
#include "runtime/memory/Storage.h"

#include <future>
#include <mutex>
#include <unordered_map>

namespace reshard {

enum class Residency : uint8_t {
  Resident,
  /// The values are in host memory.
  Offloaded,
  /// As Offloaded, and the copy stays good after a reload.
  Frozen,
  /// The values are gone, and reload as zeros.
  Released,
  /// Managed rollout weights, which only a transfer can fill.
  Vacant,
};

struct OffloadRequest {
  std::shared_ptr<Storage> storage;
  Residency target = Residency::Offloaded;
  /// For Frozen: a number that changes when the values do.
  int64_t writes = 0;
};

struct MoveOptions {
  /// False returns once the copies are enqueued. The memory is freed when they
  /// end, and the caller's stream follows a reload.
  bool blocking = true;
  /// False leaves freed memory with the allocator, for this process to reuse.
  bool trim = true;
  /// For a reload.
  Packing packing = Packing::Usual;
  /// Bounds the waits of a call that blocks.
  WaitPolicy wait;
};

/// A storage keeps its place in host memory until it dies or `trim` is called,
/// so a steady cycle allocates none. Any thread may call any method. The caller
/// keeps the storages of a call alive, and names none twice.
class Registry {
public:
  /// Sets host memory aside, so that offloading these cannot run out of it.
  void reserve(std::span<const OffloadRequest> requests,
               const WaitPolicy &policy = {});
  /// Follows the caller's work so far. If it throws, nothing has moved. What is
  /// off its device stays so, though its values may be dropped.
  void offload(std::span<const OffloadRequest> requests,
               const MoveOptions &options = {});
  /// Starts the copies of an offload that is to come, and frees nothing. Until
  /// that offload or `dropCopiesAhead`, the values must not change.
  void copyAhead(std::span<const OffloadRequest> requests,
                 const WaitPolicy &policy = {});
  /// Waits for the copies that no offload has taken over, and forgets them.
  void dropCopiesAhead(std::span<const Storage::Key> keys,
                       const WaitPolicy &policy = {});
  /// Skips what is resident. If the device is too full, nothing has moved.
  void reload(std::span<const Storage::Key> keys,
              const MoveOptions &options = {});
  /// Counts a storage that has no bytes as Vacant, with this size. It must have
  /// been in an offload.
  void adoptEmptied(const Storage &storage, int64_t size);
  /// Gives Vacant storages memory, for a transfer to fill.
  void allocate(std::span<const Storage::Key> keys);

  /// Waits for a call that did not block.
  void wait(const WaitPolicy &policy = {});
  /// Gives the system the host memory that holds no needed values.
  void trim();

  Residency residency(Storage::Key key) const;
  /// Whether the storage still has the memory of a reload with Packing::Tight.
  bool isPacked(Storage::Key key) const;
  /// The bytes that the storage has, or will have again.
  int64_t sizeOf(const Storage &storage) const;
  /// The complete host copy of a storage that is off its device, or null.
  std::byte *hostCopy(Storage::Key key);
  /// The size of all arenas.
  int64_t hostBytes() const;

private:
  struct Entry {
    std::shared_ptr<Storage> storage;
    Residency residency = Residency::Resident;
    /// The storage's size when it left.
    int64_t size = 0;
    HostArena::Block copy;
    /// The request's `writes` when `copy` was made, if that was as Frozen.
    std::optional<int64_t> frozenAt;
    const std::byte *packedAt = nullptr;
    /// `copy` has been enqueued for the next offload.
    bool copiedAhead = false;
  };

  /// The copies of one call.
  class Batch;

  /// Holds the mutex.
  class Lock;

  void settle(const WaitPolicy &policy = {});
  void forgetDead();
  void freeCopy(Entry &entry);
  std::vector<Entry *> reserveCopies(std::span<const OffloadRequest> requests);
  void attachAll(std::span<Entry *const> away, Packing packing);
  void finish(std::shared_ptr<Batch> batch, const MoveOptions &options);

  mutable std::mutex mutex;
  mutable std::atomic<std::thread::id> holder;
  std::map<Pool *, HostArena> arenas;
  std::unordered_map<Storage::Key, Entry> entries;
  /// Finishes a call that did not block. It uses the devices and never takes
  /// the mutex, so whatever else uses one calls `settle` first.
  std::future<void> pending;
};

/// The process's own. It is never destroyed, so host copies outlive every
/// executor.
Registry &registry();

} // namespace reshard

#endif // RESHARD_RUNTIME_MEMORY_REGISTRY_H
