#include "test/cuda/double/Scheduler.h"

#include "test/cuda/double/Double.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

namespace reshard::fake {

using namespace std::chrono_literals;

static Controls controlsFromEnvironment() {
  auto variable = [](const char *name) {
    const char *value = std::getenv(name);
    return std::string(value ? value : "");
  };
  const std::map<std::string, Controls> faults = {
      {"", {}},
      {"DropPackWaits", {.fault = Fault::DropEventWaits, .faultyStream = 0}},
      {"DropWireWaits", {.fault = Fault::DropEventWaits, .faultyStream = 1}},
      {"DropUnpackWaits", {.fault = Fault::DropEventWaits, .faultyStream = 2}},
      {"SwapSends", {.fault = Fault::SwapSends}}};
  Controls result = faults.at(variable("RESHARD_DOUBLE_FAULT"));
  result.seed = std::stoul("0" + variable("RESHARD_DOUBLE_SEED"));
  return result;
}

Controls &controls() {
  static Controls instance = controlsFromEnvironment();
  return instance;
}

// The worker threads outlive main, so what they touch is never destroyed.
std::unique_lock<std::mutex> Scheduler::lock() {
  static auto *mutex = new std::mutex;
  return std::unique_lock(*mutex);
}

int &Scheduler::currentDevice() {
  thread_local int device = 0;
  return device;
}

cudaError_t &Scheduler::lastError() {
  thread_local cudaError_t error = cudaSuccess;
  return error;
}

Scheduler &Scheduler::current() {
  static Scheduler *schedulers[deviceCount];
  Scheduler *&scheduler = schedulers[currentDevice()];
  if (!scheduler) {
    scheduler = new Scheduler;
    std::thread(&Scheduler::runWhileHostIsSilent, scheduler).detach();
  }
  scheduler->lastCall = Clock::now();
  return *scheduler;
}

Scheduler::Scheduler() : random(controls().seed) { queues[nullptr]; }

cudaStream_t Scheduler::createStream() {
  static uintptr_t nextHandle = 16;
  std::erase_if(queues, [](const auto &entry) {
    return entry.second.destroyed && entry.second.operations.empty();
  });
  if (queues.size() == 1)
    random.seed(controls().seed * deviceCount + currentDevice());
  auto *stream = reinterpret_cast<cudaStream_t>(nextHandle++);
  queues[stream].priority = random();
  return stream;
}

void Scheduler::destroyStream(cudaStream_t stream) {
  queues.at(stream).destroyed = true;
}

cudaError_t Scheduler::enqueue(cudaStream_t stream, Operation operation) {
  auto found = queues.find(stream);
  if (found == queues.end() || found->second.destroyed)
    return cudaErrorInvalidResourceHandle;
  if (found->second.operations.size() >= streamCapacity)
    fail(cudaErrorLaunchTimeout, "a stream is full, so a call would block");
  found->second.operations.push_back(std::move(operation));
  return error;
}

bool Scheduler::idle(cudaStream_t stream) const {
  return queues.at(stream).operations.empty();
}

bool Scheduler::idle() const {
  return std::ranges::all_of(queues, [](const auto &entry) {
    return entry.second.operations.empty();
  });
}

int Scheduler::positionOf(cudaStream_t stream) const {
  return std::ranges::count_if(queues, [&](const auto &entry) {
    return entry.first && entry.first < stream && !entry.second.destroyed;
  });
}

bool Scheduler::runFirstReady() {
  std::vector<Queue *> busy;
  for (auto &[stream, queue] : queues)
    if (!queue.operations.empty())
      busy.push_back(&queue);
  std::ranges::sort(busy, {}, &Queue::priority);
  for (Queue *queue : busy) {
    if (!queue->operations.front()())
      continue;
    queue->operations.pop_front();
    // Priorities mostly hold, so that one stream can get far ahead.
    if (draw(16) == 0)
      queue->priority = random();
    return true;
  }
  return false;
}

bool Scheduler::step() {
  bool ran = runFirstReady();
  lastCall = Clock::now();
  return ran;
}

void Scheduler::runUntil(std::unique_lock<std::mutex> &held,
                         const std::function<bool()> &done) {
  while (!done()) {
    if (step())
      continue;
    held.unlock();
    std::this_thread::sleep_for(50us);
    held.lock();
  }
}

void Scheduler::runWhileHostIsSilent() {
  for (bool busy = false;; std::this_thread::sleep_for(busy ? 200us : 2ms)) {
    auto held = lock();
    if (Clock::now() - lastCall > 2ms)
      while (runFirstReady())
        ;
    busy = !idle();
  }
}

void Scheduler::fail(cudaError_t code, const std::string &why) {
  if (error != cudaSuccess)
    return;
  error = code;
  std::fprintf(stderr, "test double: %s\n", why.c_str());
}

} // namespace reshard::fake
