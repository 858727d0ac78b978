// A device that does its work as late as the rules of streams allow, so that a
// missing wait or an early free shows as wrong bytes.

#ifndef RESHARD_TEST_MEMORY_LAZYPOOL_H
#define RESHARD_TEST_MEMORY_LAZYPOOL_H

#include "runtime/memory/Storage.h"

#include <cstring>
#include <limits>

namespace reshard::test {

class LazyQueue {
public:
  void enqueue(std::function<void()> work) { items.push_back(std::move(work)); }
  size_t end() const { return items.size(); }
  void runUntil(size_t point) {
    while (done < point)
      items[done++]();
  }
  void follow(LazyQueue &other, size_t point) {
    enqueue([&other, point] { other.runUntil(point); });
  }

private:
  std::vector<std::function<void()>> items;
  size_t done = 0;
};

class LazyPool final : public Pool, Device {
public:
  Device &device() override { return *this; }
  CallerStream stream() override { return &caller; }
  void trim() override { ++trims; }

  /// Synchronises the caller's stream.
  void drain() { caller.runUntil(caller.end()); }

  LazyQueue caller;
  int64_t hostRoom = std::numeric_limits<int64_t>::max();
  int64_t deviceRoom = std::numeric_limits<int32_t>::max();
  int hostAllocations = 0;
  int copies = 0;
  int trims = 0;

private:
  struct Point : Event {
    size_t at = 0;
  };
  struct Bytes : Memory {
    explicit Bytes(int64_t size) : bytes(size) {}
    std::byte *data() const override { return bytes.data(); }
    int64_t size() const override { return std::ssize(bytes); }
    mutable std::vector<std::byte> bytes;
  };

  std::unique_ptr<Memory> allocateHost(int64_t bytes) override {
    if (bytes > hostRoom)
      throw Error(ErrorKind::Memory, "the host is full");
    ++hostAllocations;
    return std::make_unique<Bytes>(bytes);
  }
  void copy(Lane, std::byte *target, const std::byte *source,
            int64_t bytes) override {
    ++copies;
    lane.enqueue([=] { std::memcpy(target, source, bytes); });
  }
  std::unique_ptr<Event> createEvent(bool) override {
    return std::make_unique<Point>();
  }
  void record(Lane, Event &event) override { pointOf(event) = lane.end(); }
  void wait(Event &event, const WaitPolicy &) override {
    lane.runUntil(pointOf(event));
  }
  void followCaller(CallerStream) override {
    lane.follow(caller, caller.end());
  }
  void leadCaller(CallerStream, Event &event) override {
    caller.follow(lane, pointOf(event));
  }

  // The registry has no use for the rest.
  std::string identity() const override { return "lazy"; }
  std::unique_ptr<Memory> allocate(int64_t) override { return {}; }
  std::unique_ptr<Memory> allocateShared(int64_t) override { return {}; }
  std::unique_ptr<Memory> openShared(const std::string &) override {
    return {};
  }
  bool isMapped(const std::byte *, int64_t) override { return true; }
  std::unique_ptr<Program> prepare(CopyTable) override { return {}; }
  void follow(Lane, Event &, const WaitPolicy &) override {}
  double secondsBetween(Event &, Event &) override { return 0; }

  static size_t &pointOf(Event &event) {
    return static_cast<Point &>(event).at;
  }

  LazyQueue lane;
};

/// Freed memory is overwritten at once, as by its next owner.
class LazyStorage final : public Storage {
public:
  LazyStorage(LazyPool &pool, int64_t size) : owner(pool), memory(size) {}

  Key key() const override { return this; }
  Pool &pool() const override { return owner; }
  bool alive() const override { return !dead; }
  std::span<std::byte> bytes() const override {
    return {memory.data(), attached ? memory.size() : 0};
  }

  std::shared_ptr<void> detach() override {
    attached = false;
    return {this, [this](void *) {
              std::ranges::fill(memory, std::byte{0xEE});
              owner.deviceRoom += std::ssize(memory);
            }};
  }
  void attach(int64_t size) override {
    if (size > owner.deviceRoom)
      throw Error(ErrorKind::Memory, "the device is full");
    owner.deviceRoom -= size;
    attached = true;
  }
  void zero() override { fill(0); }

  /// Enqueues a write on the caller's stream.
  void fill(int value) {
    owner.caller.enqueue(
        [this, value] { std::ranges::fill(memory, std::byte(value)); });
  }
  /// Whether the caller's stream now reads `value` everywhere.
  bool holds(int value) {
    owner.drain();
    return attached &&
           std::ranges::count(memory, std::byte(value)) == std::ssize(memory);
  }

  bool dead = false;

private:
  LazyPool &owner;
  mutable std::vector<std::byte> memory;
  bool attached = true;
};

} // namespace reshard::test

#endif // RESHARD_TEST_MEMORY_LAZYPOOL_H
