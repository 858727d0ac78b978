// Threads for work on the host. They sleep when idle and never spin, because
// ranks may outnumber cores.

#ifndef RESHARD_RUNTIME_CORE_SUPPORT_THREADS_H
#define RESHARD_RUNTIME_CORE_SUPPORT_THREADS_H

#include "runtime/core/Wait.h"

#include <atomic>
#include <condition_variable>
#include <deque>
#include <mutex>

namespace reshard {

class ThreadPool {
public:
  /// The calling thread is one of `threads`; the rest start at first need.
  explicit ThreadPool(int threads) : threads(threads) {}
  ~ThreadPool();

  /// Calls `task` with every index below `count`, and throws the first error.
  template <typename Task> void forEach(int64_t count, const Task &task) {
    run(count, std::cref(task));
  }

private:
  void run(int64_t count, const std::function<void(int64_t)> &task);
  void serve();
  void work();

  const int threads;
  std::vector<std::thread> helpers;
  std::mutex mutex;
  std::condition_variable changed;
  const std::function<void(int64_t)> *current = nullptr;
  int64_t total = 0;
  std::atomic<int64_t> next = 0;
  int busy = 0;
  std::exception_ptr error;
  bool closed = false;
};

/// Runs jobs in order on one thread. After one throws, the rest are dropped and
/// every wait throws the same.
class JobQueue {
public:
  ~JobQueue();

  void push(std::function<void()> job);
  /// How many jobs have been pushed.
  uint64_t length() const { return pushed; }
  /// Waits for the first `count` of them.
  void wait(uint64_t count, const WaitPolicy &policy);
  /// Waits for all jobs, which must be about to end, and forgets any error.
  void settle();

private:
  void serve();

  std::thread worker;
  std::mutex mutex;
  std::condition_variable changed;
  std::deque<std::function<void()>> jobs;
  uint64_t pushed = 0;
  uint64_t finished = 0;
  std::exception_ptr error;
  bool closed = false;
};

} // namespace reshard

#endif // RESHARD_RUNTIME_CORE_SUPPORT_THREADS_H
