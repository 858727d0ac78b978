#include "passes/cost/Links.h"

#include "passes/support/Topology.h"
#include "runtime/plan/Channels.h"

#include <bit>

namespace reshard {
namespace {

/// NCCL's tuning takes 1.9 us for a ring's hop within a host and 4 us for one
/// between hosts, beside 10 us for the call. These are shares of the latter.
constexpr double localHopShare = 0.19;
constexpr double networkHopShare = 0.4;

/// A member of a ring passes on this much at a time. Assumed.
constexpr double chunkBytes = 512 << 10;

} // namespace

std::string_view resourceName(Resource resource) {
  constexpr std::array<std::string_view, 5> names{
      "device memory", "link inside the host", "NIC", "PCIe link", "CPU"};
  return names[static_cast<size_t>(resource)];
}

Rank nicOf(const Cluster &cluster, Rank rank) {
  int32_t index = rank % cluster.ranksPerHost;
  int32_t nic = index * cluster.nicsPerHost / cluster.ranksPerHost;
  return rank - index +
         static_cast<Rank>(
             ceilDiv(nic * cluster.ranksPerHost, cluster.nicsPerHost));
}

int64_t countNics(const Cluster &cluster, Ranks ranks) {
  int64_t count = 1;
  for (size_t i = 1; i < ranks.size(); ++i)
    count += nicOf(cluster, ranks[i]) != nicOf(cluster, ranks[i - 1]);
  return count;
}

Links::Links(const Cluster &cluster, int32_t worldSize, bool overlaps)
    : cluster(cluster), overlaps(overlaps && worldSize > cluster.ranksPerHost) {
  for (Rank rank = 0; rank < worldSize; ++rank) {
    nics.push_back(nicOf(cluster, rank));
    firsts.push_back(rank - rank % cluster.ranksPerHost);
  }
}

StageCost Links::blame(size_t link, double seconds) {
  return {seconds,
          link % numKinds < LocalIn ? Resource::Nic : Resource::LocalLink,
          static_cast<Rank>(link / numKinds)};
}

double Links::peerBandwidth(Rank from, Rank to) const {
  if (overlaps)
    return channelsPerOverlappingPeer * channelBandwidth;
  return isRemote(from, to) ? channelsPerNetworkPeer * channelBandwidth
                            : cluster.local.bandwidth;
}

LinkLoad::LinkLoad(const Links &links) : links(&links) {
  size_t pairs = links.numRanks() * links.cluster.ranksPerHost;
  seconds.resize(links.size() + (links.overlaps ? pairs : 0));
}

void LinkLoad::add(Rank from, Rank to, double bytes) {
  links->forEach(from, to, [&](size_t link) { add(link, bytes); });
  size_t width = links->cluster.ranksPerHost;
  if (links->overlaps && from != to && !links->isRemote(from, to))
    seconds[links->size() + from * width + to % width] +=
        bytes / links->peerBandwidth(from, to);
}

void LinkLoad::add(const LinkLoad &other) {
  std::ranges::transform(seconds, other.seconds, seconds.begin(), std::plus());
}

Ring::Ring(const Cluster &cluster, Ranks group)
    : hosts(splitByHost(cluster, group)), cluster(cluster), group(group),
      bandwidth(cluster.local.bandwidth) {
  if (hosts.size() == 1)
    return;
  int64_t rails = cluster.nicsPerHost;
  for (Ranks host : hosts)
    rails = std::min(rails, countNics(cluster, host));
  double network = static_cast<double>(rails) * cluster.nic.bandwidth;
  if (network < bandwidth || hosts.size() == group.size()) {
    bandwidth = network;
    limit = Resource::Nic;
  }
}

double Ring::passing(CollectiveKind kind, double bytes) const {
  return kind == CollectiveKind::AllGather
             ? bytes * static_cast<double>(group.size() - 1)
             : bytes;
}

StageCost Ring::cost(CollectiveKind kind, double bytes) const {
  double latency = (hosts.size() > 1 ? cluster.nic : cluster.local).latency +
                   static_cast<double>(group.size() - hosts.size()) *
                       localHopShare * cluster.local.latency +
                   static_cast<double>(hosts.size() - 1) * networkHopShare *
                       cluster.nic.latency;
  // With one rank on each host, NCCL can gather along trees instead.
  if (kind == CollectiveKind::AllGather && hosts.size() == group.size())
    latency = std::min(latency,
                       cluster.nic.latency * std::bit_width(group.size() - 1));
  // A broadcast's first chunk crosses the hosts one after another.
  if (kind == CollectiveKind::Broadcast && hosts.size() > 2)
    latency += static_cast<double>(hosts.size() - 2) *
               std::min(bytes / bandwidth, chunkBytes / cluster.nic.bandwidth);
  return {latency + passing(kind, bytes) / bandwidth, limit, group.front()};
}

} // namespace reshard
