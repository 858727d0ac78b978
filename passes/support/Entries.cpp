#include "passes/support/Entries.h"

#include "passes/support/Balancer.h"

#include <cmath>
#include <ranges>
#include <utility>

namespace reshard {

/// A NIC may carry this much more than its share, to spare a cut or a helper.
static constexpr double tolerance = 0.02;
static constexpr double leastCutBytes = 1024;
/// A portion moves in steps of about this share of a NIC's load.
static constexpr double stepShare = 1.0 / 24;
static constexpr int mostSweeps = 32;
/// Entries to weigh before the last sweep. Where flows are so many, they are
/// small, and the first sweeps do nearly all the good.
static constexpr size_t mostTries = 1 << 20;

EntryChooser::EntryChooser(const Links &links)
    : links(links), loads(links.size()),
      paired(links.numRanks() * links.numRanks()) {}

void EntryChooser::add(Rank from, Rank to, double bytes) {
  paired[from * links.numRanks() + to] = true;
  links.forEach(from, to, [&](size_t link) { loads[link] += bytes; });
}

void EntryChooser::addFixed(Rank from, Rank to, int64_t bytes) {
  repeats += from != to && paired[from * links.numRanks() + to];
  add(from, to, static_cast<double>(bytes));
}

double EntryChooser::remoteBytes(const Audience &audience) const {
  int64_t bytes = 0;
  for (const Flow &flow : audience.flows)
    bytes += isRemote(audience, flow) ? flow.bytes : 0;
  return static_cast<double>(bytes);
}

double EntryChooser::evenLoad(std::span<const Audience> audiences) const {
  const Cluster &cluster = links.cluster;
  std::map<int32_t, double> entering;
  std::map<int32_t, double> leaving;
  for (Rank rank = 0; rank < static_cast<Rank>(links.numRanks()); ++rank)
    if (nicOf(cluster, rank) == rank) {
      entering[cluster.hostOf(rank)] += loads[links.nicIn(rank)];
      leaving[cluster.hostOf(rank)] += loads[links.nicOut(rank)];
    }
  double most = 0;
  for (const Audience &audience : audiences) {
    double &entered = entering[cluster.hostOf(audience.takers.front())];
    double taken = 0;
    for (const Flow &flow : audience.flows) {
      auto bytes = static_cast<double>(flow.bytes);
      taken += bytes;
      if (isRemote(audience, flow)) {
        entered += bytes;
        leaving[cluster.hostOf(flow.relay)] += bytes;
      }
    }
    // Nothing is gained on the network once a taker's own link is the limit.
    most = std::max(
        {most,
         entered / static_cast<double>(countNics(cluster, audience.entries)),
         taken * cluster.nic.bandwidth /
             (cluster.local.bandwidth + cluster.nic.bandwidth)});
  }
  for (auto [host, bytes] : leaving)
    most = std::max(most, bytes / cluster.nicsPerHost);
  return most;
}

std::vector<EntryChooser::Quotas>
EntryChooser::takersFirst(std::span<const Audience> audiences) const {
  std::vector<Quotas> quotas(audiences.size());
  std::vector<double> planned = loads;
  // Fills the NICs of some ranks, as far as `most`. Returns the bytes left.
  auto pour = [&](double bytes, Ranks ranks, double most, Quotas &into) {
    std::vector<double> heights;
    std::vector<double> widths;
    for (Rank rank : ranks) {
      heights.push_back(planned[links.nicIn(rank)]);
      widths.push_back(1 / static_cast<double>(std::ranges::count(
                               ranks, links.nicIn(rank),
                               [&](Rank each) { return links.nicIn(each); })));
    }
    double top = levelOf(heights, widths, bytes);
    top = top > (1 + tolerance) * most ? most : top;
    for (size_t i = 0; i < ranks.size(); ++i)
      if (double more = (top - heights[i]) * widths[i]; more > 0) {
        into[ranks[i]] += more;
        planned[links.nicIn(ranks[i])] += more;
        bytes -= more;
      }
    return bytes;
  };
  std::vector<double> left(audiences.size());
  for (size_t i = 0; i < audiences.size(); ++i)
    left[i] =
        pour(remoteBytes(audiences[i]), audiences[i].takers, level, quotas[i]);
  // Each helper is another peer, so one is filled before the next is asked.
  for (size_t i = 0; i < audiences.size(); ++i) {
    for (const Rank &helper : audiences[i].entries)
      if (left[i] > tolerance * level &&
          planned[links.nicIn(helper)] < (1 - 4 * tolerance) * level)
        left[i] = pour(left[i], {&helper, 1}, level, quotas[i]);
    if (left[i] > 0 || quotas[i].empty())
      for (Rank taker : audiences[i].takers)
        quotas[i][taker] +=
            left[i] / static_cast<double>(audiences[i].takers.size());
  }
  return quotas;
}

std::vector<EntryChooser::Quotas>
EntryChooser::allAlike(std::span<const Audience> audiences) const {
  std::vector<Quotas> quotas(audiences.size());
  for (size_t i = 0; i < audiences.size(); ++i)
    for (double bytes = remoteBytes(audiences[i]);
         Rank entry : audiences[i].entries)
      quotas[i][entry] =
          bytes / static_cast<double>(audiences[i].entries.size());
  return quotas;
}

/// Deals the flows that have no portions yet out in order.
void EntryChooser::share(Audience &audience, const Quotas &quotas,
                         bool remoteOnly) {
  auto quota = quotas.begin();
  double due = quota->second;
  double slack = std::max(
      leastCutBytes, tolerance * std::ranges::max(quotas | std::views::values));
  for (Flow &flow : audience.flows) {
    if (!flow.portions.empty() || (remoteOnly && !isRemote(audience, flow)))
      continue;
    for (int64_t left = flow.bytes; left > 0;) {
      while (due <= slack && std::next(quota) != quotas.end())
        due += (++quota)->second;
      int64_t taken = static_cast<double>(left) <= due + slack ||
                              std::next(quota) == quotas.end()
                          ? left
                          : roundUp(static_cast<int64_t>(due), streamAlignment);
      flow.portions.push_back({quota->first, taken});
      addFixed(flow.relay, quota->first, taken);
      due -= static_cast<double>(taken);
      left -= taken;
    }
  }
}

/// A relay that is an entry anyway takes its own lane in. The others go to the
/// takers in turn, and are cut only where no flow from afar is.
void EntryChooser::shareOwnFlows(Audience &audience, const Quotas &quotas) {
  bool mayCut = std::ranges::none_of(audience.flows, [&](const Flow &flow) {
    return isRemote(audience, flow);
  });
  Ranks takers = audience.takers;
  double left = 0;
  for (size_t turn = 0; Flow &flow : audience.flows) {
    if (isRemote(audience, flow))
      continue;
    bool enters = contains(takers, flow.relay) || quotas.contains(flow.relay);
    if (!enters && mayCut) {
      left += static_cast<double>(flow.bytes);
      continue;
    }
    Rank entry = enters ? flow.relay : takers[turn++ % takers.size()];
    flow.portions = {{entry, flow.bytes}};
    addFixed(flow.relay, entry, flow.bytes);
  }
  Quotas even;
  for (Rank taker : takers)
    even[taker] = left / static_cast<double>(takers.size());
  share(audience, even, /*remoteOnly=*/false);
}

bool EntryChooser::isFree(const Audience &audience, const Flow &flow,
                          Rank entry) const {
  size_t ranks = links.numRanks();
  return !paired[flow.relay * ranks + entry] &&
         std::ranges::none_of(audience.takers, [&](Rank taker) {
           return taker != entry && paired[entry * ranks + taker];
         });
}

/// Moves one step's worth of a portion to another entry, if that is worth it.
/// `cuts` counts the flows that each entry shares with others. It can take in
/// one stretch only if they form a chain, so past two a flow moves whole.
bool EntryChooser::relieve(const Audience &audience, Flow &flow, size_t portion,
                           std::map<Rank, int> &cuts) {
  auto [from, bytes] = flow.portions[portion];
  auto nicsOf = [&](Rank entry) {
    return std::array{links.nicIn(entry),
                      links.nicOut(links.exitOf(flow.relay, entry))};
  };
  auto [in, out] = nicsOf(from);
  if (std::max(loads[in], loads[out]) <= (1 + tolerance) * level)
    return false;
  if (double step = std::max(stepShare * level, leastCutBytes);
      static_cast<double>(bytes) > 2 * step &&
      (flow.portions.size() > 1 || cuts[from] < 2))
    bytes = roundUp(static_cast<int64_t>(step), streamAlignment);
  auto moved = static_cast<double>(bytes);
  auto change = [&](size_t link, double by) {
    return strainOf((loads[link] + by) / level) - strainOf(loads[link] / level);
  };
  double relief = -change(in, -moved) - change(out, -moved);

  bool isWhole = flow.portions.size() == 1;
  bool cutsAnew = isWhole && bytes < flow.bytes;
  std::optional<Rank> best;
  double least = relief;
  tries += audience.entries.size();
  for (Rank entry : audience.entries) {
    auto [newIn, newOut] = nicsOf(entry);
    double cost = change(newIn, moved) + change(newOut, moved);
    // One more cut has to earn its place.
    bool has = std::ranges::count(flow.portions, entry, &Portion::entry) != 0;
    cost = has ? cost * 1.05 : std::max(cost * 1.3, 4 * moved / level);
    if (newIn == in || cost >= least)
      continue;
    bool chains =
        isWhole && (!cutsAnew || (cuts[from] < 2 && cuts[entry] == 0));
    if (has || (chains && isFree(audience, flow, entry))) {
      least = cost;
      best = entry;
    }
  }
  if (!best)
    return false;
  add(flow.relay, from, -moved);
  add(flow.relay, *best, moved);
  cuts[from] += cutsAnew;
  cuts[*best] += cutsAnew;
  flow.portions[portion].bytes -= bytes;
  auto target = std::ranges::find(flow.portions, *best, &Portion::entry);
  if (target == flow.portions.end())
    flow.portions.push_back({*best, bytes});
  else
    target->bytes += bytes;
  if (flow.portions[portion].bytes == 0)
    flow.portions.erase(flow.portions.begin() + static_cast<int64_t>(portion));
  return true;
}

double EntryChooser::assign(std::span<Audience> audiences,
                            std::span<const Quotas> quotas) {
  std::vector<std::map<Rank, int>> cuts(audiences.size());
  for (size_t index = 0; index < audiences.size(); ++index) {
    share(audiences[index], quotas[index], /*remoteOnly=*/true);
    shareOwnFlows(audiences[index], quotas[index]);
    for (const Flow &flow : audiences[index].flows)
      for (const Portion &portion : flow.portions)
        // One in the middle of a flow has no end left.
        if (flow.portions.size() > 1)
          cuts[index][portion.entry] +=
              &portion == &flow.portions.front() ||
                      &portion == &flow.portions.back()
                  ? 1
                  : 2;
  }
  bool changed = true;
  tries = 0;
  for (int sweep = 0;
       sweep < mostSweeps && tries < mostTries && std::exchange(changed, false);
       ++sweep)
    for (size_t index = 0; index < audiences.size(); ++index)
      for (Flow &flow : audiences[index].flows)
        for (size_t i = 0;
             isRemote(audiences[index], flow) && i < flow.portions.size(); ++i)
          changed |= relieve(audiences[index], flow, i, cuts[index]);
  double busiest = 0;
  for (Rank rank = 0; rank < static_cast<Rank>(links.numRanks()); ++rank)
    busiest = std::max(
        {busiest, loads[links.nicIn(rank)], loads[links.nicOut(rank)]});
  return busiest;
}

/// A helper passes all that it takes in to every taker. An origin that feeds
/// many others may have no room for that on its own link.
void EntryChooser::dismissBusyHelpers(Audience &audience) const {
  double capacity =
      level * links.cluster.local.bandwidth / links.cluster.nic.bandwidth;
  double passing = level * static_cast<double>(audience.takers.size());
  std::erase_if(audience.entries, [&](Rank entry) {
    double sent = loads[Links::localOut(entry)];
    return !contains(audience.takers, entry) && sent > capacity / 4 &&
           sent + passing > capacity * (1 + 8 * tolerance);
  });
}

void EntryChooser::choose(std::span<Audience> audiences) {
  level = evenLoad(audiences);
  for (Audience &audience : audiences)
    dismissBusyHelpers(audience);
  level = evenLoad(audiences);
  EntryChooser other = *this;
  std::vector<Audience> fresh(audiences.begin(), audiences.end());
  double busiest = assign(audiences, takersFirst(audiences));
  if (busiest <= (1 + 3 * tolerance) * level)
    return;
  // A host that has only a few kinds of piece sends on only their takers'
  // rails.
  if (other.assign(fresh, allAlike(fresh)) < (1 - 2 * tolerance) * busiest &&
      other.repeats <= repeats + links.numRanks() / 8)
    std::ranges::move(fresh, audiences.begin());
}

} // namespace reshard
