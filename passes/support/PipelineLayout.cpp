#include "passes/support/PipelineLayout.h"

#include "passes/support/Topology.h"

#include <cmath>
#include <numbers>
#include <utility>

namespace reshard {
namespace {

/// Makes as few forwards as it can of the messages of one step.
class ForwardJoiner {
public:
  struct Message {
    Rank from;
    Rank to;
    int64_t offset;
    int64_t toOffset;
    int64_t bytes;
  };

  /// Joins it to the last if it continues that on both ranks.
  void add(Message next) {
    if (next.from == next.to && next.offset == next.toOffset)
      return;
    if (Message *last = messages.empty() ? nullptr : &messages.back();
        last && last->from == next.from && last->to == next.to &&
        last->offset + last->bytes == next.offset &&
        last->toOffset + last->bytes == next.toOffset)
      last->bytes += next.bytes;
    else
      messages.push_back(next);
  }

  std::vector<Forwarding> finish() {
    std::ranges::sort(messages, {}, [](const Message &message) {
      return std::tuple(message.from, message.offset, message.bytes,
                        message.to);
    });
    std::vector<Forwarding> forwards;
    for (const auto &[from, to, offset, toOffset, bytes] : messages) {
      if (forwards.empty() || forwards.back().from != from ||
          forwards.back().offset != offset || forwards.back().bytes != bytes)
        forwards.push_back({from, offset, bytes});
      forwards.back().to.emplace_back(to, toOffset);
    }
    return forwards;
  }

private:
  std::vector<Message> messages;
};

/// Orders an audience's flows, and the portions of each, so that what an entry
/// takes in lies together as far as it can.
class FlowChain {
public:
  explicit FlowChain(std::span<Flow> flows)
      : flows(flows), placed(flows.size()) {
    for (size_t index = 0; index < flows.size(); ++index)
      for (const Portion &portion : flows[index].portions) {
        Entry &entry = entries[portion.entry];
        (flows[index].portions.size() == 1 ? entry.whole : entry.cut)
            .push_back(index);
        entry.bytesLeft += portion.bytes;
      }
  }

  std::vector<size_t> run() && {
    // A chain that starts at one of its ends takes in all of it.
    for (size_t mostCut : {size_t{1}, SIZE_MAX})
      for (auto &[rank, entry] : entries)
        while (entry.bytesLeft > 0 && entry.cut.size() <= mostCut)
          follow(rank);
    return std::move(order);
  }

private:
  struct Entry {
    std::vector<size_t> whole;
    std::vector<size_t> cut;
    int64_t bytesLeft = 0;
  };

  void place(size_t index) {
    placed[index] = true;
    order.push_back(index);
    for (const Portion &portion : flows[index].portions)
      entries[portion.entry].bytesLeft -= portion.bytes;
  }

  void follow(Rank rank) {
    while (true) {
      Entry &entry = entries[rank];
      for (size_t index : std::exchange(entry.whole, {}))
        place(index);
      auto next = std::ranges::find_if(
          entry.cut, [&](size_t index) { return !placed[index]; });
      if (next == entry.cut.end())
        return;
      place(*next);
      std::vector<Portion> &portions = flows[*next].portions;
      std::ranges::stable_sort(portions, {}, [&](const Portion &portion) {
        return portion.entry == rank ? -1 : entries[portion.entry].bytesLeft;
      });
      rank = portions.back().entry;
    }
  }

  std::span<Flow> flows;
  std::map<Rank, Entry> entries;
  std::vector<bool> placed;
  std::vector<size_t> order;
};

} // namespace

PipelineLayout::PipelineLayout(const Cluster &cluster, int32_t worldSize,
                               std::span<const Route> routes,
                               std::span<const int64_t> windows)
    : cluster(cluster), routes(routes), windows(windows), laneOf(routes.size()),
      inLane(routes.size()), atOrigin(routes.size()), used(worldSize) {
  formLanes();
  orderLanes();
  Links links(cluster, worldSize, /*overlaps=*/true);
  EntryChooser chooser(links);
  for (size_t index = 0; index < routes.size(); ++index)
    if (const Route &route = routes[index];
        route.via && route.via != route.from)
      chooser.addFixed(*route.from, *route.via, windows[index]);
  chooser.choose(audiences);
  for (size_t index = 0; index < audiences.size(); ++index) {
    areas[index].order = FlowChain(audiences[index].flows).run();
    placeArea(audiences[index], areas[index]);
  }
  placeRest();
}

int64_t PipelineLayout::take(Rank rank, int64_t bytes) {
  return std::exchange(used[rank], used[rank] + bytes);
}

const std::vector<size_t> &PipelineLayout::audiencesOf(const Route &route) {
  auto [known, isNew] = audiencesByRoute.try_emplace(route.to.data());
  if (isNew)
    for (Ranks takers : splitByHost(cluster, route.to)) {
      size_t index =
          audienceByTakers
              .try_emplace({takers.begin(), takers.end()}, audiences.size())
              .first->second;
      Ranks entries = onHostOf(cluster, route.over, takers.front());
      if (index == audiences.size())
        audiences.push_back({takers, {entries.begin(), entries.end()}});
      known->second.push_back(index);
    }
  return known->second;
}

void PipelineLayout::formLanes() {
  std::map<std::pair<const Rank *, Rank>, size_t> known;
  for (size_t index = 0; index < routes.size(); ++index) {
    const Route &route = routes[index];
    if (!route.via)
      continue;
    auto [entry, isNew] =
        known.try_emplace({route.to.data(), *route.via}, lanes.size());
    Lane &lane = isNew ? lanes.emplace_back(
                             Lane{route.to, *route.via, &audiencesOf(route)})
                       : lanes[entry->second];
    lane.routes.push_back(index);
    inLane[index] = std::exchange(lane.bytes, lane.bytes + windows[index]);
  }
}

void PipelineLayout::orderLanes() {
  // By the ranks that they go to, and their relays' host.
  std::map<std::pair<const Rank *, int32_t>, std::vector<Lane *>> neighbours;
  for (Lane &lane : lanes)
    neighbours[{lane.to.data(), cluster.hostOf(lane.via)}].push_back(&lane);
  for (auto &[key, some] : neighbours) {
    std::ranges::sort(some, {}, &Lane::via);
    double total = 0;
    for (Lane *lane : some)
      lane->rail = (total += static_cast<double>(lane->bytes)) -
                   static_cast<double>(lane->bytes) / 2;
    for (Lane *lane : some) {
      lane->rail /= total;
      lane->share = static_cast<double>(lane->bytes) / total;
    }
  }
  std::ranges::stable_sort(lanes, {}, [](const Lane &lane) {
    return std::pair(lane.rail, lane.via);
  });

  areas.resize(audiences.size());
  for (Lane &lane : lanes) {
    for (size_t route : lane.routes)
      laneOf[route] = &lane;
    lane.atTakers.resize(lane.audiences->size());
    for (size_t place = 0; size_t audience : *lane.audiences)
      areas[audience].lanes.emplace_back(&lane, place++);
  }
  for (size_t index = 0; index < audiences.size(); ++index)
    orderFlows(audiences[index], areas[index]);
}

/// A lane that is more than one rail's share of its host takes another of its
/// rails to each audience.
void PipelineLayout::orderFlows(Audience &audience, Area &area) {
  auto takers = static_cast<double>(audience.takers.size());
  auto isWide = [&](const auto &flow) {
    return flow.first->share * takers > 1.5 &&
           flow.first->audiences->size() >= 2 * audience.takers.size();
  };
  if (std::ranges::any_of(area.lanes, isWide))
    std::ranges::stable_sort(area.lanes, {}, [&](const auto &flow) {
      auto [lane, place] = flow;
      double turn = static_cast<double>(place) /
                        static_cast<double>(lane->audiences->size()) +
                    std::numbers::phi * cluster.hostOf(lane->via);
      return lane->rail +
             (isWide(flow) ? lane->share * (std::fmod(turn, 1) - 0.5) : 0);
    });
  for (auto [lane, place] : area.lanes)
    audience.flows.push_back({lane->via, lane->bytes});
}

void PipelineLayout::placeArea(const Audience &audience, Area &area) {
  int64_t end = 0;
  for (Rank taker : audience.takers)
    end = std::max(end, used[taker]);
  for (size_t flow : area.order) {
    auto [lane, place] = area.lanes[flow];
    lane->atTakers[place] = end;
    for (auto [entry, bytes] : audience.flows[flow].portions) {
      if (area.stretches.empty() || area.stretches.back().entry != entry)
        area.stretches.push_back({entry, {end, end}});
      area.stretches.back().bytes.hi = end += bytes;
    }
  }
  for (Rank taker : audience.takers)
    used[taker] = end;
}

void PipelineLayout::placeRest() {
  for (size_t index = 0; index < audiences.size(); ++index)
    for (Stretch &stretch : areas[index].stretches)
      stretch.atEntry = contains(audiences[index].takers, stretch.entry)
                            ? stretch.bytes.lo
                            : take(stretch.entry, stretch.bytes.size());
  for (Lane &lane : lanes) {
    lane.isUniform =
        std::ranges::adjacent_find(lane.atTakers, std::not_equal_to()) ==
        lane.atTakers.end();
    // Only one step may read a place, so a relay that has other takers on its
    // host sends itself a copy for them.
    auto alone = std::ranges::find_if(*lane.audiences, [&](size_t index) {
      return std::ranges::equal(audiences[index].takers, std::array{lane.via});
    });
    lane.atRelay = alone != lane.audiences->end()
                       ? lane.atTakers[alone - lane.audiences->begin()]
                       : take(lane.via, lane.bytes);
    for (size_t route : lane.routes)
      atOrigin[route] = routes[route].from == lane.via
                            ? lane.atRelay + inLane[route]
                            : take(*routes[route].from, windows[route]);
  }
  for (size_t route = 0; route < routes.size(); ++route) {
    if (laneOf[route])
      continue;
    for (Rank rank : routes[route].to)
      atOrigin[route] = std::max(atOrigin[route], used[rank]);
    for (Rank rank : routes[route].to)
      used[rank] = atOrigin[route] + windows[route];
  }
}

std::vector<int64_t> PipelineLayout::unpackOffsets(size_t route) const {
  const Lane *lane = laneOf[route];
  if (!lane)
    return {atOrigin[route]};
  if (lane->isUniform)
    return {lane->atTakers.front() + inLane[route]};
  std::vector<int64_t> offsets;
  offsets.reserve(lane->to.size());
  for (size_t place = 0; place < lane->atTakers.size(); ++place)
    offsets.insert(offsets.end(),
                   audiences[(*lane->audiences)[place]].takers.size(),
                   lane->atTakers[place] + inLane[route]);
  return offsets;
}

std::array<std::vector<Forwarding>, NumHops> PipelineLayout::forwards() const {
  std::array<ForwardJoiner, NumHops> steps;
  for (const Lane &lane : lanes)
    for (size_t route : lane.routes)
      steps[ToRelay].add({*routes[route].from, lane.via, atOrigin[route],
                          lane.atRelay + inLane[route], windows[route]});

  for (size_t index = 0; index < audiences.size(); ++index) {
    const Area &area = areas[index];
    auto first = area.stretches.begin();
    for (size_t flow : area.order) {
      auto [lane, place] = area.lanes[flow];
      Range bytes{lane->atTakers[place], lane->atTakers[place] + lane->bytes};
      while (first->bytes.hi <= bytes.lo)
        ++first;
      for (auto stretch = first;
           stretch != area.stretches.end() && stretch->bytes.lo < bytes.hi;
           ++stretch) {
        Range part = intersect(bytes, stretch->bytes);
        steps[AcrossHosts].add(
            {lane->via, stretch->entry, lane->atRelay + part.lo - bytes.lo,
             stretch->atEntry + part.lo - stretch->bytes.lo, part.size()});
      }
    }
    for (const auto &[entry, bytes, atEntry] : area.stretches)
      for (Rank taker : audiences[index].takers)
        steps[InsideHost].add({entry, taker, atEntry, bytes.lo, bytes.size()});
  }
  return {steps[ToRelay].finish(), steps[AcrossHosts].finish(),
          steps[InsideHost].finish()};
}

} // namespace reshard
