#include "runtime/cuda/Communicators.h"

#include "runtime/core/meeting/StoreClient.h"
#include "runtime/cuda/Cleanup.h"
#include "runtime/plan/Channels.h"

namespace reshard::cuda {

namespace {

constexpr std::chrono::seconds abortDeadline{3};

/// A call is usually done within this, and the shortest sleep takes as long.
constexpr std::chrono::microseconds spinTime{100};

NcclConfig configFor(const TransportSetup &setup,
                     const std::vector<Rank> &members) {
  NcclConfig config;
  config.blocking = 0;
  config.nChannelsPerNetPeer =
      setup.overlapsLinks ? channelsPerOverlappingPeer : channelsPerNetworkPeer;
  // Messages never use NVLS. No config turns it off, but this shrinks it.
  if (std::ranges::find(setup.groups, members) == setup.groups.end())
    config.nvlsCTAs = 1;
  return config;
}

/// The first member makes the id, and the others wait for it in the store.
ncclUniqueId shareId(const Communicator &comm, const TransportSetup &setup,
                     const std::string &key) {
  ncclUniqueId id{};
  Rank first = comm.members.front();
  if (setup.rank == first) {
    comm.check(nccl().ncclGetUniqueId(&id));
    setup.store.set(key, {id.internal, sizeof id.internal});
    return id;
  }
  awaitValue(setup.store, key, std::ssize(comm.members), setup.policy,
             concat("rank ", first, " to start NCCL"), {&first, 1})
      .copy(id.internal, sizeof id.internal);
  return id;
}

} // namespace

int Communicator::indexOf(Rank rank) const {
  return std::ranges::lower_bound(members, rank) - members.begin();
}

void Communicator::check(ncclResult_t status) const {
  if (status == ncclSuccess || status == ncclInProgress)
    return;
  runtime().cudaGetLastError();
  bool misuse = status == ncclInvalidUsage || status == ncclInvalidArgument;
  std::string_view detail = nccl().ncclGetLastError(handle);
  throw Error(misuse ? ErrorKind::Binding : ErrorKind::Peer,
              concat("NCCL failed: ", nccl().ncclGetErrorString(status),
                     detail.empty() ? "" : "; ", detail));
}

bool Communicator::isReady() const {
  ncclResult_t state = ncclSuccess;
  check(nccl().ncclCommGetAsyncError(handle, &state));
  check(state);
  return state == ncclSuccess;
}

void Communicator::settle(const WaitPolicy &policy, Ranks peers) const {
  for (Clock::time_point end = Clock::now() + spinTime; Clock::now() < end;
       std::this_thread::yield())
    if (isReady())
      return;
  pollUntil(
      policy, "NCCL to reach its peers", [&] { return isReady(); }, peers);
}

const Communicator &Communicators::join(const TransportSetup &setup,
                                        const std::string &key,
                                        const std::vector<Rank> &members) {
  auto known = std::ranges::find(all, members, &Communicator::members);
  if (known != all.end())
    return *known;

  Communicator &comm = all.emplace_back(Communicator{nullptr, members});
  ncclUniqueId id = shareId(comm, setup, key);
  NcclConfig config = configFor(setup, members);
  comm.check(nccl().ncclCommInitRankConfig(
      &comm.handle, members.size(), id, comm.indexOf(setup.rank),
      reinterpret_cast<ncclConfig_t *>(&config)));
  comm.settle(setup.policy);
  if (setup.rank == members.front())
    setup.store.erase(key);
  return comm;
}

void Communicators::check() const {
  for (const Communicator &comm : all)
    if (comm.handle)
      comm.isReady();
}

// NOLINTNEXTLINE(bugprone-exception-escape): only if the host is out of memory.
void Communicators::abort() noexcept {
  // All at once, since one may wait for kernels that are behind another's.
  std::vector<std::future<void>> aborts;
  for (const Communicator &comm : all)
    if (ncclComm_t handle = comm.handle)
      aborts.push_back(
          startCleanup(context, [handle] { nccl().ncclCommAbort(handle); }));
  Clock::time_point deadline = Clock::now() + abortDeadline;
  for (const std::future<void> &done : aborts)
    done.wait_until(deadline);
  all.clear();
}

} // namespace reshard::cuda
