#include "runtime/cuda/NcclTransport.h"

#include "runtime/cuda/Communicators.h"

namespace reshard::cuda {

namespace {

/// The most peers that a rank sends to, or receives from, in one NCCL group.
constexpr int peersPerGroup = 128;

/// Both ends of a message work out the same wave for it, and every rank issues
/// one NCCL group per wave in ascending order, so groups cannot deadlock.
///
/// A wave has at most one message for each peer and direction. NCCL 2.28 can
/// hang on more, because ranks then batch them in different ways.
struct Wave {
  /// How many messages of the step went the same way before.
  int repeat = 0;
  /// The distance from sender to receiver, in units of peersPerGroup.
  int band = 0;

  auto operator<=>(const Wave &) const = default;
};

struct Posting {
  Wave wave;
  bool sending = false;
  const Message *message = nullptr;
};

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
  void addPostings(std::span<const Message> messages, bool sending);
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

  // Kept between steps, so that they stop allocating.
  std::vector<Posting> postings;
  std::vector<int> repeats;
  std::vector<Rank> peers;
};

NcclTransport::NcclTransport(std::shared_ptr<CudaDevice> gpu,
                             const TransportSetup &setup)
    : device(std::move(gpu)), rank(setup.rank),
      communicators(device->context()) {
  Context::Scope scope(device->context());
  world = &communicators.join(setup, "nccl/world", setup.members);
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
  postings.clear();
  addPostings(step.sends, true);
  addPostings(step.receives, false);
  std::ranges::sort(postings, {}, &Posting::wave);
  for (auto first = postings.begin(); first != postings.end();) {
    auto end = std::ranges::upper_bound(first, postings.end(), first->wave, {},
                                        &Posting::wave);
    issueWave({first, end}, policy);
    first = end;
  }
  for (const GroupCall &call : step.collectives)
    issue(call, policy);
}

void NcclTransport::addPostings(std::span<const Message> messages,
                                bool sending) {
  int size = world->members.size(), self = world->indexOf(rank);
  repeats.assign(size, 0);
  for (const Message &message : messages) {
    int peer = world->indexOf(message.peer);
    int distance = ((sending ? peer - self : self - peer) + size) % size;
    postings.push_back(
        {{repeats[peer]++, distance / peersPerGroup}, sending, &message});
  }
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
    int index = world->indexOf(peer);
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
