// How bytes travel between ranks.

#ifndef RESHARD_RUNTIME_CORE_TRANSPORT_H
#define RESHARD_RUNTIME_CORE_TRANSPORT_H

#include "runtime/core/Device.h"
#include "runtime/core/Store.h"
#include "runtime/plan/Plan.h"

namespace reshard {

/// Never empty. Messages between two ranks match in the order listed, and both
/// ends give the same size. Only with TransportSetup::overlapsLinks can the
/// peer be this rank itself.
struct Message {
  Rank peer = 0;
  std::byte *data = nullptr;
  int64_t bytes = 0;
};

/// An in-place collective on staging, as Collective describes it. `data` is
/// the start of the whole range, and `bytes` one member's part of a gather.
struct GroupCall {
  CollectiveKind kind = CollectiveKind::Broadcast;
  /// An index into TransportSetup::groups.
  Id group = noId;
  /// A rank of the world.
  Rank root = 0;
  std::byte *data = nullptr;
  int64_t bytes = 0;
};

/// This rank's part of a Step. All sends and receives must be able to progress
/// together; the collectives follow, in order. Ranks with no part in a step
/// never see it.
struct WireStep {
  std::span<const Message> sends;
  std::span<const Message> receives;
  std::span<const GroupCall> collectives;
  /// Some rank may have more than peersPerNcclGroup peers in it.
  bool manyPeers = true;
};

/// Visits each message that `rank` sends to itself, with where it arrives.
template <typename Visit>
void forEachOwnMessage(const WireStep &step, Rank rank, Visit visit) {
  auto target = step.receives.begin();
  for (const Message &message : step.sends)
    if (message.peer == rank) {
      target =
          std::ranges::find(target, step.receives.end(), rank, &Message::peer);
      visit(message, target++->data);
    }
}

/// The destructor is local: it waits for no peer.
class Transport {
public:
  virtual ~Transport() = default;

  /// Whether a message to `peer` may start outside staging. Any message may
  /// be received outside it.
  virtual bool sendsInPlace(Rank peer) const = 0;

  /// Opens every connection that runs will use. All members call it, and one's
  /// `sendsTo` has another exactly when that one's `receivesFrom` has it.
  virtual void warmUp(Ranks sendsTo, Ranks receivesFrom,
                      const WaitPolicy &policy) = 0;

  /// Enqueues a step on the device's Wire lane. The spans stay valid until the
  /// step has finished or abort has returned.
  virtual void enqueue(const WireStep &step, const WaitPolicy &policy) = 0;

  /// Throws if enqueued work has failed. The executor calls it while it waits.
  virtual void check() = 0;

  /// Gives up all enqueued work, so that the Wire lane drains without any
  /// peer's help. Only the destructor is called afterwards.
  virtual void abort() noexcept = 0;
};

/// References stay valid for the life of the transport.
struct TransportSetup {
  /// For keys of the transport's own: they are private to this binding.
  Store &store;
  /// What `store` puts before each key, for a library that needs the store
  /// underneath.
  std::string keyPrefix;
  Rank rank = 0;
  /// The ranks that join, ascending; one process of each.
  std::vector<Rank> members;
  /// By rank: equal numbers for ranks that can share memory, -1 if absent.
  std::vector<int32_t> hosts;
  /// The members of each of the plan's groups; empty for one that no run uses.
  std::vector<std::vector<Rank>> groups;
  /// From Device::allocateShared. Null on a rank that has none.
  Memory *staging = nullptr;
  /// For the waits of setting up.
  const WaitPolicy &policy;
  /// The plan counts on messages within a host and between hosts travelling at
  /// the same time.
  bool overlapsLinks = false;
};

/// Called by all members at once, and only if some rank has bytes to send.
using TransportFactory =
    std::function<std::unique_ptr<Transport>(const TransportSetup &)>;

/// Something on which the processes that join a transport must agree, such as
/// a library's version. They compare it before any of them connects.
struct TransportSetting {
  std::string name;
  std::string value;
  /// Only the processes of one host must agree.
  bool perHost = false;
};

/// The two halves of a back end. Transports enqueue on `device`.
struct Backend {
  std::shared_ptr<Device> device;
  TransportFactory connect;
  std::vector<TransportSetting> settings;
};

} // namespace reshard

#endif // RESHARD_RUNTIME_CORE_TRANSPORT_H
