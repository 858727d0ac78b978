// What the executor needs from a CPU or a GPU.

#ifndef RESHARD_RUNTIME_CORE_DEVICE_H
#define RESHARD_RUNTIME_CORE_DEVICE_H

#include "runtime/core/Copy.h"
#include "runtime/core/Wait.h"
#include "runtime/plan/Box.h"

#include <memory>
#include <optional>

namespace reshard {

class ThreadPool;

/// A queue of work, such as a CUDA stream. Work on one lane runs in order, and
/// only events order one lane against another.
enum class Lane : uint8_t { Pack, Wire, Unpack, Host };
inline constexpr int numLanes = 4;

/// The caller's own queue: a cudaStream_t, or null on the CPU.
using CallerStream = void *;

/// An allocation, which the destructor frees. No work may still be using it.
class Memory {
public:
  virtual ~Memory() = default;
  virtual std::byte *data() const = 0;
  virtual int64_t size() const = 0;
  /// For shared memory, the bytes that Device::openShared takes.
  virtual std::string handle() const { return {}; }
};

/// A point in a lane. It may be recorded again: a wait refers to the latest
/// recording at the time of the call, and to nothing if there was none.
class Event {
public:
  virtual ~Event() = default;
};

/// A base that is an address in another process; see Device::canPull.
struct RemoteBase {
  int32_t base = 0;
  int32_t pid = 0;
  Rank rank = 0;
};

/// Every copy that a rank will make, known when it binds.
struct CopyTable {
  int32_t numBases = 0;
  std::vector<Copy> copies;
  std::vector<Transform> transforms;
  /// Ranges of `copies`, none empty. Each is one launch.
  std::vector<Range> batches;
  /// Only ever the source of a Cast with no transform.
  std::vector<RemoteBase> remoteBases;
  /// Even small batches are parts of a write that no cache holds.
  bool writesMuch = false;
};

/// A CopyTable made ready for a device, which must outlive it.
class Program {
public:
  virtual ~Program() = default;

  /// Holds for later launches. It may be called while earlier ones are in
  /// flight, but never for a base that they use. A source may be memory from
  /// Device::allocateHost.
  virtual void setBase(int32_t base, std::byte *address) = 0;
  /// Enqueues one batch, without allocating. Never on the Wire lane.
  virtual void launch(Lane lane, int32_t batch) = 0;
};

/// One thread at a time calls a device. Failures are thrown as Error, of kind
/// Memory where an allocation fails. Sizes are bytes, and above 0.
class Device {
public:
  virtual ~Device() = default;

  /// `cpu`, or `cuda:` and the card's UUID. Two processes that share a rank
  /// must agree on it, and all ranks on the part before the colon.
  virtual std::string identity() const = 0;

  /// Device memory, aligned to 256 bytes.
  virtual std::unique_ptr<Memory> allocate(int64_t bytes) = 0;
  /// As above, and another process on the same device can map it.
  virtual std::unique_ptr<Memory> allocateShared(int64_t bytes) = 0;
  virtual std::unique_ptr<Memory> openShared(const std::string &handle) = 0;
  /// Host memory of just this size, pinned where that matters. The device can
  /// read and write it at the same address.
  virtual std::unique_ptr<Memory> allocateHost(int64_t bytes) = 0;
  /// False if the range is not backed by memory, as in a sleeping engine.
  virtual bool isMapped(const std::byte *address, int64_t bytes) = 0;
  /// In a range of at most this size, isMapped finds any hole. Tensors that lie
  /// so close together are asked about in one call.
  virtual int64_t mappingSpan() const { return 0; }
  /// What the driver could still give any process; nothing on a CPU.
  virtual std::optional<int64_t> freeBytes() { return std::nullopt; }
  /// True for CUDA managed memory, which the driver moves as it sees fit.
  virtual bool isManaged(const std::byte * /*address*/) { return false; }

  /// The threads of a device whose memory is the host's, and else null.
  virtual ThreadPool *hostThreads() { return nullptr; }

  virtual std::unique_ptr<Program> prepare(CopyTable table) = 0;
  /// Enqueues a plain copy. Either end may be memory from allocateHost.
  virtual void copy(Lane lane, std::byte *target, const std::byte *source,
                    int64_t bytes) = 0;

  virtual std::unique_ptr<Event> createEvent(bool timed) = 0;
  virtual void record(Lane lane, Event &event) = 0;
  /// Later work on `lane` follows `event`. A device that runs the lane on the
  /// calling thread blocks here, within `policy`.
  virtual void follow(Lane lane, Event &event, const WaitPolicy &policy) = 0;
  /// Blocks the calling thread until `event` has happened.
  virtual void wait(Event &event, const WaitPolicy &policy) = 0;
  /// For two timed events that have happened.
  virtual double secondsBetween(Event &first, Event &second) = 0;

  /// Later work on every lane follows what the caller has enqueued so far.
  virtual void followCaller(CallerStream stream) = 0;
  /// Blocks until the caller's work so far is done. It need order no lane.
  virtual void awaitCaller(CallerStream stream, const WaitPolicy &policy) {
    std::unique_ptr<Event> reached = createEvent(false);
    followCaller(stream);
    record(Lane::Host, *reached);
    wait(*reached, policy);
  }
  /// The caller's later work follows `event`.
  virtual void leadCaller(CallerStream stream, Event &event) = 0;

  /// Nested ranges for a profiler, on the calling thread.
  virtual void pushRange(const char * /*name*/) {}
  virtual void popRange() {}

  /// Lets the user's other processes read this one's memory for as long as the
  /// result lives. Returns null if the device never pulls.
  virtual std::shared_ptr<void> allowPulls() { return nullptr; }
  /// A hint, given when binding, that other processes will read this range.
  virtual void expectPulls(const std::byte * /*address*/, int64_t /*bytes*/) {}
  /// Whether copies can read process `pid`, tried on a word that it holds.
  virtual bool canPull(int32_t /*pid*/, const std::byte * /*address*/,
                       uint64_t /*expected*/) {
    return false;
  }
};

} // namespace reshard

#endif // RESHARD_RUNTIME_CORE_DEVICE_H
