#include "passes/support/Relayed.h"

namespace reshard {

/// The bytes of each rank's slot that it supplies to collectives, as ends by
/// start.
static std::map<Rank, std::map<int64_t, int64_t>>
collectiveAreas(const Plan &plan, const Phase &phase) {
  std::map<Rank, std::map<int64_t, int64_t>> areas;
  for (const Step &step : phase.steps)
    for (const Collective &collective : step.collectives) {
      Ranks group = plan.layouts.rankSets[plan.groups[collective.group]];
      for (int64_t member = 0; member < std::ssize(group); ++member) {
        bool gathers = collective.kind == CollectiveKind::AllGather;
        if (!gathers && group[member] != collective.root)
          continue;
        int64_t start =
            collective.offset + (gathers ? member * collective.bytes : 0);
        int64_t &end = areas[group[member]][start];
        end = std::max(end, start + collective.bytes);
      }
    }
  // From here on, an entry has the furthest end of those that start no later.
  for (auto &[rank, ends] : areas)
    for (int64_t furthest = 0; auto &[start, end] : ends)
      end = furthest = std::max(furthest, end);
  return areas;
}

std::vector<Id> relayedStreams(const Plan &plan, const Phase &phase) {
  const RankSets &sets = plan.layouts.rankSets;
  auto areas = collectiveAreas(plan, phase);
  auto entersCollective = [&](const Places &places) {
    Ranks ranks = sets[places.ranks];
    for (size_t i = 0; i < ranks.size() && !areas.empty(); ++i) {
      const auto &ends = areas[ranks[i]];
      auto next = ends.upper_bound(places.offsetAt(i));
      if (next != ends.begin() && std::prev(next)->second > places.offsetAt(i))
        return true;
    }
    return false;
  };

  std::vector<Id> relayed;
  for (Id id = 0; id < std::ssize(phase.streams); ++id)
    if (const Stream &stream = phase.streams[id];
        phase.pipelined ? stream.pack.ranks != stream.unpack.ranks
                        : entersCollective(stream.pack))
      relayed.push_back(id);
  for (const Step &step : phase.steps)
    for (const Send &send : step.sends) {
      Ranks origins = sets[phase.streams[send.stream].pack.ranks];
      if (origins.size() != 1 || origins.front() != send.from ||
          entersCollective(send.to))
        relayed.push_back(send.stream);
    }
  makeSet(relayed);
  return relayed;
}

} // namespace reshard
