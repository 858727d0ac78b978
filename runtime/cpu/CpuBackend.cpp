#include "runtime/cpu/CpuBackend.h"

#include "runtime/cpu/CpuDevice.h"
#include "runtime/cpu/HostLink.h"

#include <cstring>

namespace reshard {
namespace {

bool spansHosts(const TransportSetup &setup) {
  return std::ranges::any_of(setup.members, [&](Rank member) {
    return setup.hosts[member] != setup.hosts[setup.rank];
  });
}

/// Steps run on the device's wire thread, as plain messages: through shared
/// memory within a host, and through the network between hosts.
class CpuTransport final : public Transport {
public:
  CpuTransport(std::shared_ptr<CpuDevice> device, const TransportSetup &setup,
               const NetworkFactory &connect);
  ~CpuTransport() override { abort(); }

  bool sendsInPlace(Rank peer) const override { return !isNear(peer); }
  // Both links are fully connected once they are made.
  void warmUp(Ranks, Ranks, const WaitPolicy &) override {}
  void enqueue(const WireStep &step, const WaitPolicy &) override {
    device->wire.push([this, step] { perform(step); });
  }
  // The wire thread's errors come out of the device's waits.
  void check() override {}
  void abort() noexcept override;

private:
  struct Traffic {
    std::vector<Message> sends;
    std::vector<Message> receives;
  };
  /// A group's members, by host.
  using Hosts = std::map<int32_t, std::vector<Rank>>;

  bool isNear(Rank peer) const { return hosts[peer] == hosts[rank]; }
  void send(const Message &message) {
    (isNear(message.peer) ? near : far).sends.push_back(message);
  }
  void receive(const Message &message) {
    (isNear(message.peer) ? near : far).receives.push_back(message);
  }
  void flush();
  void spread(const Hosts &group, size_t turn, Message from, bool forwarding);
  void perform(const GroupCall &call);
  void perform(const WireStep &step);

  std::shared_ptr<CpuDevice> device;
  const Rank rank;
  const std::vector<int32_t> hosts;
  const std::vector<std::vector<Rank>> groups;
  std::vector<Hosts> groupHosts;
  std::atomic<bool> aborted = false;
  /// For the wire thread. The executor's thread waits for it, keeps the
  /// deadline and aborts it.
  const WaitPolicy policy;
  HostLink link;
  std::unique_ptr<Network> network;
  Traffic near;
  Traffic far;
};

CpuTransport::CpuTransport(std::shared_ptr<CpuDevice> device,
                           const TransportSetup &setup,
                           const NetworkFactory &connect)
    : device(std::move(device)), rank(setup.rank), hosts(setup.hosts),
      groups(setup.groups), groupHosts(groups.size()),
      policy{INFINITY,
             [this] {
               if (aborted)
                 throw Error(ErrorKind::Peer, "the transport was aborted");
             }},
      link(setup) {
  for (size_t group = 0; group < groups.size(); ++group)
    if (contains(groups[group], rank))
      for (Rank member : groups[group])
        groupHosts[group][hosts[member]].push_back(member);
  if (spansHosts(setup))
    network = connect(setup);
}

void CpuTransport::abort() noexcept {
  aborted = true;
  device->wire.settle();
  network.reset();
}

void CpuTransport::flush() {
  policy.interrupt();
  bool crosses = !far.sends.empty() || !far.receives.empty();
  if (crosses)
    network->post(far.sends, far.receives);
  link.exchange(near.sends, near.receives, policy);
  if (crosses)
    network->wait(policy);
  for (Traffic *traffic : {&near, &far}) {
    traffic->sends.clear();
    traffic->receives.clear();
  }
}

/// Half of a broadcast by `from.peer`. First it reaches its own host and one
/// gateway on each other host, which is then `forwarding` it to its mates.
/// `turn` picks the gateways, so that those of a gather differ.
void CpuTransport::spread(const Hosts &group, size_t turn, Message from,
                          bool forwarding) {
  auto gatewayOf = [&](const std::vector<Rank> &ranks) {
    return contains(ranks, from.peer) ? from.peer : ranks[turn % ranks.size()];
  };
  auto with = [&](Rank peer) { return Message{peer, from.data, from.bytes}; };
  const std::vector<Rank> &mates = group.at(hosts[rank]);
  Rank gateway = gatewayOf(mates);
  if (!forwarding && rank == from.peer) {
    for (const auto &[host, ranks] : group)
      if (host != hosts[rank])
        send(with(gatewayOf(ranks)));
  } else if (!forwarding && rank == gateway) {
    receive(from);
  }
  if (forwarding == (gateway == from.peer))
    return;
  if (rank != gateway)
    return receive(with(gateway));
  for (Rank mate : mates)
    if (mate != rank)
      send(with(mate));
}

void CpuTransport::perform(const GroupCall &call) {
  const Hosts &group = groupHosts[call.group];
  const std::vector<Rank> &members = groups[call.group];
  for (bool forwarding : {false, true}) {
    if (call.kind == CollectiveKind::Broadcast)
      spread(group, call.root, {call.root, call.data, call.bytes}, forwarding);
    else
      for (size_t i = 0; i < members.size(); ++i)
        spread(group, i, {members[i], call.data + i * call.bytes, call.bytes},
               forwarding);
    flush();
  }
}

void CpuTransport::perform(const WireStep &step) {
  forEachOwnMessage(step, rank, [](const Message &sent, std::byte *target) {
    std::memcpy(target, sent.data, sent.bytes);
  });
  for (const Message &message : step.sends)
    if (message.peer != rank)
      send(message);
  for (const Message &message : step.receives)
    if (message.peer != rank)
      receive(message);
  flush();
  for (const GroupCall &call : step.collectives)
    perform(call);
}

} // namespace

std::shared_ptr<Device> makeCpuDevice(int threads) {
  return std::make_shared<CpuDevice>(threads);
}

Backend makeCpuBackend(int threads, NetworkFactory network) {
  auto device = std::make_shared<CpuDevice>(threads);
  return {device,
          [device, network = std::move(network)](const TransportSetup &setup) {
            // Before any rank starts to open another's shared memory.
            if (!network && spansHosts(setup))
              throw Error(ErrorKind::Binding,
                          "the ranks cannot all share memory, and the CPU back "
                          "end was given no network");
            return std::make_unique<CpuTransport>(device, setup, network);
          }};
}

} // namespace reshard
