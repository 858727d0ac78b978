#include "runtime/cuda/NcclTransport.h"

#include "runtime/cuda/Communicators.h"
#include "runtime/cuda/Waves.h"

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
  void issueWave(std::span<const Posting> wave, const WaitPolicy &policy);
  void issue(const GroupCall &call, const WaitPolicy &policy);

  std::shared_ptr<CudaDevice> device;
  Rank rank;
  /// For warming up. It outlives the communicators, whose kernels may be stuck.
  std::unique_ptr<Memory> scratch;
  Communicators communicators;
  /// Of all members; it carries the messages.
  const Communicator *world = nullptr;
  /// Null for a group in which this rank has no peer.
  std::vector<const Communicator *> groups;
  std::optional<WaveSorter> sorter;
  /// Those of the current wave, for a timeout to name.
  std::vector<Rank> peers;
};

NcclTransport::NcclTransport(std::shared_ptr<CudaDevice> gpu,
                             const TransportSetup &setup)
    : device(std::move(gpu)), rank(setup.rank),
      communicators(device->context()) {
  Context::Scope scope(device->context());
  world = &communicators.join(setup, "nccl/world", setup.members);
  sorter.emplace(world->members, rank);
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
  std::vector<GroupCall> calls;
  for (Id group = 0; group < std::ssize(groups); ++group)
    for (auto kind : {CollectiveKind::Broadcast, CollectiveKind::AllGather})
      if (groups[group])
        calls.push_back({kind, group, groups[group]->members.front(),
                         scratch->data(), bytes});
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
  for (std::span<const Posting> wave : sorter->sort(step))
    issueWave(wave, policy);
  for (const GroupCall &call : step.collectives)
    issue(call, policy);
}

void NcclTransport::issueWave(std::span<const Posting> wave,
                              const WaitPolicy &policy) {
  peers.clear();
  for (const Posting &posting : wave)
    peers.push_back(posting.message->peer);
  std::ranges::sort(peers);
  peers.erase(std::ranges::unique(peers).begin(), peers.end());

  // Nothing may throw inside the group: torch's NCCL calls would fall into it.
  cudaStream_t stream = device->stream(Lane::Wire);
  world->check(ncclGroupStart());
  ncclResult_t status = ncclSuccess;
  for (const Posting &posting : wave) {
    auto [peer, data, bytes] = *posting.message;
    int index = posting.peerIndex;
    status =
        posting.sending
            ? ncclSend(data, bytes, ncclUint8, index, world->handle, stream)
            : ncclRecv(data, bytes, ncclUint8, index, world->handle, stream);
    if (status != ncclSuccess && status != ncclInProgress)
      break;
  }
  ncclResult_t ended = ncclGroupEnd();
  world->check(status);
  world->check(ended);
  world->settle(policy, peers);
}

// Each goes alone: NCCL reorders a group, which all members must then share.
void NcclTransport::issue(const GroupCall &call, const WaitPolicy &policy) {
  const Communicator *comm = groups[call.group];
  if (!comm)
    return;
  cudaStream_t stream = device->stream(Lane::Wire);
  if (call.kind == CollectiveKind::Broadcast)
    comm->check(ncclBroadcast(call.data, call.data, call.bytes, ncclUint8,
                              comm->indexOf(call.root), comm->handle, stream));
  else
    comm->check(ncclAllGather(call.data + comm->indexOf(rank) * call.bytes,
                              call.data, call.bytes, ncclUint8, comm->handle,
                              stream));
  comm->settle(policy);
}

} // namespace

std::unique_ptr<Transport> connectNccl(std::shared_ptr<CudaDevice> device,
                                       const TransportSetup &setup) {
  return std::make_unique<NcclTransport>(std::move(device), setup);
}

} // namespace reshard::cuda
