// What only the double can see or stage: counts of calls, and faults.

#include "runtime/cuda/CopyKernel.h"
#include "runtime/cuda/CudaBackend.h"
#include "runtime/cuda/Waves.h"
#include "test/cuda/DeviceBytes.h"
#include "test/cuda/double/Double.h"
#include "test/cuda/double/Scheduler.h"

#include <barrier>
#include <gmock/gmock.h>
#include <numeric>
#include <sys/mman.h>

namespace reshard::test {
namespace {

using fake::controls;
using testing::HasSubstr;
using testing::ThrowsMessage;

class MapStore final : public Store {
public:
  void set(const std::string &key, const std::string &value) override {
    std::scoped_lock lock(mutex);
    values[key] = value;
  }
  std::optional<std::string> get(const std::string &key) override {
    std::scoped_lock lock(mutex);
    return values.contains(key) ? std::optional(values[key]) : std::nullopt;
  }
  int64_t add(const std::string &, int64_t) override {
    throw std::logic_error("the transport keeps no counters");
  }
  void erase(const std::string &key) override {
    std::scoped_lock lock(mutex);
    values.erase(key);
  }

  std::map<std::string, std::string> values;

private:
  std::mutex mutex;
};

/// Ranks with gaps between them, so that a rank is not its own index.
const std::vector<Rank> members = {1, 4, 6};
const std::vector<std::vector<Rank>> groups = {{4, 6}, {}, {1, 4, 6}, {1, 6}};
constexpr int64_t cell = 48;

/// A rank whose memory is a row of cells.
struct Member {
  Member(Rank rank, Store &store, int gpu, const WaitPolicy &policy = patient)
      : rank(rank), backend(makeCudaBackend(gpu)),
        memory(upload(*backend.device, filled(32 * cell, 0))),
        transport(backend.connect(
            {store, "", rank, members, {}, groups, nullptr, policy})) {
    std::ranges::remove_copy(members, std::back_inserter(peers), rank);
    transport->warmUp(peers, peers, policy);
  }

  std::byte *at(int index) const { return memory->data() + index * cell; }
  void set(int index, int value) const {
    write(*backend.device, at(index), filled(cell, value));
  }
  void expect(int index, int value) const {
    EXPECT_EQ(read(*backend.device, at(index), cell), filled(cell, value))
        << "cell " << index << " of rank " << rank;
  }
  void run(const WireStep &step, double seconds = 60) const {
    WaitPolicy policy{seconds, [&] { transport->check(); }};
    transport->enqueue(step, policy);
    drain(*backend.device, Lane::Wire, policy);
  }

  Rank rank;
  std::vector<Rank> peers;
  Backend backend;
  std::unique_ptr<Memory> memory;
  std::unique_ptr<Transport> transport;
};

class OnDoubleTest : public testing::Test {
protected:
  void SetUp() override { controls() = {}; }
  void TearDown() override { EXPECT_EQ(controls().liveObjects, 0); }

  /// Calls `body` on a thread for each member, once all are connected.
  void onEachMember(const std::function<void(Member &)> &body) {
    std::barrier together(std::ssize(members));
    std::vector<std::jthread> threads;
    threads.reserve(members.size());
    for (Rank rank : members)
      threads.emplace_back([&, rank] {
        Member member(rank, store, rank);
        together.arrive_and_wait();
        body(member);
        together.arrive_and_wait();
      });
  }

  MapStore store;
};

TEST_F(OnDoubleTest, ABatchIsOneLaunchAndAllocatesNothing) {
  std::shared_ptr<Device> device = makeCudaDevice(0);
  auto source = upload(*device, filled(500, 9));
  auto target = device->allocate(500);
  CopyTable table{.numBases = 2, .batches = {{0, 500}}};
  for (int64_t at = 0; at < 500; ++at) {
    table.copies.push_back(byteCopy(0, 1, 1));
    table.copies.back().source.offset = table.copies.back().target.offset = at;
  }
  auto program = device->prepare(table);
  int64_t allocations = controls().allocations;
  program->setBase(0, source->data());
  program->setBase(1, target->data());
  program->launch(Lane::Host, 0);
  EXPECT_EQ(download(*device, *target), filled(500, 9));
  EXPECT_EQ(controls().launches, 1);
  EXPECT_EQ(controls().allocations, allocations);
}

TEST_F(OnDoubleTest, PinsJustTheSizeAskedFor) {
  auto arena = makeCudaDevice(0)->allocateHost(65 << 20);
  EXPECT_EQ(controls().pinnedBytes, 65 << 20);
  EXPECT_EQ(controls().allocations, 1);
}

TEST_F(OnDoubleTest, ASleepingEnginesMemoryIsNotMapped) {
  std::shared_ptr<Device> device = makeCudaDevice(0);
  auto weights = device->allocate(4096);
  for (bool awake : {false, true}) {
    fake::setMapped(weights->data(), awake);
    EXPECT_EQ(device->isMapped(weights->data() + 16, 100), awake);
  }
  EXPECT_FALSE(device->isMapped(weights->data(), 4 << 20));
}

TEST_F(OnDoubleTest, LeavesTheThreadsDeviceAndLastErrorAlone) {
  cudaSetDevice(3);
  std::shared_ptr<Device> device = makeCudaDevice(5);
  download(*device, *device->allocate(16));
  device.reset();
  EXPECT_EQ(fake::Scheduler::currentDevice(), 3);
  EXPECT_EQ(cudaGetLastError(), cudaSuccess);
}

TEST_F(OnDoubleTest, MessagesToOnePeerArriveInOrder) {
  constexpr int repeats = 3;
  auto valueOf = [](Rank from, Rank to, int n) {
    return from * 30 + to * 3 + n;
  };
  for (uint32_t seed = 0; seed < 4; ++seed) {
    controls().seed = seed;
    onEachMember([&](Member &self) {
      std::vector<Message> sends, receives;
      for (Rank peer : self.peers)
        for (int n = 0; n < repeats; ++n) {
          int index = std::ssize(sends);
          self.set(index, valueOf(self.rank, peer, n));
          sends.push_back({peer, self.at(index), cell});
          receives.push_back({peer, self.at(16 + index), cell});
        }
      self.run({sends, receives, {}});
      for (int index = 0; index < std::ssize(receives); ++index)
        self.expect(16 + index,
                    valueOf(receives[index].peer, self.rank, index % repeats));
    });
  }
  EXPECT_THAT(store.values, testing::IsEmpty());
}

TEST_F(OnDoubleTest, CollectivesRunOnOverlappingGroupsWithNoNewConnection) {
  onEachMember([&](Member &self) {
    int64_t connections = controls().connections;
    std::vector<GroupCall> calls;
    for (Id group : {3, 0, 2}) {
      auto own = std::ranges::find(groups[group], self.rank);
      if (own == groups[group].end())
        continue;
      self.set(group * 4, self.rank);
      self.set(group * 4 + 1 + (own - groups[group].begin()), self.rank);
      calls.push_back(
          {CollectiveKind::Broadcast, group, 6, self.at(group * 4), cell});
      calls.push_back(
          {CollectiveKind::AllGather, group, 0, self.at(group * 4 + 1), cell});
    }
    self.run({{}, {}, calls});
    for (const GroupCall &call : calls) {
      int index = call.group * 4;
      self.expect(index, 6);
      for (Rank member : groups[call.group])
        self.expect(++index, member);
    }
    EXPECT_EQ(controls().connections, connections);
  });
}

TEST_F(OnDoubleTest, AbortFreesALaneThatASilentPeerHolds) {
  onEachMember([&](Member &self) {
    if (self.rank != 6)
      return;
    // The world's communicator is stuck behind another's.
    GroupCall stuck{CollectiveKind::Broadcast, 0, 4, self.at(0), cell};
    Message behind{1, self.at(1), cell};
    self.transport->enqueue({{}, {}, {&stuck, 1}}, patient);
    EXPECT_THAT([&] { self.run({{}, {&behind, 1}, {}}, 0.1); },
                ThrowsMessage<Error>(HasSubstr("timed out after 0.1 s")));
    self.transport->abort();
    drain(*self.backend.device, Lane::Wire);
  });
}

TEST_F(OnDoubleTest, ALaneBehindASilentPeerTimesOutBeforeItFills) {
  onEachMember([&](Member &self) {
    if (self.rank != 1)
      return;
    Device &device = *self.backend.device;
    Message message{4, self.at(0), cell};
    self.transport->enqueue({{&message, 1}, {}, {}}, patient);
    auto sent = device.createEvent(false);
    device.record(Lane::Wire, *sent);
    auto queueRounds = [&] {
      for (size_t round = 0; round <= fake::streamCapacity; ++round)
        device.follow(Lane::Unpack, *sent, {0.05, {}});
    };
    EXPECT_THAT(queueRounds, ThrowsMessage<Error>(HasSubstr("timed out")));
  });
}

TEST_F(OnDoubleTest, AnAsynchronousErrorEndsTheWait) {
  onEachMember([&](Member &self) {
    if (self.rank != 1)
      return;
    controls().fault = fake::Fault::LinkDown;
    Message message{4, self.at(0), cell};
    EXPECT_THAT([&] { self.run({{&message, 1}, {}, {}}); },
                ThrowsMessage<Error>(HasSubstr("NCCL failed: remote error")));
  });
}

TEST_F(OnDoubleTest, MeetingEndsWhenARankNeverComes) {
  WaitPolicy brief{0.05, {}};
  EXPECT_THAT([&] { Member(4, store, 4, brief); },
              ThrowsMessage<Error>(HasSubstr("rank 1 to start NCCL")));
  EXPECT_THAT([&] { Member(1, store, 1, brief); },
              ThrowsMessage<Error>(HasSubstr("NCCL to reach its peers")));
}

TEST_F(OnDoubleTest, TheDoubleRefusesTwoRanksOnOneGpu) {
  std::vector<std::jthread> threads;
  threads.reserve(members.size());
  for (Rank rank : members)
    threads.emplace_back([&, rank] {
      EXPECT_THAT([&] { Member(rank, store, rank / 4); },
                  ThrowsMessage<Error>(HasSubstr("invalid usage")));
    });
}

TEST_F(OnDoubleTest, TheDoubleRefusesSizesThatDisagree) {
  onEachMember([&](Member &self) {
    Message send{4, self.at(0), cell}, receive{1, self.at(0), cell - 1};
    if (self.rank == 1) {
      EXPECT_THAT([&] { self.run({{&send, 1}, {}, {}}); },
                  ThrowsMessage<Error>(HasSubstr("invalid usage")));
    } else if (self.rank == 4) {
      EXPECT_THROW(self.run({{}, {&receive, 1}, {}}, 0.1), Error);
    }
  });
}

// Only the last block runs, so only its pages are touched.
TEST(KernelBodyTest, CountsPastFourBillionElements) {
  constexpr int64_t rows = 65537, cols = 65536, bytes = rows * cols;
  auto *memory = static_cast<std::byte *>(
      mmap(nullptr, 2 * bytes + 1, PROT_READ | PROT_WRITE,
           MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  ASSERT_NE(memory, MAP_FAILED);
  for (int misalignment : {0, 1}) {
    Copy copy{.shape = {1, rows, cols},
              .source = {0, 0, {0, cols, 1}},
              .target = {0, bytes + misalignment, {0, cols, 1}}};
    int64_t tile = cuda::tileElements(copy), firstTile = 0;
    std::fill_n(memory + bytes - tile, tile, std::byte(7 + misalignment));
    for (int thread = 0; thread < cuda::blockThreads; ++thread)
      cuda::runCopyThread({&copy, &firstTile, nullptr, &memory, 1},
                          bytes / tile - 1, thread);
    std::byte *end = memory + copy.target.offset + bytes;
    EXPECT_EQ(Bytes(end - tile, end), filled(tile, 7 + misalignment));
  }
  munmap(memory, 2 * bytes + 1);
}

TEST(WavesTest, BothEndsAgreeAndGroupsStayBounded) {
  constexpr Rank size = 300;
  std::vector<Rank> world(size);
  std::iota(world.begin(), world.end(), 0);
  // By sender, receiver and size; a send adds its wave, a receive removes it.
  std::vector<int> balance(size * size * 2);
  for (Rank rank : world) {
    std::vector<Message> messages;
    for (int64_t bytes : {1, 2})
      for (Rank peer : world)
        if (peer != rank)
          messages.push_back({peer, nullptr, bytes});
    cuda::WaveSorter sorter(world, rank);
    int number = 0;
    for (auto wave : sorter.sort({messages, messages, {}})) {
      ++number;
      ASSERT_LE(wave.size(), 2 * cuda::peersPerWave);
      for (const cuda::Posting &posting : wave) {
        Rank peer = posting.message->peer;
        int pair = posting.sending ? rank * size + peer : peer * size + rank;
        balance[pair * 2 + posting.message->bytes - 1] +=
            posting.sending ? number : -number;
      }
    }
    ASSERT_EQ(number, 6);
  }
  EXPECT_EQ(std::ranges::count(balance, 0), std::ssize(balance));
}

} // namespace
} // namespace reshard::test
