// The double's NCCL: non-blocking communicators whose ranks share a file.
//
// Like the real one, it matches transfers to a peer in the order issued, holds
// a stream until the other end takes part, queues a group only some time after
// ncclGroupEnd, and connects on first use. Where the real one would hang or
// corrupt memory on a mismatch, this reports ncclInvalidUsage.

#include "test/cuda/double/Double.h"
#include "test/cuda/double/Memory.h"
#include "test/cuda/double/Scheduler.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <nccl.h>
#include <set>
#include <sys/mman.h>
#include <unistd.h>
#include <utility>
#include <vector>

namespace reshard::fake {
namespace {

constexpr int maxRanks = 64;
/// Groups of about twice this size are known to hang NCCL 2.28.
constexpr size_t maxGroupCalls = 1024;
constexpr off_t maxMessageBytes = off_t{1} << 33;

enum class Call : uint8_t { Send, Receive, Broadcast, AllGather };

/// One direction between two ranks. Its message lies further on in the file.
struct Channel {
  std::atomic<bool> senderSeen, receiverSeen;
  std::atomic<int64_t> expected, written;
  /// What the receiver expects.
  size_t bytes;
  int64_t signature;
};

struct Shared {
  /// Each rank's device, plus one.
  std::atomic<int> devices[maxRanks];
  /// Collectives have channels of their own.
  Channel channels[2][maxRanks][maxRanks];
};

struct Communicator {
  ~Communicator() {
    munmap(shared, sizeof(Shared));
    close(file);
  }

  void reject(const std::string &why) {
    std::fprintf(stderr, "test double: rank %d: %s\n", rank, why.c_str());
    state = ncclInvalidUsage;
  }

  int file = -1;
  Shared *shared = nullptr;
  int rank = 0;
  int size = 0;
  int device = 0;
  ncclResult_t state = ncclInProgress;
  bool aborted = false;
  /// While in progress: returns true once it has done its work.
  Operation job;
};

struct Request {
  Call call;
  std::shared_ptr<Communicator> comm;
  const void *source;
  void *target;
  size_t bytes;
  /// Or the root.
  int peer;
  cudaStream_t stream;
};

struct Transfer {
  bool sending;
  bool collective;
  int peer;
  const void *address;
  size_t bytes;
  /// Which collective it is part of.
  int64_t signature = 0;
  bool posted = false;

  int64_t indexIn(const Communicator &comm) const {
    int from = sending ? comm.rank : peer, to = sending ? peer : comm.rank;
    return (int64_t{collective} * maxRanks + from) * maxRanks + to;
  }
  Channel &channelIn(const Communicator &comm) const {
    return (&comm.shared->channels[0][0][0])[indexIn(comm)];
  }
};

thread_local int groupDepth = 0;
thread_local std::vector<Request> group;
thread_local std::vector<std::weak_ptr<Communicator>> aborting;

std::map<ncclComm_t, std::shared_ptr<Communicator>> &communicators() {
  static auto *instance =
      new std::map<ncclComm_t, std::shared_ptr<Communicator>>;
  return *instance;
}

/// Returns true once the transfer is complete.
bool advance(Communicator &comm, Transfer &transfer) {
  Channel &channel = transfer.channelIn(comm);
  if (!transfer.sending && !std::exchange(transfer.posted, true)) {
    channel.bytes = transfer.bytes;
    channel.signature = transfer.signature;
    ++channel.expected;
  }
  if ((channel.expected > channel.written) != transfer.sending)
    return false;
  std::byte *bytes = reach(transfer.address, transfer.bytes);
  off_t place = (transfer.indexIn(comm) + 1) * maxMessageBytes;
  ssize_t moved = 0;
  if (!bytes)
    comm.reject("a transfer leaves device memory");
  else if (!transfer.sending)
    moved = pread(comm.file, bytes, transfer.bytes, place);
  else if (channel.bytes != transfer.bytes)
    comm.reject("a send of " + std::to_string(transfer.bytes) +
                " bytes meets a receive of " + std::to_string(channel.bytes));
  else if (channel.signature != transfer.signature)
    comm.reject("ranks issue different collectives");
  else
    moved = pwrite(comm.file, bytes, transfer.bytes, place);
  bool complete = moved == static_cast<ssize_t>(transfer.bytes);
  if (complete && transfer.sending)
    ++channel.written;
  return complete;
}

/// One NCCL kernel: its transfers advance together.
struct Kernel {
  std::shared_ptr<Communicator> comm;
  cudaStream_t stream;
  std::vector<Transfer> transfers;

  bool operator()() {
    if (controls().fault == Fault::LinkDown)
      comm->state = ncclRemoteError;
    if (comm->aborted || (comm->state != ncclSuccess && !comm->job))
      return comm->aborted;
    for (auto at = transfers.begin(); at != transfers.end();)
      at = advance(*comm, *at) ? transfers.erase(at) : at + 1;
    return transfers.empty();
  }
};

Kernel collectiveKernel(const Request &request) {
  const Communicator &comm = *request.comm;
  Kernel kernel{request.comm, request.stream, {}};
  bool gather = request.call == Call::AllGather;
  int64_t signature = gather ? -1 : request.peer + 1;
  for (int peer = 0; peer < comm.size; ++peer) {
    if (peer == comm.rank)
      continue;
    const std::byte *target = static_cast<std::byte *>(request.target) +
                              (gather ? peer * request.bytes : 0);
    if (gather || request.peer == comm.rank)
      kernel.transfers.push_back(
          {true, true, peer, request.source, request.bytes, signature});
    if (gather || request.peer == peer)
      kernel.transfers.push_back(
          {false, true, peer, target, request.bytes, signature});
  }
  return kernel;
}

void swapTwoSends(std::vector<Transfer> &transfers) {
  auto first = std::ranges::find_if(transfers, &Transfer::sending);
  for (Transfer &other : transfers)
    if (other.sending && other.peer != first->peer)
      return std::swap(first->peer, other.peer);
}

/// Kernels run one after another, which is the least that NCCL promises.
std::vector<Kernel> kernelsOf(const std::vector<Request> &requests) {
  std::vector<Kernel> kernels;
  std::map<Communicator *, size_t> pointToPoint;
  for (const Request &request : requests) {
    bool sending = request.call == Call::Send;
    if (!sending && request.call != Call::Receive) {
      kernels.push_back(collectiveKernel(request));
      continue;
    }
    auto [at, fresh] = pointToPoint.emplace(request.comm.get(), kernels.size());
    if (fresh)
      kernels.push_back({request.comm, request.stream, {}});
    kernels[at->second].transfers.push_back(
        {sending, false, request.peer,
         sending ? request.source : request.target, request.bytes});
  }
  if (controls().fault == Fault::SwapSends)
    for (Kernel &kernel : kernels)
      swapTwoSends(kernel.transfers);
  return kernels;
}

/// The first use of a peer holds up the host until that peer uses it too.
bool connect(const std::vector<Kernel> &kernels) {
  bool connected = true;
  for (const Kernel &kernel : kernels)
    for (const Transfer &transfer : kernel.transfers) {
      // All of a communicator's collectives share one ring.
      Channel &channel =
          transfer.collective
              ? kernel.comm->shared
                    ->channels[1][kernel.comm->rank][kernel.comm->rank]
              : transfer.channelIn(*kernel.comm);
      bool sending = transfer.sending || transfer.collective;
      if (!(sending ? channel.senderSeen : channel.receiverSeen).exchange(true))
        ++controls().connections;
      connected &=
          transfer.collective || (channel.senderSeen && channel.receiverSeen);
    }
  return connected;
}

ncclResult_t endGroup() {
  std::vector<Request> requests = std::exchange(group, {});
  if (requests.empty())
    return ncclSuccess;
  if (requests.size() > maxGroupCalls)
    return ncclInvalidUsage;
  Scheduler &scheduler = Scheduler::current();
  auto kernels = std::make_shared<std::vector<Kernel>>(kernelsOf(requests));
  connect(*kernels);
  auto delay = std::make_shared<uint32_t>(scheduler.draw(3));
  for (const Request &request : requests) {
    request.comm->state = ncclInProgress;
    request.comm->job = [kernels, delay, &scheduler] {
      if (*delay > 0)
        --*delay;
      if (*delay > 0 || !connect(*kernels))
        return false;
      for (Kernel &kernel : std::exchange(*kernels, {}))
        scheduler.enqueue(kernel.stream, kernel);
      return true;
    };
  }
  return ncclInProgress;
}

/// An abort returns only when the communicator's kernels have left their
/// streams, which may be never if another's is stuck in front.
void finishAborts(std::unique_lock<std::mutex> &held) {
  for (const auto &comm : std::exchange(aborting, {}))
    Scheduler::current().runUntil(held, [&] { return comm.expired(); });
}

/// Says what is wrong with a request, if anything is.
const char *faultIn(const Request &request, ncclDataType_t type) {
  const Communicator &comm = *request.comm;
  bool collective = request.call >= Call::Broadcast;
  size_t own = request.call == Call::AllGather ? comm.rank * request.bytes : 0;
  if (comm.state != ncclSuccess)
    return "the communicator is not ready";
  if (comm.device != Scheduler::currentDevice())
    return "the communicator belongs to another device";
  if (request.peer < 0 || request.peer >= comm.size)
    return "no such peer";
  if (request.bytes == 0)
    return "an empty message";
  if (!collective && request.peer == comm.rank)
    return "a message to self";
  for (const Request &earlier : group)
    if (earlier.call == request.call && earlier.peer == request.peer)
      return "two messages one way to one peer in a group can hang NCCL 2.28";
  if (type != ncclUint8)
    return "only bytes are modelled";
  if (collective &&
      request.source != static_cast<std::byte *>(request.target) + own)
    return "only in-place collectives are modelled";
  return nullptr;
}

ncclResult_t submit(Request request, ncclDataType_t type, ncclComm_t handle) {
  auto held = Scheduler::lock();
  if (!communicators().contains(handle))
    return ncclInvalidArgument;
  request.comm = communicators()[handle];
  if (const char *why = faultIn(request, type)) {
    std::fprintf(stderr, "test double: %s\n", why);
    return ncclInvalidArgument;
  }
  group.push_back(std::move(request));
  return groupDepth == 0 ? endGroup() : ncclSuccess;
}

bool allHaveJoined(Communicator &comm) {
  std::set<int> devices;
  for (int rank = 0; rank < comm.size; ++rank)
    devices.insert(comm.shared->devices[rank]);
  if (devices.contains(0))
    return false;
  if (std::ssize(devices) < comm.size)
    comm.reject("two ranks of a communicator share a GPU");
  return true;
}

} // namespace
} // namespace reshard::fake

using namespace reshard::fake;

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
  auto file =
      SharedFile::create((2 * maxRanks * maxRanks + 1) * maxMessageBytes);
  *id = {};
  std::memcpy(id->internal, &file, sizeof file);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *handle, int size,
                                    ncclUniqueId id, int rank,
                                    ncclConfig_t *config) {
  auto held = Scheduler::lock();
  if (!config || config->blocking != 0 || size > maxRanks || rank >= size)
    return ncclInvalidArgument;
  SharedFile file;
  std::memcpy(&file, id.internal, sizeof file);
  auto comm = std::make_shared<Communicator>();
  comm->file = file.open();
  if (comm->file < 0)
    return ncclSystemError;
  comm->shared = static_cast<Shared *>(mmap(nullptr, sizeof(Shared),
                                            PROT_READ | PROT_WRITE, MAP_SHARED,
                                            comm->file, 0));
  comm->rank = rank;
  comm->size = size;
  comm->device = Scheduler::currentDevice();
  comm->shared->devices[rank] = comm->device + 1;
  comm->job = [self = comm.get()] { return allHaveJoined(*self); };
  *handle = reinterpret_cast<ncclComm_t>(comm.get());
  communicators()[*handle] = comm;
  ++controls().liveObjects;
  return ncclInProgress;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t handle, ncclResult_t *state) {
  auto held = Scheduler::lock();
  if (!communicators().contains(handle))
    return ncclInvalidArgument;
  Communicator &comm = *communicators()[handle];
  if (comm.job && comm.job()) {
    comm.job = nullptr;
    if (comm.state == ncclInProgress)
      comm.state = ncclSuccess;
  }
  *state = comm.state;
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t handle) {
  auto held = Scheduler::lock();
  auto found = communicators().find(handle);
  if (found == communicators().end())
    return ncclInvalidArgument;
  found->second->aborted = true;
  found->second->job = nullptr;
  aborting.push_back(found->second);
  communicators().erase(found);
  --controls().liveObjects;
  if (groupDepth == 0)
    finishAborts(held);
  return ncclSuccess;
}

ncclResult_t ncclGroupStart() {
  ++groupDepth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  auto held = Scheduler::lock();
  if (groupDepth == 0)
    return ncclInvalidUsage;
  if (--groupDepth > 0)
    return ncclSuccess;
  finishAborts(held);
  return endGroup();
}

ncclResult_t ncclSend(const void *source, size_t count, ncclDataType_t type,
                      int peer, ncclComm_t comm, cudaStream_t stream) {
  return submit({Call::Send, {}, source, nullptr, count, peer, stream}, type,
                comm);
}

ncclResult_t ncclRecv(void *target, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return submit({Call::Receive, {}, nullptr, target, count, peer, stream}, type,
                comm);
}

ncclResult_t ncclBroadcast(const void *source, void *target, size_t count,
                           ncclDataType_t type, int root, ncclComm_t comm,
                           cudaStream_t stream) {
  return submit({Call::Broadcast, {}, source, target, count, root, stream},
                type, comm);
}

ncclResult_t ncclAllGather(const void *source, void *target, size_t count,
                           ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream) {
  return submit({Call::AllGather, {}, source, target, count, 0, stream}, type,
                comm);
}

const char *ncclGetErrorString(ncclResult_t result) {
  return result == ncclRemoteError ? "remote error" : "invalid usage";
}

const char *ncclGetLastError(ncclComm_t) { return ""; }
