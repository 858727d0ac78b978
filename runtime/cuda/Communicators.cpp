#include "runtime/cuda/Communicators.h"

namespace reshard::cuda {

namespace {

/// The first member makes the id, and the others wait for it in the store.
ncclUniqueId shareId(const Communicator &comm, const TransportSetup &setup,
                     const std::string &key) {
  ncclUniqueId id{};
  Rank first = comm.members.front();
  if (setup.rank == first) {
    comm.check(ncclGetUniqueId(&id));
    setup.store.set(key, {id.internal, sizeof id.internal});
    return id;
  }
  std::optional<std::string> value;
  pollUntil(setup.policy, concat("rank ", first, " to start NCCL"),
            [&] { return (value = setup.store.get(key)).has_value(); },
            {&first, 1});
  value->copy(id.internal, sizeof id.internal);
  return id;
}

} // namespace

int Communicator::indexOf(Rank rank) const {
  return std::ranges::lower_bound(members, rank) - members.begin();
}

void Communicator::check(ncclResult_t status) const {
  if (status == ncclSuccess || status == ncclInProgress)
    return;
  succeeded(cudaPeekAtLastError());
  bool misuse = status == ncclInvalidUsage || status == ncclInvalidArgument;
  std::string_view detail = ncclGetLastError(handle);
  throw Error(misuse ? ErrorKind::Binding : ErrorKind::Peer,
              concat("NCCL failed: ", ncclGetErrorString(status),
                     detail.empty() ? "" : "; ", detail));
}

bool Communicator::isReady() const {
  ncclResult_t state = ncclSuccess;
  check(ncclCommGetAsyncError(handle, &state));
  check(state);
  return state == ncclSuccess;
}

void Communicator::settle(const WaitPolicy &policy, Ranks peers) const {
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
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  comm.check(ncclCommInitRankConfig(&comm.handle, members.size(), id,
                                    comm.indexOf(setup.rank), &config));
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

void Communicators::abort() noexcept {
  if (all.empty())
    return;
  Context::Scope scope(context);
  // One abort alone would wait for kernels that are queued behind another
  // communicator's. In a group, all are told to stop before any is awaited.
  ncclGroupStart();
  for (const Communicator &comm : all)
    if (comm.handle)
      ncclCommAbort(comm.handle);
  ncclGroupEnd();
  succeeded(cudaPeekAtLastError());
  all.clear();
}

} // namespace reshard::cuda
