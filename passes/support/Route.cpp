#include "passes/support/Route.h"

#include "passes/support/Topology.h"

namespace reshard {

const std::vector<Trees::Branch> &Trees::branchesOf(const Route &route) {
  Rank via = *route.via;
  auto [entry, isNew] =
      known.try_emplace({route.to.data(), route.over.data(), via});
  if (!isNew)
    return entry->second;
  Ranks home = onHostOf(cluster, route.over, via);
  size_t rail = std::ranges::lower_bound(home, via) - home.begin();
  for (Ranks takers : splitByHost(cluster, route.to)) {
    // Where hosts differ, the relays of successive hosts take turns at the
    // entries.
    size_t turn =
        takers.size() == home.size() ? 0 : home.data() - route.over.data();
    entry->second.push_back({takers[(turn + rail) % takers.size()], takers});
  }
  return entry->second;
}

void Trees::forEachSend(const Route &route,
                        const std::function<void(Hop, Rank, Ranks)> &visit) {
  if (!route.from)
    return;
  Rank origin = *route.from;
  std::vector<Rank> others;
  auto send = [&](Hop hop, Rank from, Ranks to) {
    others.clear();
    for (Rank rank : to)
      if (rank != from && rank != origin)
        others.push_back(rank);
    if (!others.empty())
      visit(hop, from, others);
  };
  if (!route.via)
    return send(ToRelay, origin, route.to);

  // The origin serves its own host's entry, so a byte enters each host once.
  std::vector<Rank> first{*route.via};
  std::vector<Rank> second;
  const std::vector<Branch> &branches = branchesOf(route);
  for (auto [entry, takers] : branches)
    if (cluster.hostOf(entry) != cluster.hostOf(origin))
      second.push_back(entry);
    else if (takers.size() > 1 || takers.front() != origin)
      first.push_back(entry);
  makeSet(first);
  send(ToRelay, origin, first);
  send(AcrossHosts, *route.via, second);
  for (const Branch &branch : branches)
    send(InsideHost, branch.entry, branch.takers);
}

void Trees::addTo(LinkLoad &load, std::span<const Route> routes) {
  auto add = [&](const Route &route, double bytes, auto wanted) {
    forEachSend(route, [&](Hop hop, Rank from, Ranks to) {
      if (wanted(hop))
        for (Rank rank : to)
          load.add(from, rank, bytes);
    });
  };
  // Past the relay, all that comes from one host goes much the same way.
  std::map<std::tuple<const Rank *, const Rank *, Rank, int32_t>, Route> spread;
  for (const Route &route : routes) {
    if (!route.via) {
      add(route, static_cast<double>(route.bytes), [](Hop) { return true; });
      continue;
    }
    if (route.via != route.from)
      load.add(*route.from, *route.via, static_cast<double>(route.bytes));
    bool feedsHome = !onHostOf(cluster, route.to, *route.from).empty();
    auto [entry, isNew] =
        spread.try_emplace({route.to.data(), route.over.data(), *route.via,
                            feedsHome ? cluster.hostOf(*route.from) : -1},
                           route);
    entry->second.bytes += isNew ? 0 : route.bytes;
  }
  for (const auto &[key, route] : spread)
    add(route, static_cast<double>(route.bytes),
        [](Hop hop) { return hop != ToRelay; });
}

} // namespace reshard
