#include "runtime/plan/Pipelining.h"

namespace reshard {

/// Sorts the ranges, makes them disjoint, and joins neighbours of one lag.
static void tidy(std::vector<Landing> &ranges) {
  std::ranges::sort(ranges, {}, &Landing::bytes);
  std::vector<Landing> joined;
  for (Landing next : ranges) {
    int64_t end = joined.empty() ? -1 : joined.back().bytes.hi;
    if (next.bytes.lo <= end && next.lag == joined.back().lag)
      joined.back().bytes.hi = std::max(end, next.bytes.hi);
    else if (next.bytes.hi > end)
      joined.push_back(
          {{std::max(next.bytes.lo, end), next.bytes.hi}, next.lag});
  }
  ranges = std::move(joined);
}

static auto firstPast(const std::vector<Landing> &ranges, int64_t offset) {
  return std::ranges::upper_bound(
      ranges, offset, {}, [](const Landing &range) { return range.bytes.hi; });
}

SlotTimes::SlotTimes(const Layouts &layouts, const Phase &phase, Rank rank) {
  for (int64_t lag = 0; lag < std::ssize(phase.steps); ++lag)
    for (const auto &[from, offset, bytes, to] : phase.steps[lag].forwards) {
      if (from == rank)
        sent.push_back({{offset, offset + bytes}, lag});
      Ranks ranks = layouts.rankSets[to.ranks];
      if (auto found = std::ranges::lower_bound(ranks, rank);
          found != ranks.end() && *found == rank) {
        int64_t start = to.offsetAt(found - ranks.begin());
        received.push_back({{start, start + bytes}, lag});
      }
    }
  tidy(sent);
  tidy(received);
}

int64_t SlotTimes::packLag(Range window) const {
  auto found = firstPast(sent, window.lo);
  return found != sent.end() && found->bytes.lo < window.hi ? found->lag : 0;
}

std::vector<Landing> SlotTimes::arrivals(Range window) const {
  std::vector<Landing> parts;
  for (auto next = firstPast(received, window.lo);
       next != received.end() && next->bytes.lo < window.hi; ++next) {
    Range bytes = intersect(next->bytes, window);
    parts.push_back({{bytes.lo - window.lo, bytes.hi - window.lo}, next->lag});
  }
  if (parts.empty())
    parts.push_back({{0, window.size()}, packLag(window)});
  return parts;
}

} // namespace reshard
