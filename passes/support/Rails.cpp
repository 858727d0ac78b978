#include "passes/support/Rails.h"

#include "passes/cost/Links.h"
#include "passes/support/Balancer.h"
#include "passes/support/Topology.h"

#include <set>
#include <utility>

namespace reshard {
namespace {

/// A NIC may carry this much more than the mean of the busiest host.
constexpr double tolerance = 0.06;
constexpr int mostSweeps = 8;

/// What an origin sends to one relay on another host, for the same takers.
struct FirstHop {
  Rank from = 0;
  Rank via = 0;
  double bytes = 0;
  std::vector<RelayedRows *> parts;
};

class RailSpreader {
public:
  RailSpreader(const Cluster &cluster, Ranks present)
      : cluster(cluster), present(present),
        links(cluster, present.back() + 1, /*overlaps=*/true),
        loads(links.size()) {}

  void measure(std::span<const Demand> demands, std::span<RelayedRows> parts) {
    std::map<std::tuple<Rank, Rank, const Rank *>, size_t> known;
    std::map<const Rank *, Audiences> byTakers;
    for (RelayedRows &part : parts) {
      const Demand &demand = demands[part.demand];
      auto bytes = static_cast<double>(part.rows.size() * demand.rowBytes);
      Audiences &audiences = byTakers[demand.to.data()];
      audiences.to = demand.to;
      audiences.relayed[cluster.hostOf(part.via)] += bytes;
      audiences.bytes += bytes;
      if (!links.isRemote(demand.from, part.via))
        continue;
      auto [entry, isNew] = known.try_emplace(
          {demand.from, part.via, demand.to.data()}, hops.size());
      if (isNew) {
        hops.push_back({demand.from, part.via});
        pairs.insert({demand.from, part.via});
      }
      FirstHop &hop = hops[entry->second];
      hop.bytes += bytes;
      hop.parts.push_back(&part);
      add(hop.from, hop.via, bytes);
    }
    for (const auto &[key, audiences] : byTakers)
      addSecondHops(audiences);
  }

  void spread() {
    std::map<int32_t, std::array<double, 2>> means;
    for (Rank rank = 0; rank <= present.back(); ++rank)
      if (nicOf(cluster, rank) == rank) {
        auto &[in, out] = means[cluster.hostOf(rank)];
        in += loads[links.nicIn(rank)] / cluster.nicsPerHost;
        out += loads[links.nicOut(rank)] / cluster.nicsPerHost;
        level = std::max({level, in, out});
      }
    bool changed = true;
    for (int sweep = 0; sweep < mostSweeps && std::exchange(changed, false);
         ++sweep)
      for (FirstHop &hop : hops)
        changed |= relieve(hop);
  }

private:
  /// The hosts that take the same bytes.
  struct Audiences {
    Ranks to;
    double bytes = 0;
    /// By the relays' host.
    std::map<int32_t, double> relayed;
  };

  size_t exitOf(Rank from, Rank to) const {
    return links.nicOut(links.exitOf(from, to));
  }

  void add(Rank from, Rank to, double bytes) {
    loads[exitOf(from, to)] += bytes;
    loads[links.nicIn(to)] += bytes;
  }

  /// As if each host's takers took them in evenly.
  void addSecondHops(const Audiences &audiences) {
    std::map<Rank, double> rails;
    for (Ranks takers : splitByHost(cluster, audiences.to)) {
      auto own = audiences.relayed.find(cluster.hostOf(takers.front()));
      double relayed = own == audiences.relayed.end() ? 0 : own->second;
      double share = 1 / static_cast<double>(takers.size());
      for (Rank taker : takers) {
        loads[links.nicIn(taker)] += share * (audiences.bytes - relayed);
        loads[links.nicOut(taker)] -= share * relayed;
        rails[taker % cluster.ranksPerHost] += share;
      }
    }
    for (auto [host, bytes] : audiences.relayed)
      for (auto [rail, hosts] : rails)
        loads[links.nicOut(std::min(host * cluster.ranksPerHost + rail,
                                    present.back()))] += hosts * bytes;
  }

  double change(size_t link, double bytes) const {
    return strainOf((loads[link] + bytes) / level) -
           strainOf(loads[link] / level);
  }

  bool relieve(FirstHop &hop) {
    size_t out = exitOf(hop.from, hop.via);
    if (loads[out] <= (1 + tolerance) * level)
      return false;
    double least =
        -change(out, -hop.bytes) - change(links.nicIn(hop.via), -hop.bytes);
    std::optional<Rank> best;
    for (Rank rank : onHostOf(cluster, present, hop.via)) {
      // A move has to earn its place, since the new relay needs more peers.
      double cost = 1.3 * (change(exitOf(hop.from, rank), hop.bytes) +
                           change(links.nicIn(rank), hop.bytes));
      // A second message to a rank would have to wait for the whole tick.
      if (cost < least && exitOf(hop.from, rank) != out &&
          !pairs.contains({hop.from, rank})) {
        least = cost;
        best = rank;
      }
    }
    if (!best)
      return false;
    add(hop.from, hop.via, -hop.bytes);
    pairs.erase(pairs.find({hop.from, hop.via}));
    hop.via = *best;
    add(hop.from, hop.via, hop.bytes);
    pairs.insert({hop.from, hop.via});
    for (RelayedRows *part : hop.parts)
      part->via = hop.via;
    return true;
  }

  const Cluster &cluster;
  Ranks present;
  Links links;
  /// Bytes by link; only those of NICs are kept.
  std::vector<double> loads;
  std::vector<FirstHop> hops;
  std::multiset<std::pair<Rank, Rank>> pairs;
  double level = 0;
};

} // namespace

void spreadOverRails(const Cluster &cluster, Ranks present,
                     std::span<const Demand> demands,
                     std::span<RelayedRows> parts) {
  RailSpreader spreader(cluster, present);
  spreader.measure(demands, parts);
  spreader.spread();
}

} // namespace reshard
