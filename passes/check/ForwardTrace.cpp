// Every byte of every window has a number, and a slot is traced as runs of
// numbers. Windows are numbered in the order in which their first taker has
// them, so those that travel together stay one run.

#include "passes/check/ForwardTrace.h"

#include "passes/check/Finding.h"

#include <numeric>

namespace reshard {
namespace {

/// Bytes of a slot, whose numbers count up from `first`.
struct Run {
  Range bytes;
  int64_t first = 0;
  /// The step that may read it. For a packed window, none until one has.
  std::optional<size_t> reader;
  bool packed = false;
  Site writer;
};

class ForwardTracer {
public:
  ForwardTracer(const Plan &plan, const Phase &phase)
      : layouts(plan.layouts), sets(layouts.rankSets), phase(phase),
        firsts(phase.streams.size()), order(phase.streams.size()),
        slots(layouts.worldSize) {}

  std::vector<Id> run() {
    number();
    std::vector<Id> relayed;
    for (Id id = 0; id < std::ssize(phase.streams); ++id)
      if (pack(id))
        relayed.push_back(id);
    for (size_t step = 0; step < phase.steps.size(); ++step)
      trace(step);
    for (auto next = order.begin(); next != order.end();) {
      auto last = std::adjacent_find(
          next, order.end(), [&](Id a, Id b) { return !areNeighbours(a, b); });
      auto end = last == order.end() ? last : last + 1;
      unpack({next, end});
      next = end;
    }
    return relayed;
  }

private:
  /// Runs by where they end.
  using Slot = std::map<int64_t, Run>;

  void number() {
    std::iota(order.begin(), order.end(), 0);
    std::ranges::sort(order, {}, [&](Id id) {
      const Places &unpack = phase.streams[id].unpack;
      return std::tuple(unpack.ranks, unpack.offsets.front(), id);
    });
    int64_t next = 0;
    for (Id id : order) {
      firsts[id] = next;
      if (__builtin_add_overflow(next, phase.streams[id].window, &next))
        refuse("the windows of a phase are too large");
    }
  }

  /// Whether `b` follows `a` on every rank that unpacks either.
  bool areNeighbours(Id a, Id b) const {
    const Stream &first = phase.streams[a];
    const Places &second = phase.streams[b].unpack;
    return first.unpack.ranks == second.ranks &&
           std::ranges::equal(
               first.unpack.offsets, second.offsets,
               [&](int64_t x, int64_t y) { return x + first.window == y; });
  }

  std::string name(Id stream) const {
    const Move &move = phase.streams[stream].moves.front();
    return concat("the stream of ",
                  layouts.tensors[layouts.pieces[move.source].tensor].name, " ",
                  move.box);
  }

  void write(Rank rank, const Run &run) {
    Slot &slot = slots[rank];
    auto next = slot.upper_bound(run.bytes.lo);
    if (next != slot.end() && next->second.bytes.lo < run.bytes.hi)
      throw Finding(run.writer, "on rank ", rank, ", staging at offset ",
                    std::max(run.bytes.lo, next->second.bytes.lo),
                    " is overwritten within a round")
          .note(next->second.writer, "it holds what this wrote");
    slot.emplace_hint(next, run.bytes.hi, run);
  }

  /// Returns whether the stream leaves its origin.
  bool pack(Id id) {
    const Stream &stream = phase.streams[id];
    bool stays = stream.pack.ranks == stream.unpack.ranks;
    Ranks ranks = sets[stream.pack.ranks];
    for (size_t i = 0; i < ranks.size(); ++i) {
      int64_t offset = stream.pack.offsetAt(i);
      if (stays && offset != stream.unpack.offsetAt(i))
        throw Finding(&stream.unpack, "rank ", ranks[i], " packs and unpacks ",
                      name(id), " at different offsets")
            .note(&stream.pack, "it is packed here");
      // No step may read one that stays, since it may never really be packed.
      write(ranks[i], {{offset, offset + stream.window},
                       firsts[id],
                       stays ? std::optional(SIZE_MAX) : std::nullopt,
                       /*packed=*/true,
                       &stream.pack});
    }
    return !stays;
  }

  /// What the forward carries, counting from its start.
  std::vector<Run> read(const Forward &forward, size_t step) {
    std::vector<Run> runs;
    Slot &slot = slots[forward.from];
    int64_t end = forward.offset + forward.bytes;
    auto next = slot.upper_bound(forward.offset);
    for (int64_t at = forward.offset; at < end; at = next++->first) {
      if (next == slot.end() || next->second.bytes.lo > at)
        throw Finding(&forward, "rank ", forward.from, " forwards offset ", at,
                      ", where nothing has arrived");
      Run &run = next->second;
      if (run.reader.value_or(step) != step)
        throw Finding(&forward, "rank ", forward.from, " forwards offset ", at,
                      " in step ", step,
                      ", when it may hold another round's bytes")
            .note(run.writer,
                  run.packed
                      ? "only one step may read what is packed here, if it is "
                        "for other ranks"
                      : "only the next step may read what this delivers");
      run.reader = step;
      Range bytes{at - forward.offset,
                  std::min(run.bytes.hi, end) - forward.offset};
      int64_t first = run.first + at - run.bytes.lo;
      if (!runs.empty() &&
          runs.back().first + runs.back().bytes.size() == first)
        runs.back().bytes.hi = bytes.hi;
      else
        runs.push_back({bytes, first, step + 1, /*packed=*/false, &forward});
    }
    return runs;
  }

  /// Every read comes before every write, as a step's transfers are unordered.
  void trace(size_t step) {
    const std::vector<Forward> &forwards = phase.steps[step].forwards;
    std::vector<std::vector<Run>> carried;
    carried.reserve(forwards.size());
    for (const Forward &forward : forwards)
      carried.push_back(read(forward, step));
    for (size_t index = 0; index < forwards.size(); ++index) {
      const Places &to = forwards[index].to;
      Ranks ranks = sets[to.ranks];
      for (size_t i = 0; i < ranks.size(); ++i)
        for (Run run : carried[index]) {
          run.bytes = {run.bytes.lo + to.offsetAt(i),
                       run.bytes.hi + to.offsetAt(i)};
          write(ranks[i], run);
        }
    }
  }

  /// The streams are neighbours.
  void unpack(std::span<const Id> streams) {
    const Places &places = phase.streams[streams.front()].unpack;
    int64_t first = firsts[streams.front()];
    int64_t bytes =
        firsts[streams.back()] + phase.streams[streams.back()].window - first;
    Ranks ranks = sets[places.ranks];
    for (size_t i = 0; i < ranks.size(); ++i) {
      const Slot &slot = slots[ranks[i]];
      int64_t start = places.offsetAt(i);
      auto next = slot.upper_bound(start);
      for (int64_t at = start; at < start + bytes; at = next++->first) {
        if (next != slot.end() && next->second.bytes.lo <= at &&
            next->second.first - next->second.bytes.lo == first - start)
          continue;
        Id id = *std::prev(std::ranges::upper_bound(
            streams, first + at - start, {},
            [&](Id stream) { return firsts[stream]; }));
        const Stream &stream = phase.streams[id];
        throw Finding(&stream.unpack, "rank ", ranks[i], " unpacks ", name(id),
                      " from offset ", at, ", where it has not arrived")
            .note(&stream.pack, "it is packed here");
      }
    }
  }

  const Layouts &layouts;
  const RankSets &sets;
  const Phase &phase;
  /// By stream, the number of its window's first byte.
  std::vector<int64_t> firsts;
  /// The streams, by that number.
  std::vector<Id> order;
  std::vector<Slot> slots;
};

} // namespace

std::vector<Id> traceForwards(const Plan &plan, const Phase &phase) {
  return ForwardTracer(plan, phase).run();
}

} // namespace reshard
