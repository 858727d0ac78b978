// The double's streams. Work is queued, and runs as late as it can: until the
// event that the host asks about has happened, or to the end once the host
// falls silent. The seed says which stream goes first.

#ifndef RESHARD_TEST_CUDA_DOUBLE_SCHEDULER_H
#define RESHARD_TEST_CUDA_DOUBLE_SCHEDULER_H

#include <chrono>
#include <cuda_runtime_api.h>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <random>
#include <string>

namespace reshard::fake {

inline constexpr int deviceCount = 64;
inline constexpr size_t streamCapacity = 1024;

/// Tries to run; returns false if it is still waiting for something.
using Operation = std::function<bool()>;

class Scheduler {
public:
  /// The scheduler of the calling thread's current device.
  static Scheduler &current();
  static int &currentDevice();
  /// What cudaGetLastError would tell the calling thread.
  static cudaError_t &lastError();
  /// Held by every entry point of the double.
  static std::unique_lock<std::mutex> lock();

  cudaStream_t createStream();
  void destroyStream(cudaStream_t stream);
  /// The null stream is one more stream, as it is beside non-blocking ones.
  cudaError_t enqueue(cudaStream_t stream, Operation operation);
  bool idle(cudaStream_t stream) const;
  bool idle() const;
  /// How many of the streams that exist were created before `stream`.
  int positionOf(cudaStream_t stream) const;

  /// Runs at most one operation.
  bool step();
  /// Steps until `done`, letting other threads in meanwhile.
  void runUntil(std::unique_lock<std::mutex> &held,
                const std::function<bool()> &done);

  /// A seeded number below `bound`.
  uint32_t draw(uint32_t bound) { return random() % bound; }

  /// Records a fault on the device. As in CUDA, it sticks.
  void fail(cudaError_t code, const std::string &why);
  cudaError_t error = cudaSuccess;

private:
  struct Queue {
    std::deque<Operation> operations;
    uint32_t priority = 0;
    bool destroyed = false;
  };
  using Clock = std::chrono::steady_clock;

  Scheduler();
  bool runFirstReady();
  [[noreturn]] void runWhileHostIsSilent();

  std::map<cudaStream_t, Queue> queues;
  std::mt19937 random;
  Clock::time_point lastCall;
};

} // namespace reshard::fake

#endif // RESHARD_TEST_CUDA_DOUBLE_SCHEDULER_H
