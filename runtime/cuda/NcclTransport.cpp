#include "runtime/cuda/NcclTransport.h"

#include "runtime/cuda/Communicators.h"
#include "runtime/cuda/NcclGroups.h"

namespace reshard::cuda {

namespace {

class NcclTransport final : public Transport {
public:
  NcclTransport(std::shared_ptr<CudaDevice> device,
                const TransportSetup &setup);

  bool sendsInPlace(Rank) const override { return true; }
  void warmUp(Ranks sendsTo, Ranks receivesFrom,
              const WaitPolicy &policy) override;
  void enqueue(const WireStep &step, const WaitPolicy &policy) override;
  void check() override { communicators.check(); }
  void abort() noexcept override { communicators.abort(); }

private:
  void issue(NcclGroup calls, const WaitPolicy &policy);
  void issue(const GroupCall &call, const WaitPolicy &policy);

  std::shared_ptr<CudaDevice> device;
  Rank rank;
  std::vector<Rank> mates;
  /// For warming up. It outlives the communicators, whose kernels may be stuck.
  std::unique_ptr<Memory> scratch;
  Communicators communicators;
  /// Of all members, for messages between hosts.
  const Communicator *world = nullptr;
  /// For messages within this host. NCCL would give those of `world` no more
  /// channels than the network's. Null if the rank is alone here, or if both
  /// kinds of message must share an NCCL group to overlap.
  const Communicator *host = nullptr;
  /// Null for a group in which this rank has no peer.
  std::vector<const Communicator *> groups;
  std::optional<NcclGrouper> grouper;
  /// Those of the current NCCL group, for a timeout to name.
  std::vector<Rank> peers;
};

std::vector<Rank> hostMatesIn(const TransportSetup &setup) {
  std::vector<Rank> mates;
  for (Rank member : setup.members)
    if (setup.hosts[member] == setup.hosts[setup.rank])
      mates.push_back(member);
  return mates;
}

NcclTransport::NcclTransport(std::shared_ptr<CudaDevice> gpu,
                             const TransportSetup &setup)
    : device(std::move(gpu)), rank(setup.rank), mates(hostMatesIn(setup)),
      communicators(device->context()) {
  Context::Scope scope(device->context());
  world = &communicators.join(setup, "nccl/world", setup.members);
  if (mates.size() > 1 && !setup.overlapsLinks)
    host = &communicators.join(setup, concat("nccl/host/", mates[0]), mates);
  grouper.emplace(world->members, mates, rank, setup.overlapsLinks);
  for (const std::vector<Rank> &members : setup.groups) {
    bool hasPeer =
        members.size() > 1 && std::ranges::binary_search(members, rank);
    std::string key = concat("nccl/", groups.size());
    groups.push_back(hasPeer ? &communicators.join(setup, key, members)
                             : nullptr);
  }
}

void NcclTransport::warmUp(Ranks sendsTo, Ranks receivesFrom,
                           const WaitPolicy &policy) {
  constexpr int64_t bytes = streamAlignment;
  scratch = device->allocate(bytes * world->members.size());
  auto placeOf = [&](Rank peer) {
    return scratch->data() + bytes * world->indexOf(peer);
  };
  std::vector<Message> sends, receives;
  for (Rank peer : sendsTo)
    sends.push_back({peer, placeOf(rank), bytes});
  for (Rank peer : receivesFrom)
    receives.push_back({peer, placeOf(peer), bytes});
  // A broadcast connects the ring that large all-gathers use too. A tiny
  // all-gather would connect the many peers of PAT instead, and keep them.
  std::vector<GroupCall> calls;
  for (Id group = 0; group < std::ssize(groups); ++group)
    if (groups[group])
      calls.push_back({CollectiveKind::Broadcast, group,
                       groups[group]->members.front(), scratch->data(), bytes});
  enqueue({sends, receives, calls}, policy);

  std::unique_ptr<Event> done = device->createEvent(false);
  device->record(Lane::Wire, *done);
  device->wait(*done, {policy.seconds, [&] {
                         check();
                         if (policy.interrupt)
                           policy.interrupt();
                       }});
}

void NcclTransport::enqueue(const WireStep &step, const WaitPolicy &policy) {
  Context::Scope scope(device->context());
  forEachOwnMessage(step, rank, [&](const Message &sent, std::byte *target) {
    device->copy(Lane::Wire, target, sent.data, sent.bytes);
  });
  for (NcclGroup calls : grouper->group(step))
    issue(calls, policy);
  for (const GroupCall &call : step.collectives)
    issue(call, policy);
}

void NcclTransport::issue(NcclGroup calls, const WaitPolicy &policy) {
  const Communicator *comm = calls.front().key.local ? host : world;
  peers.clear();
  for (const NcclCall &call : calls)
    peers.push_back(call.message->peer);
  std::ranges::sort(peers);
  peers.erase(std::ranges::unique(peers).begin(), peers.end());

  // Nothing may throw inside the group: torch's NCCL calls would fall into it.
  cudaStream_t stream = device->stream(Lane::Wire);
  comm->check(nccl().ncclGroupStart());
  ncclResult_t status = ncclSuccess;
  for (const NcclCall &call : calls) {
    auto [peer, data, bytes] = *call.message;
    int index = comm->indexOf(peer);
    status = call.sending ? nccl().ncclSend(data, bytes, ncclUint8, index,
                                            comm->handle, stream)
                          : nccl().ncclRecv(data, bytes, ncclUint8, index,
                                            comm->handle, stream);
    if (status != ncclSuccess && status != ncclInProgress)
      break;
  }
  ncclResult_t ended = nccl().ncclGroupEnd();
  comm->check(status);
  comm->check(ended);
  comm->settle(policy, peers);
}

// Each goes alone: NCCL reorders a group, which all members must then share.
void NcclTransport::issue(const GroupCall &call, const WaitPolicy &policy) {
  const Communicator *comm = groups[call.group];
  if (!comm)
    return;
  cudaStream_t stream = device->stream(Lane::Wire);
  if (call.kind == CollectiveKind::Broadcast)
    comm->check(nccl().ncclBroadcast(call.data, call.data, call.bytes,
                                     ncclUint8, comm->indexOf(call.root),
                                     comm->handle, stream));
  else
    comm->check(nccl().ncclAllGather(
        call.data + comm->indexOf(rank) * call.bytes, call.data, call.bytes,
        ncclUint8, comm->handle, stream));
  comm->settle(policy);
}

} // namespace

std::unique_ptr<Transport> connectNccl(std::shared_ptr<CudaDevice> device,
                                       const TransportSetup &setup) {
  return std::make_unique<NcclTransport>(std::move(device), setup);
}

} // namespace reshard::cuda
