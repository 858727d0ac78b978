#include "passes/cost/Wire.h"

#include "runtime/plan/Channels.h"
#include "runtime/plan/Slices.h"

#include <utility>

namespace reshard {
namespace {

struct Transfer {
  /// As an NcclGroupKey: repeat, whether it is local, and band.
  std::array<int32_t, 3> key;
  Rank from;
  Rank to;
  double bytes;
};

/// In the order of their NCCL groups. Each pair's messages come in their order.
std::vector<Transfer> groupMessages(std::span<const Parcel> messages,
                                    const Links &links, bool manyPeers) {
  auto size = static_cast<int32_t>(links.numRanks());
  std::vector<Transfer> transfers;
  transfers.reserve(messages.size());
  for (const auto &[from, to, bytes] : messages) {
    if (from == to)
      continue;
    bool repeats = !transfers.empty() && transfers.back().from == from &&
                   transfers.back().to == to;
    bool remote = links.isRemote(from, to);
    int32_t band = bandOf(from, to, size);
    transfers.push_back(
        {{repeats ? transfers.back().key[0] + 1 : 0, !remote && !links.overlaps,
          manyPeers && remote ? band : 0},
         from,
         to,
         static_cast<double>(bytes)});
  }
  if (!std::ranges::is_sorted(transfers, {}, &Transfer::key))
    std::ranges::stable_sort(transfers, {}, &Transfer::key);
  return transfers;
}

bool goesFirst(const Parcel &a, const Parcel &b) {
  return std::pair(a.from, a.to) < std::pair(b.from, b.to);
}

/// In a pipeline, a pair's largest message goes first.
bool goesFirstInPipeline(const Parcel &a, const Parcel &b) {
  return std::tuple(a.from, a.to, b.bytes) < std::tuple(b.from, b.to, a.bytes);
}

/// When each rank and each link is next free, within one tick. A rank does one
/// group or collective at a time, and each waits for the ranks that it joins.
class Clocks {
public:
  explicit Clocks(const Links &links)
      : links(links), ranks(links.numRanks()), calls(links.numRanks()),
        lastGroup(links.numRanks()), free(links.size()), load(links.size()) {}

  /// A message to oneself is a copy, which comes before the groups.
  void addCopy(const Parcel &copy) {
    const Link &device = links.cluster.device;
    finish(copy.from,
           {ranks[copy.from] + device.latency +
                2 * static_cast<double>(copy.bytes) / device.bandwidth,
            Resource::DeviceMemory, copy.from});
  }

  /// The messages on a link share it evenly, and so end together.
  void addGroup(std::span<const Transfer> group) {
    ++groups;
    std::vector<double> starts;
    starts.reserve(group.size());
    for (const Transfer &transfer : group) {
      starts.push_back(std::max(ranks[transfer.from], ranks[transfer.to]));
      links.forEach(transfer.from, transfer.to, [&](size_t link) {
        free[link] = std::max(free[link], starts.back());
        load[link] += transfer.bytes / links[link].bandwidth;
      });
    }
    for (size_t i = 0; i < group.size(); ++i) {
      const auto &[key, from, to, bytes] = group[i];
      bool remote = links.isRemote(from, to);
      StageCost end{starts[i] + bytes / links.peerBandwidth(from, to),
                    remote ? Resource::Nic : Resource::LocalLink, to};
      links.forEach(from, to, [&](size_t link) {
        free[link] += std::exchange(load[link], 0);
        end.keepSlower(Links::blame(link, free[link]));
      });
      end.seconds += (remote ? links.cluster.nic : links.cluster.local).latency;
      for (Rank rank : {from, to}) {
        calls[rank] += std::exchange(lastGroup[rank], groups) != groups;
        finish(rank, end);
      }
    }
  }

  void addCollective(const Collective &collective, Ranks group) {
    Ring ring(links.cluster, group);
    auto bytes = static_cast<double>(collective.bytes);
    double start = 0;
    for (Rank rank : group)
      start = std::max(start, ranks[rank]);
    StageCost end = ring.cost(collective.kind, bytes);
    end.seconds += start;
    if (ring.hosts.size() > 1)
      for (Ranks host : ring.hosts)
        shareNics(host, ring.passing(collective.kind, bytes), start, end);
    for (Rank rank : group) {
      ++calls[rank];
      finish(rank, end);
    }
  }

  int64_t mostCalls() const { return std::ranges::max(calls); }

  StageCost last;

private:
  /// Other ranks may be using a ring's NICs too.
  void shareNics(Ranks host, double bytes, double start, StageCost &end) {
    const Link &nic = links.cluster.nic;
    double seconds = bytes / nic.bandwidth /
                     static_cast<double>(countNics(links.cluster, host));
    for (size_t i = 0; i < host.size(); ++i) {
      if (i > 0 && links.nicIn(host[i]) == links.nicIn(host[i - 1]))
        continue;
      for (size_t link : {links.nicIn(host[i]), links.nicOut(host[i])}) {
        free[link] = std::max(free[link], start) + seconds;
        end.keepSlower(Links::blame(link, free[link] + nic.latency));
      }
    }
  }

  void finish(Rank rank, StageCost end) {
    ranks[rank] = std::max(ranks[rank], end.seconds);
    last.keepSlower(end);
  }

  const Links &links;
  std::vector<double> ranks;
  std::vector<int64_t> calls;
  std::vector<int64_t> lastGroup;
  int64_t groups = 0;
  std::vector<double> free;
  /// Of the group being added.
  std::vector<double> load;
};

} // namespace

double WireCost::seconds() const {
  double total = 0;
  for (StageCost turn : turns)
    total += turn.seconds;
  return total;
}

Wire::Wire(const Plan &plan, const Phase &phase, const Links &links)
    : plan(plan), phase(phase), links(links) {
  const RankSets &sets = plan.layouts.rankSets;
  for (const Step &step : phase.steps) {
    std::vector<Parcel> &parcels = messages.emplace_back();
    for (const Send &send : step.sends) {
      int64_t bytes =
          ceilDiv(streamBytes(phase.streams[send.stream].moves), phase.rounds);
      for (Rank to : sets[send.to.ranks])
        parcels.push_back({send.from, to, bytes});
    }
    for (const Forward &forward : step.forwards)
      for (Rank to : sets[forward.to.ranks])
        parcels.push_back({forward.from, to, forward.bytes});
    std::ranges::stable_sort(parcels,
                             phase.pipelined ? goesFirstInPipeline : goesFirst);
  }
  manyPeers = hasManyPeers();
}

bool Wire::hasManyPeers() const {
  size_t ranks = links.numRanks();
  if (ranks <= peersPerNcclGroup)
    return false;
  std::vector<bool> seen(ranks * ranks);
  std::vector<int> sendsTo(ranks), receivesFrom(ranks);
  for (const std::vector<Parcel> &step : messages)
    for (const auto &[from, to, bytes] : step)
      if (auto pair = seen[from * ranks + to];
          !pair && links.isRemote(from, to)) {
        pair = true;
        if (std::max(++sendsTo[from], ++receivesFrom[to]) > peersPerNcclGroup)
          return true;
      }
  return false;
}

WireCost Wire::cost(Range lags) const {
  Clocks clocks(links);
  WireCost cost;
  auto addTurn = [&](std::span<const Parcel> parcels,
                     std::span<const Collective> collectives) {
    double before = clocks.last.seconds;
    for (const Parcel &parcel : parcels)
      if (parcel.from == parcel.to)
        clocks.addCopy(parcel);
    std::vector<Transfer> transfers = groupMessages(parcels, links, manyPeers);
    for (auto first = transfers.begin(); first != transfers.end();) {
      auto end =
          std::ranges::upper_bound(transfers, first->key, {}, &Transfer::key);
      clocks.addGroup({first, end});
      first = end;
    }
    for (const Collective &collective : collectives)
      clocks.addCollective(
          collective, plan.layouts.rankSets[plan.groups[collective.group]]);
    cost.turns.push_back(clocks.last);
    cost.turns.back().seconds -= before;
  };
  if (phase.pipelined) {
    std::vector<Parcel> together;
    for (int64_t step = lags.lo; step < std::min(lags.hi, std::ssize(messages));
         ++step) {
      auto middle = together.insert(together.end(), messages[step].begin(),
                                    messages[step].end());
      std::ranges::inplace_merge(together, middle, goesFirstInPipeline);
    }
    addTurn(together, {});
  } else {
    for (size_t step = 0; step < messages.size(); ++step)
      addTurn(messages[step], phase.steps[step].collectives);
  }
  cost.calls = clocks.mostCalls();
  return cost;
}

} // namespace reshard
