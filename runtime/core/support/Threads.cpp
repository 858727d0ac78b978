#include "runtime/core/support/Threads.h"

#include <utility>

namespace reshard {

ThreadPool::~ThreadPool() {
  {
    std::lock_guard lock(mutex);
    closed = true;
  }
  changed.notify_all();
  for (std::thread &helper : helpers)
    helper.join();
}

void ThreadPool::work() try {
  for (int64_t index = next++; index < total; index = next++)
    (*current)(index);
} catch (...) {
  next = total;
  std::lock_guard lock(mutex);
  if (!error)
    error = std::current_exception();
}

void ThreadPool::serve() {
  std::unique_lock lock(mutex);
  while (true) {
    changed.wait(lock, [&] { return closed || (current && next < total); });
    if (closed)
      return;
    ++busy;
    lock.unlock();
    work();
    lock.lock();
    if (--busy == 0)
      changed.notify_all();
  }
}

void ThreadPool::run(int64_t count, const std::function<void(int64_t)> &task) {
  if (threads <= 1 || count <= 1) {
    for (int64_t index = 0; index < count; ++index)
      task(index);
    return;
  }
  while (std::ssize(helpers) + 1 < std::min<int64_t>(threads, count))
    helpers.emplace_back([this] { serve(); });

  std::unique_lock lock(mutex);
  current = &task;
  total = count;
  next = 0;
  lock.unlock();
  changed.notify_all();
  work();
  lock.lock();
  changed.wait(lock, [&] { return busy == 0; });
  current = nullptr;
  if (error)
    std::rethrow_exception(std::exchange(error, nullptr));
}

JobQueue::~JobQueue() {
  {
    std::lock_guard lock(mutex);
    closed = true;
  }
  changed.notify_all();
  if (worker.joinable())
    worker.join();
}

void JobQueue::push(std::function<void()> job) {
  if (!worker.joinable())
    worker = std::thread([this] { serve(); });
  {
    std::lock_guard lock(mutex);
    jobs.push_back(std::move(job));
    ++pushed;
  }
  changed.notify_all();
}

void JobQueue::serve() {
  std::unique_lock lock(mutex);
  while (true) {
    changed.wait(lock, [&] { return closed || !jobs.empty(); });
    if (closed)
      return;
    std::function<void()> job = std::move(jobs.front());
    jobs.pop_front();
    std::exception_ptr thrown = error;
    lock.unlock();
    try {
      if (!thrown)
        job();
    } catch (...) {
      thrown = std::current_exception();
    }
    lock.lock();
    error = thrown;
    ++finished;
    changed.notify_all();
  }
}

void JobQueue::wait(uint64_t count, const WaitPolicy &policy) {
  Deadline deadline(policy);
  std::unique_lock lock(mutex);
  while (!changed.wait_for(lock, Deadline::slice,
                           [&] { return finished >= count; })) {
    lock.unlock();
    deadline.check("messages from other ranks");
    lock.lock();
  }
  if (error)
    std::rethrow_exception(error);
}

void JobQueue::settle() {
  std::unique_lock lock(mutex);
  changed.wait(lock, [&] { return finished == pushed; });
  error = nullptr;
}

} // namespace reshard
