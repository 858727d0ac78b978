// The CPU as a device.

#ifndef RESHARD_RUNTIME_CPU_CPUDEVICE_H
#define RESHARD_RUNTIME_CPU_CPUDEVICE_H

#include "runtime/core/Device.h"
#include "runtime/core/support/Threads.h"

namespace reshard {

/// The Wire lane has a thread. The other lanes run on the calling thread and
/// its pool, so their work is done when the call returns.
class CpuDevice final : public Device {
public:
  explicit CpuDevice(int threads) : pool(threads) {}

  std::string identity() const override { return "cpu"; }

  std::unique_ptr<Memory> allocate(int64_t bytes) override;
  std::unique_ptr<Memory> allocateShared(int64_t bytes) override;
  std::unique_ptr<Memory> openShared(const std::string &handle) override;
  std::unique_ptr<Memory> allocateHost(int64_t bytes) override;
  bool isMapped(const std::byte *address, int64_t bytes) override;
  int64_t mappingSpan() const override { return INT64_MAX; }
  ThreadPool *hostThreads() override { return &pool; }

  std::unique_ptr<Program> prepare(CopyTable table) override;
  void copy(Lane lane, std::byte *target, const std::byte *source,
            int64_t bytes) override;

  std::unique_ptr<Event> createEvent(bool timed) override;
  void record(Lane lane, Event &event) override;
  void follow(Lane lane, Event &event, const WaitPolicy &policy) override;
  void wait(Event &event, const WaitPolicy &policy) override;
  double secondsBetween(Event &first, Event &second) override;

  void followCaller(CallerStream) override {}
  void awaitCaller(CallerStream, const WaitPolicy &) override {}
  void leadCaller(CallerStream, Event &) override {}

  std::shared_ptr<void> allowPulls() override;
  void expectPulls(const std::byte *address, int64_t bytes) override;
  bool canPull(int32_t pid, const std::byte *address,
               uint64_t expected) override;

  JobQueue wire;

private:
  ThreadPool pool;
};

} // namespace reshard

#endif // RESHARD_RUNTIME_CPU_CPUDEVICE_H
