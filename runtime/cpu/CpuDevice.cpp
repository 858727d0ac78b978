#include "runtime/cpu/CpuDevice.h"

#include "runtime/core/support/System.h"
#include "runtime/cpu/Pull.h"
#include "runtime/cpu/Rows.h"
#include "runtime/cpu/SmallCopies.h"

#include <numeric>
#include <sys/mman.h>
#include <unistd.h>

namespace reshard {
namespace {

/// A launch that writes more than this would only push others out of the cache.
constexpr int64_t streamingBytes = int64_t{1} << 20;

class PrivateMemory final : public Memory {
public:
  explicit PrivateMemory(int64_t bytes)
      : bytes(bytes), mapping(mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                                   MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)) {
    if (mapping == MAP_FAILED)
      throw Error(ErrorKind::Memory,
                  concat("cannot allocate ", bytes,
                         " bytes of host memory: ", systemError()));
    madvise(mapping, bytes, MADV_HUGEPAGE);
  }
  PrivateMemory(const PrivateMemory &) = delete;
  ~PrivateMemory() override { munmap(mapping, bytes); }

  std::byte *data() const override { return static_cast<std::byte *>(mapping); }
  int64_t size() const override { return bytes; }

private:
  int64_t bytes;
  void *mapping;
};

struct CpuEvent final : Event {
  /// How many jobs of the Wire lane come before it; 0 on other lanes.
  uint64_t jobs = 0;
  /// Null unless it is timed. A job may outlive the event.
  std::shared_ptr<Clock::time_point> time;
};

class CpuProgram final : public Program {
public:
  CpuProgram(CopyTable table, ThreadPool &pool);

  void setBase(int32_t base, std::byte *address) override {
    bases[base] = address;
  }
  void launch(Lane lane, int32_t batch) override;

private:
  bool goTogether(const Copy &a, const Copy &b) const;
  void run(const Copy &copy, const Tile &tile, bool streaming) const;

  CopyTable table;
  ThreadPool &pool;
  std::vector<std::byte *> bases;
  /// By base; null for this process's own.
  std::vector<const RemoteBase *> owners;
  /// How many tiles come before each copy, and after the last. Small copies
  /// that follow each other share one, which counts as the last one's.
  std::vector<int64_t> firstTiles;
  /// The bytes that each batch writes.
  std::vector<int64_t> batchBytes;
};

CpuProgram::CpuProgram(CopyTable copyTable, ThreadPool &pool)
    : table(std::move(copyTable)), pool(pool), bases(table.numBases),
      owners(table.numBases) {
  for (const RemoteBase &remote : table.remoteBases)
    owners[remote.base] = &remote;
  firstTiles.resize(table.copies.size() + 1);
  for (Range batch : table.batches) {
    int64_t &bytes = batchBytes.emplace_back();
    int64_t sharing = 0;
    for (int64_t i = batch.lo; i < batch.hi; ++i) {
      const Copy &copy = table.copies[i];
      bytes += copy.elements() * byteWidth(copy.to);
      bool shares = i + 1 < batch.hi && goTogether(copy, table.copies[i + 1]) &&
                    sharing + 1 < mostSmallCopies;
      sharing = shares ? sharing + 1 : 0;
      firstTiles[i + 1] = shares ? 0 : Tiling(copy).size();
    }
  }
  std::partial_sum(firstTiles.begin(), firstTiles.end(), firstTiles.begin());
}

bool CpuProgram::goTogether(const Copy &a, const Copy &b) const {
  auto pidOf = [&](const Copy &copy) {
    return owners[copy.source.base] ? owners[copy.source.base]->pid : 0;
  };
  return isSmall(a) && isSmall(b) && pidOf(a) == pidOf(b);
}

void CpuProgram::run(const Copy &copy, const Tile &tile, bool streaming) const {
  if (copy.op == CopyOp::Cast && owners[copy.source.base])
    pullPlane(*owners[copy.source.base],
              planeOf(copy.target, copy.to, bases.data(), tile),
              planeOf(copy.source, copy.from, bases.data(), tile),
              tile.rows.size(), tile.cols.size(), streaming);
  else
    runTile(copy,
            copy.transform < 0 ? nullptr : &table.transforms[copy.transform],
            bases.data(), tile, streaming);
  finishStreaming();
}

void CpuProgram::launch(Lane, int32_t batch) {
  auto first = firstTiles.begin() + table.batches[batch].lo;
  auto last = firstTiles.begin() + table.batches[batch].hi;
  bool streaming = table.writesMuch || batchBytes[batch] > streamingBytes;
  auto task = [&](int64_t index) {
    int64_t number = *first + index;
    auto at = std::upper_bound(first, last, number) - 1;
    const Copy &copy = table.copies[at - firstTiles.begin()];
    if (!isSmall(copy))
      return run(copy, Tiling(copy)[number - *at], streaming);
    int64_t earlier = at - std::lower_bound(first, at, number);
    runSmallCopies({&copy - earlier, &copy + 1}, bases.data(),
                   owners[copy.source.base]);
  };
  // Waking the pool takes longer than a small launch.
  if (streaming)
    return pool.forEach(*last - *first, task);
  for (int64_t index = 0; index < *last - *first; ++index)
    task(index);
}

} // namespace

std::unique_ptr<Memory> CpuDevice::allocate(int64_t bytes) {
  return std::make_unique<PrivateMemory>(bytes);
}

std::unique_ptr<Memory> CpuDevice::allocateShared(int64_t bytes) {
  return std::make_unique<SharedMemory>(bytes);
}

std::unique_ptr<Memory> CpuDevice::openShared(const std::string &handle) {
  return std::make_unique<SharedMemory>(handle);
}

std::unique_ptr<Memory> CpuDevice::allocateHost(int64_t bytes) {
  return allocate(bytes);
}

bool CpuDevice::isMapped(const std::byte *address, int64_t bytes) {
  int64_t inPage = reinterpret_cast<uintptr_t>(address) % getpagesize();
  // With MS_ASYNC this does nothing but fail on a hole.
  return msync(const_cast<std::byte *>(address - inPage), bytes + inPage,
               MS_ASYNC) == 0 ||
         errno != ENOMEM;
}

std::unique_ptr<Program> CpuDevice::prepare(CopyTable table) {
  return std::make_unique<CpuProgram>(std::move(table), pool);
}

void CpuDevice::copy(Lane lane, std::byte *target, const std::byte *source,
                     int64_t bytes) {
  if (lane == Lane::Wire)
    return wire.push([=] { std::memcpy(target, source, bytes); });
  ConvertRow copyBytes = bestKernels().converter(DType::U8, DType::U8);
  pool.forEach(ceilDiv(bytes, streamingBytes), [&](int64_t index) {
    int64_t at = index * streamingBytes;
    copyBytes(target + at, source + at, std::min(streamingBytes, bytes - at),
              bytes > streamingBytes);
    finishStreaming();
  });
}

std::unique_ptr<Event> CpuDevice::createEvent(bool timed) {
  auto event = std::make_unique<CpuEvent>();
  if (timed)
    event->time = std::make_shared<Clock::time_point>();
  return event;
}

void CpuDevice::record(Lane lane, Event &event) {
  auto &own = static_cast<CpuEvent &>(event);
  if (own.time && lane == Lane::Wire)
    wire.push([time = own.time] { *time = Clock::now(); });
  else if (own.time)
    *own.time = Clock::now();
  own.jobs = lane == Lane::Wire ? wire.length() : 0;
}

void CpuDevice::follow(Lane lane, Event &event, const WaitPolicy &policy) {
  if (lane != Lane::Wire)
    wait(event, policy);
}

void CpuDevice::wait(Event &event, const WaitPolicy &policy) {
  if (uint64_t jobs = static_cast<CpuEvent &>(event).jobs; jobs > 0)
    wire.wait(jobs, policy);
}

double CpuDevice::secondsBetween(Event &first, Event &second) {
  return std::chrono::duration<double>(*static_cast<CpuEvent &>(second).time -
                                       *static_cast<CpuEvent &>(first).time)
      .count();
}

std::shared_ptr<void> CpuDevice::allowPulls() { return permitPulls(); }

void CpuDevice::expectPulls(const std::byte *address, int64_t bytes) {
  useHugePages(address, bytes);
}

bool CpuDevice::canPull(int32_t pid, const std::byte *address,
                        uint64_t expected) {
  return probePull(pid, address, expected);
}

} // namespace reshard
