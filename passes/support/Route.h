// The way that a stream takes from its origin to its takers.

#ifndef RESHARD_PASSES_SUPPORT_ROUTE_H
#define RESHARD_PASSES_SUPPORT_ROUTE_H

#include "dialect/Keywords.h"
#include "passes/cost/Links.h"

#include <functional>

namespace reshard {

/// How one stream travels. Equal sets of ranks must be the same array.
struct Route {
  Carrier carrier = Carrier::Send;
  /// None for a stream that stays on each of its ranks.
  std::optional<Rank> from;
  std::optional<Rank> via;
  Ranks to;
  Ranks over;
  int64_t bytes = 0;
};

/// A byte reaches its relay, then crosses hosts, then spreads inside them.
enum Hop : uint8_t { ToRelay, AcrossHosts, InsideHost, NumHops };

/// The trees along which sends spread a stream. On each host that has takers,
/// one of them is the entry: it takes the window in, and passes it on.
/// Entries lie on the relay's rail.
class Trees {
public:
  explicit Trees(const Cluster &cluster) : cluster(cluster) {}

  struct Branch {
    Rank entry;
    Ranks takers;
  };

  /// One for each host with takers, for a route that has a relay.
  const std::vector<Branch> &branchesOf(const Route &route);

  /// Visits each send of a route that no collective carries.
  void forEachSend(const Route &route,
                   const std::function<void(Hop, Rank from, Ranks to)> &visit);

  /// Adds routes as if sends carried them all.
  void addTo(LinkLoad &load, std::span<const Route> routes);

private:
  const Cluster &cluster;
  /// By takers, `over` and relay.
  std::map<std::tuple<const Rank *, const Rank *, Rank>, std::vector<Branch>>
      known;
};

} // namespace reshard

#endif // RESHARD_PASSES_SUPPORT_ROUTE_H
