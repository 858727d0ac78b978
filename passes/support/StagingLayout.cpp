#include "passes/support/StagingLayout.h"

#include "passes/support/Topology.h"

#include <numeric>
#include <utility>

namespace reshard {
namespace {

/// Lanes go rail by rail, so that each rail gathers one range, and the ranks
/// of a host then gather those ranges.
int64_t laneOf(const SharedArea &area, Rank rank) {
  if (area.carrier != Carrier::AllGather)
    return 0;
  int64_t member =
      std::ranges::lower_bound(area.over, rank) - area.over.begin();
  return member % area.rails * (area.lanes() / area.rails) +
         member / area.rails;
}

} // namespace

Gather fastestGather(const Cluster &cluster, Ranks over, int64_t laneBytes) {
  auto secondsOf = [&](Ranks group, int64_t bytes) {
    return Ring(cluster, group)
        .cost(CollectiveKind::AllGather, static_cast<double>(bytes))
        .seconds;
  };
  Gather ring{1, secondsOf(over, laneBytes)};
  int64_t rails = countRails(cluster, over);
  if (rails == 1)
    return ring;
  std::vector<Rank> rail;
  for (size_t i = 0; i < over.size(); i += rails)
    rail.push_back(over[i]);
  Ranks host = over.first(rails);
  double seconds =
      secondsOf(rail, laneBytes * ceilDiv(rails, countNics(cluster, host))) +
      secondsOf(host, laneBytes * std::ssize(rail));
  return seconds < ring.seconds ? Gather{rails, seconds} : ring;
}

int64_t Window::offsetOn(const Route &route, Rank rank) const {
  if (rank == route.from)
    return atOrigin;
  if (rank == route.via)
    return atRelay;
  return atTargets[std::ranges::lower_bound(route.to, rank) - route.to.begin()];
}

StagingLayout::StagingLayout(const Cluster &cluster, int32_t worldSize,
                             std::span<const Route> routes,
                             std::span<const int64_t> windowBytes)
    : used(worldSize) {
  for (int64_t bytes : windowBytes)
    windows.push_back({bytes});
  placeShared(cluster, routes);
  for (size_t i = 0; i < routes.size(); ++i)
    placePrivate(routes[i], windows[i]);
}

int64_t StagingLayout::take(Rank rank, int64_t bytes) {
  return std::exchange(used[rank], used[rank] + bytes);
}

void StagingLayout::placeShared(const Cluster &cluster,
                                std::span<const Route> routes) {
  constexpr Rank anyRoot = -1;
  std::map<std::pair<const Rank *, Rank>, size_t> areaOfGroup;
  std::map<std::pair<size_t, Rank>, int64_t> laneFill;
  std::vector<std::pair<size_t, size_t>> routeAreas;
  for (size_t i = 0; i < routes.size(); ++i) {
    const Route &route = routes[i];
    if (route.carrier == Carrier::Send)
      continue;
    bool gathers = route.carrier == Carrier::AllGather;
    auto [entry, isNew] = areaOfGroup.try_emplace(
        {route.over.data(), gathers ? anyRoot : *route.via}, areas.size());
    if (isNew)
      areas.push_back({route.carrier, route.over, *route.via});
    int64_t &fill = laneFill[{entry->second, *route.via}];
    windows[i].atRelay = std::exchange(fill, fill + windows[i].bytes);
    SharedArea &area = areas[entry->second];
    area.laneBytes = std::max(area.laneBytes, fill);
    routeAreas.emplace_back(i, entry->second);
  }

  // Large groups go first: a later area starts above all its members' earlier
  // ones, which leaves no gaps when groups nest.
  std::vector<size_t> order(areas.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(),
                           [&](size_t i) { return areas[i].over.size(); });
  for (size_t index : order) {
    SharedArea &area = areas[index];
    if (area.carrier == Carrier::AllGather)
      area.rails = fastestGather(cluster, area.over, area.laneBytes).rails;
    for (Rank rank : area.over)
      area.offset = std::max(area.offset, used[rank]);
    for (Rank rank : area.over)
      used[rank] = area.offset + area.lanes() * area.laneBytes;
  }
  for (auto [route, index] : routeAreas) {
    const SharedArea &area = areas[index];
    windows[route].atRelay +=
        area.offset + laneOf(area, *routes[route].via) * area.laneBytes;
  }
}

void StagingLayout::placePrivate(const Route &route, Window &window) {
  if (route.carrier != Carrier::Send) {
    window.atTargets = {window.atRelay};
    window.atOrigin = contains(route.over, *route.from)
                          ? window.atRelay
                          : take(*route.from, window.bytes);
    return;
  }

  window.atTargets.reserve(route.to.size());
  for (Rank rank : route.to)
    window.atTargets.push_back(take(rank, window.bytes));
  auto placeOn = [&](Rank rank) {
    auto found = std::ranges::lower_bound(route.to, rank);
    return found != route.to.end() && *found == rank
               ? window.atTargets[found - route.to.begin()]
               : take(rank, window.bytes);
  };
  if (route.from)
    window.atOrigin = placeOn(*route.from);
  if (route.via)
    window.atRelay =
        route.via == route.from ? window.atOrigin : placeOn(*route.via);
}

} // namespace reshard
