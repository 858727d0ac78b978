#include "passes/support/Relays.h"

#include "passes/cost/Links.h"
#include "passes/support/Balancer.h"
#include "passes/support/Topology.h"
#include "runtime/plan/Channels.h"

#include <cmath>
#include <deque>

namespace reshard {
namespace {

/// A relay may get this much more or less than its share, to spare a cut.
constexpr double leastShareBytes = 4096;
constexpr double shareTolerance = 0.02;

/// How many audiences a host's origins may serve as their own relays.
constexpr int64_t mostPeers = peersPerNcclGroup / 2;

constexpr size_t fewHosts = 5;

/// The demands of one origin, less what has a relay already.
struct Supply {
  std::deque<std::pair<size_t, Range>> parts;
  double bytes = 0;
};

/// The demands that go to the same ranks.
struct Batch {
  Ranks to;
  std::vector<Ranks> hosts;
  std::map<Rank, Supply> supplies;
  double bytes = 0;
  /// By place in a host, the share of its bytes that travel on that NIC's rail.
  std::map<Rank, double> rails;
};

using Shares = std::vector<std::pair<Rank, double>>;

/// If every host relayed all its own bytes that it takes itself.
struct NicLoad {
  double entering = 0;
  double leaving = 0;
  /// Of `leaving`, what relays on other hosts could take over; and the bytes
  /// that would then enter this one again.
  double avoidable = 0;
  double returning = 0;
  /// The share of those that it does relay.
  double kept = 1;
};

class RelayChooser {
public:
  RelayChooser(const Cluster &cluster, std::span<const Demand> demands)
      : cluster(cluster), demands(demands) {}

  std::vector<RelayedRows> run() && {
    gather();
    for (std::vector<Batch> &kind : kinds)
      for (Batch &batch : kind)
        measure(batch);
    shed();
    for (std::vector<Batch> &kind : kinds)
      route(kind);
    std::ranges::sort(parts, {}, [](const RelayedRows &part) {
      return std::pair(part.demand, part.rows);
    });
    return std::move(parts);
  }

private:
  /// Visits the NICs by which a batch would leave the host of `rank`.
  template <typename Visit>
  void forEachExit(const Batch &batch, Rank rank, Visit visit) {
    for (auto [rail, share] : batch.rails)
      visit(loads[rank - rank % cluster.ranksPerHost + rail], share);
  }

  double meanOf(double NicLoad::*member, const Batch &batch, Rank rank) {
    double mean = 0;
    forEachExit(batch, rank, [&](const NicLoad &load, double share) {
      mean += share * load.*member;
    });
    return mean;
  }

  Range ranksOnHostOf(Rank rank) const {
    int64_t first = rank - rank % cluster.ranksPerHost;
    return {first, first + cluster.ranksPerHost};
  }

  void gather() {
    std::map<const Rank *, size_t> kindOf;
    std::map<std::pair<size_t, const Rank *>, size_t> batchOf;
    for (size_t index = 0; index < demands.size(); ++index) {
      const auto &[from, to, holders, rows, rowBytes] = demands[index];
      size_t kind =
          kindOf.try_emplace(holders.data(), kinds.size()).first->second;
      kinds.resize(kindOf.size());
      auto [entry, isNew] =
          batchOf.try_emplace({kind, to.data()}, kinds[kind].size());
      Batch &batch =
          isNew ? kinds[kind].emplace_back(Batch{to, splitByHost(cluster, to)})
                : kinds[kind][entry->second];
      auto bytes = static_cast<double>(rows.size() * rowBytes);
      batch.supplies[from].parts.emplace_back(index, rows);
      batch.supplies[from].bytes += bytes;
      batch.bytes += bytes;
    }
  }

  static auto suppliesOf(auto &batch, Range origins) {
    return std::ranges::subrange(
        batch.supplies.lower_bound(static_cast<Rank>(origins.lo)),
        batch.supplies.lower_bound(static_cast<Rank>(origins.hi)));
  }

  /// The bytes whose origins are on the takers' host.
  double ownBytes(const Batch &batch, Ranks takers) const {
    double bytes = 0;
    for (const auto &[from, supply] :
         suppliesOf(batch, ranksOnHostOf(takers.front())))
      bytes += supply.bytes;
    return bytes;
  }

  void measure(Batch &batch) {
    auto others = static_cast<double>(batch.hosts.size() - 1);
    mostHosts = std::max(mostHosts, batch.hosts.size());
    for (Ranks takers : batch.hosts) {
      double entering = batch.bytes - ownBytes(batch, takers);
      for (auto [taker, share] : sharesOf(takers, 1)) {
        Rank nic = nicOf(cluster, taker);
        loads[nic].entering += share * entering;
        batch.rails[nic % cluster.ranksPerHost] += share / (others + 1);
      }
    }
    for (auto next = batch.supplies.begin(); next != batch.supplies.end();) {
      Rank origin = next->first;
      double own = ownBytes(batch, {&origin, 1});
      next = suppliesOf(batch, ranksOnHostOf(origin)).end();
      bool isHome = !onHostOf(cluster, batch.to, origin).empty();
      peers[cluster.hostOf(origin)] += isHome ? std::ssize(batch.hosts) - 1 : 0;
      forEachExit(batch, origin, [&](NicLoad &load, double share) {
        load.leaving += share * own * (isHome ? others : 1);
        if (isHome && others > 1) {
          load.avoidable += share * own * (others - 1);
          load.returning += share * own;
        }
      });
    }
  }

  double keptOf(const Batch &batch, Ranks takers) {
    double kept = meanOf(&NicLoad::kept, batch, takers.front());
    return kept > 1 - shareTolerance ? 1 : kept;
  }

  /// A NIC gives work away until it sends no more than some must take in,
  /// which may then be this one.
  void shed() {
    std::map<int32_t, double> entering;
    std::map<int32_t, double> leaving;
    double most = 0;
    for (const auto &[nic, load] : loads) {
      most = std::max(most, entering[cluster.hostOf(nic)] +=
                            load.entering / cluster.nicsPerHost);
      leaving[cluster.hostOf(nic)] += load.leaving / cluster.nicsPerHost;
    }
    // Among few hosts, taking one's own bytes in again costs much. If they have
    // time enough, their entries can even out the rails instead.
    if (mostHosts <= fewHosts &&
        std::ranges::all_of(leaving, [&](const auto &host) {
          return host.second <= most * (1 + 4 * shareTolerance) &&
                 peers[host.first] <= mostPeers;
        }))
      return;
    for (auto &[nic, load] : loads) {
      if (load.avoidable == 0 || load.leaving <= most * (1 + shareTolerance))
        continue;
      // Helpers even out what enters.
      double entered = std::min(load.entering, entering[cluster.hostOf(nic)]);
      double given = std::min(
          {1.0, (load.leaving - most) / load.avoidable,
           (load.leaving - entered) / (load.avoidable + load.returning)});
      load.leaving -= given * load.avoidable;
      load.kept = 1 - given;
    }
  }

  /// Gives a relay the next `bytes` of a supply. Returns how many it got.
  double take(Supply &supply, Rank via, double bytes) {
    double taken = 0;
    while (!supply.parts.empty()) {
      auto &[index, rows] = supply.parts.front();
      auto rowBytes = static_cast<double>(demands[index].rowBytes);
      auto count =
          static_cast<int64_t>(std::min(std::round((bytes - taken) / rowBytes),
                                        static_cast<double>(rows.size())));
      if (count <= 0)
        break;
      parts.push_back({index, {rows.lo, rows.lo + count}, via});
      taken += static_cast<double>(count) * rowBytes;
      rows.lo += count;
      if (!rows.empty())
        break;
      supply.parts.pop_front();
    }
    supply.bytes -= taken;
    return taken;
  }

  /// Deals the supplies of `origins` out in order, so that neighbouring origins
  /// have the same relay. With `all`, none of them is left.
  void deal(Batch &batch, Range origins, const Shares &shares, bool all) {
    auto [next, end] = suppliesOf(batch, origins);
    double due = 0;
    for (const auto &share : shares) {
      auto [via, bytes] = share;
      due += all && &share == &shares.back() ? INFINITY : bytes;
      double slack = std::max(leastShareBytes, shareTolerance * bytes);
      while (next != end && due > slack) {
        Supply &supply = next->second;
        due -= take(supply, via, supply.bytes <= due + slack ? INFINITY : due);
        if (!supply.parts.empty())
          break;
        ++next;
      }
    }
  }

  /// Evenly over the takers' NICs.
  Shares sharesOf(Ranks takers, double bytes) const {
    Shares shares;
    for (Rank taker : takers) {
      int64_t sharers =
          std::ranges::count(takers, nicOf(cluster, taker),
                             [&](Rank rank) { return nicOf(cluster, rank); });
      shares.emplace_back(
          taker,
          bytes / static_cast<double>(sharers * countNics(cluster, takers)));
    }
    return shares;
  }

  /// Has a host relay a fraction of its own bytes.
  void keepAtHome(Batch &batch, Ranks takers, double fraction) {
    double bytes = ownBytes(batch, takers) * fraction;
    if (bytes <= 0)
      return;
    Range origins = ranksOnHostOf(takers.front());
    // Origins that are their own relays save a hop, but need more peers. One
    // that had another relay too would send it two messages in each tick.
    if (fraction == 1 && peers[cluster.hostOf(takers.front())] <= mostPeers) {
      for (auto &[from, supply] : suppliesOf(batch, origins))
        take(supply, from, INFINITY);
      return;
    }
    Shares shares = sharesOf(homeRelaysOf(batch, takers), bytes);
    for (auto &[rank, share] : shares)
      if (auto own = batch.supplies.find(rank); own != batch.supplies.end()) {
        double most =
            std::max(share * (1 + 4 * shareTolerance), leastShareBytes);
        share -= take(own->second, rank,
                      own->second.bytes <= most ? INFINITY : share);
      }
    deal(batch, origins, shares, fraction == 1);
  }

  static size_t widestOf(const Batch &batch) {
    return std::ranges::max(batch.hosts, {}, &Ranks::size).size();
  }

  /// Where takers are few, origins stand in for them. A large lane would leave
  /// on only a few rails.
  std::vector<Rank> homeRelaysOf(const Batch &batch, Ranks takers) const {
    std::vector<Rank> origins;
    for (const auto &[from, supply] :
         suppliesOf(batch, ranksOnHostOf(takers.front())))
      origins.push_back(from);
    if (takers.size() + 1 < widestOf(batch) && origins.size() > takers.size())
      return origins;
    return {takers.begin(), takers.end()};
  }

  /// For each host. Where takers are few, origins join them, since a large lane
  /// would have to be cut among many entries.
  std::vector<std::vector<Rank>> relaysOf(const Batch &batch) const {
    size_t widest = widestOf(batch);
    std::vector<std::vector<Rank>> relays;
    for (Ranks takers : batch.hosts) {
      std::vector<Rank> &ranks =
          relays.emplace_back(takers.begin(), takers.end());
      for (const auto &[from, supply] :
           suppliesOf(batch, ranksOnHostOf(takers.front())))
        if (takers.size() + 1 < widest && ranks.size() < widest &&
            !contains(takers, from))
          ranks.push_back(from);
      makeSet(ranks);
    }
    return relays;
  }

  /// At most so many of the ranks, and others on the next turn.
  static std::vector<Rank> thinned(Ranks ranks, size_t most, size_t turn) {
    size_t count = std::min(most, ranks.size());
    std::vector<Rank> some(count);
    for (size_t i = 0; i < count; ++i)
      some[i] = ranks[(turn * count + i) % ranks.size()];
    makeSet(some);
    return some;
  }

  /// `sent` is what each host has to send of this kind of piece.
  void spread(Batch &batch, std::map<int32_t, double> &sent) {
    double bytes = 0;
    for (auto &[from, supply] : batch.supplies)
      if (batch.hosts.size() == 1)
        take(supply, from, INFINITY);
      else if (!supply.parts.empty())
        bytes += supply.bytes;
    if (bytes <= 0)
      return;
    auto copies = static_cast<double>(batch.hosts.size() - 1);
    std::vector<double> heights;
    std::vector<double> widths;
    std::vector<std::vector<Rank>> relays = relaysOf(batch);
    for (Ranks ranks : relays) {
      widths.push_back(static_cast<double>(countNics(cluster, ranks)));
      heights.push_back(sent[cluster.hostOf(ranks.front())] / widths.back());
    }
    double level = levelOf(heights, widths, bytes * copies);
    // An origin must reach all its relays in one NCCL group.
    size_t most = std::max<size_t>(
        1, (peersPerNcclGroup - 2) * batch.supplies.size() / relays.size());
    Shares shares;
    for (size_t i = 0; i < heights.size(); ++i)
      if (double more = (level - heights[i]) * widths[i]; more > 0) {
        sent[cluster.hostOf(batch.hosts[i].front())] += more;
        std::ranges::copy(sharesOf(thinned(relays[i], most, i), more / copies),
                          std::back_inserter(shares));
      }
    deal(batch, {0, INT32_MAX}, shares, /*all=*/true);
  }

  void route(std::span<Batch> kind) {
    // What a host sends anyway, on the share of its NICs that this kind has.
    std::map<int32_t, double> sent;
    for (const Batch &batch : kind) {
      double nics = static_cast<double>(widestOf(batch)) * cluster.nicsPerHost /
                    cluster.ranksPerHost;
      for (Ranks takers : batch.hosts)
        sent[cluster.hostOf(takers.front())] =
            nics * meanOf(&NicLoad::leaving, batch, takers.front());
    }
    for (Batch &batch : kind) {
      for (Ranks takers : batch.hosts)
        keepAtHome(batch, takers,
                   batch.hosts.size() > 2 ? keptOf(batch, takers) : 1);
      spread(batch, sent);
    }
  }

  const Cluster &cluster;
  std::span<const Demand> demands;
  /// The batches, by the holders of their targets.
  std::vector<std::vector<Batch>> kinds;
  /// By a NIC's first rank.
  std::map<Rank, NicLoad> loads;
  /// By host, how many audiences its origins would send to as their own relays.
  std::map<int32_t, int64_t> peers;
  /// That one batch goes to.
  size_t mostHosts = 0;
  std::vector<RelayedRows> parts;
};

} // namespace

std::vector<RelayedRows> chooseRelays(const Cluster &cluster,
                                      std::span<const Demand> demands) {
  return RelayChooser(cluster, demands).run();
}

} // namespace reshard
