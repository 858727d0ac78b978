#include "passes/check/StagingTrace.h"

#include "passes/check/Finding.h"
#include "runtime/plan/Slices.h"

#include <set>

namespace reshard {
namespace {

/// A stream's window at an offset.
struct Item {
  int64_t offset;
  Id stream;
  auto operator<=>(const Item &) const = default;
};

/// What a collective leaves on all its members. Sharing it keeps the trace
/// linear in the number of ranks.
struct Block {
  std::vector<Item> items;
  int64_t payload = 0;
};

/// A written range of a slot: one window, or a block.
struct Extent {
  Range bytes;
  Id stream = noId;
  Id block = noId;
  auto operator<=>(const Extent &) const = default;
};

class Tracer {
public:
  Tracer(const Plan &plan, const Phase &phase)
      : plan(plan), sets(plan.layouts.rankSets), phase(phase) {}

  StagingTrace run() {
    for (Id id = 0; id < std::ssize(phase.streams); ++id)
      write(&phase.streams[id].pack, id, phase.streams[id].pack);
    for (const Step &step : phase.steps)
      trace(step);
    for (Id id = 0; id < std::ssize(phase.streams); ++id)
      unpack(id);
    for (const Step &step : phase.steps)
      for (const Send &send : step.sends)
        if (!relayed.contains(send.stream) &&
            !sets.includes(phase.streams[send.stream].unpack.ranks,
                           send.to.ranks))
          throw Finding(&send, name(send.stream),
                        " is sent to a rank that does not use it");
    return {{relayed.begin(), relayed.end()}, std::move(payloads)};
  }

private:
  /// Extents by where they end.
  using Extents = std::map<int64_t, Extent>;

  std::string name(Id stream) const {
    const Move &move = phase.streams[stream].moves.front();
    const Layouts &layouts = plan.layouts;
    return concat("the stream of ",
                  layouts.tensors[layouts.pieces[move.source].tensor].name, " ",
                  move.box);
  }

  std::vector<Extent> overlapping(Rank rank, Range bytes) {
    std::vector<Extent> found;
    Extents &slot = slots[rank];
    for (auto at = slot.upper_bound(bytes.lo);
         at != slot.end() && at->second.bytes.lo < bytes.hi; ++at)
      found.push_back(at->second);
    return found;
  }

  bool holds(const Extent &extent, Item item) const {
    if (extent.block == noId)
      return Item{extent.bytes.lo, extent.stream} == item;
    return std::ranges::binary_search(blocks[extent.block].items, item);
  }

  Extent require(Site reader, Rank rank, Item item, const char *use) {
    for (const Extent &extent :
         overlapping(rank, {item.offset, item.offset + 1}))
      if (holds(extent, item))
        return extent;
    Finding finding(reader, "rank ", rank, " ", use, " ", name(item.stream),
                    " from offset ", item.offset, ", where it has not arrived");
    finding.notes.push_back(
        {&phase.streams[item.stream].pack, "it is packed here"});
    for (const Step &step : phase.steps)
      for (const Send &send : step.sends)
        if (send.stream == item.stream && contains(sets[send.to.ranks], rank))
          finding.notes.push_back(
              {&send,
               "this sends it there, but too late or to another offset"});
    throw std::move(finding);
  }

  [[noreturn]] void overwritten(Site writer, Rank rank, int64_t offset,
                                const Extent &old) const {
    Finding finding(writer, "on rank ", rank, ", staging at offset ", offset,
                    " is overwritten within a round");
    if (old.block == noId)
      finding.notes.push_back(
          {&phase.streams[old.stream], "it holds the window of this stream"});
    throw std::move(finding);
  }

  void write(Site writer, Id stream, const Places &places) {
    Ranks ranks = sets[places.ranks];
    for (size_t i = 0; i < ranks.size(); ++i) {
      Range bytes{places.offsetAt(i),
                  places.offsetAt(i) + phase.streams[stream].window};
      for (const Extent &old : overlapping(ranks[i], bytes))
        overwritten(writer, ranks[i], bytes.lo, old);
      slots[ranks[i]][bytes.hi] = {bytes, stream};
    }
  }

  /// The part of the area that a member supplies.
  static Range laneOf(const Collective &collective, Ranks group,
                      size_t member) {
    int64_t start = collective.offset;
    if (collective.kind == CollectiveKind::AllGather)
      start += static_cast<int64_t>(member) * collective.bytes;
    else if (group[member] != collective.root)
      return {0, 0};
    return {start, start + collective.bytes};
  }

  Id blockOf(const std::vector<Extent> &extents) {
    auto [entry, isNew] = blockIds.try_emplace(extents, std::ssize(blocks));
    if (!isNew)
      return entry->second;
    Block block;
    for (const Extent &extent : extents) {
      if (extent.block == noId) {
        block.items.push_back({extent.bytes.lo, extent.stream});
        block.payload += payloadBytes(phase.streams[extent.stream].moves);
        relayed.insert(extent.stream);
      } else {
        std::ranges::copy(blocks[extent.block].items,
                          std::back_inserter(block.items));
        block.payload += blocks[extent.block].payload;
      }
    }
    blocks.push_back(std::move(block));
    return entry->second;
  }

  /// What the collective will leave in its area.
  Extent gather(const Collective &collective) {
    Ranks group = sets[plan.groups[collective.group]];
    Range area{collective.offset, collective.offset};
    std::vector<Extent> supplied;
    for (size_t member = 0; member < group.size(); ++member) {
      Range lane = laneOf(collective, group, member);
      area.hi = std::max(area.hi, lane.hi);
      for (const Extent &extent : overlapping(group[member], lane)) {
        if (!lane.contains(extent.bytes))
          throw Finding(&collective, "a collective cuts through what rank ",
                        group[member], " has at offset ", extent.bytes.lo);
        supplied.push_back(extent);
      }
    }
    Id block = blockOf(supplied);
    payloads.push_back(blocks[block].payload);
    return {area, noId, block};
  }

  void scatter(const Collective &collective, const Extent &result,
               const std::set<std::pair<Rank, int64_t>> &fresh) {
    Ranks group = sets[plan.groups[collective.group]];
    for (size_t member = 0; member < group.size(); ++member) {
      Rank rank = group[member];
      Range lane = laneOf(collective, group, member);
      for (const Extent &old : overlapping(rank, result.bytes)) {
        bool survives =
            lane.contains(old.bytes) ||
            (old.block == noId && holds(result, {old.bytes.lo, old.stream}));
        if (!survives || fresh.contains({rank, old.bytes.lo}))
          overwritten(&collective, rank, old.bytes.lo, old);
        slots[rank].erase(old.bytes.hi);
      }
      slots[rank][result.bytes.hi] = result;
    }
  }

  /// Every read comes before every write, as a step's transfers are unordered.
  void trace(const Step &step) {
    for (const Send &send : step.sends) {
      require(&send, send.from, {send.offset, send.stream}, "sends");
      Ranks origins = sets[phase.streams[send.stream].pack.ranks];
      if (origins.size() != 1 || origins.front() != send.from)
        relayed.insert(send.stream);
    }
    std::vector<Extent> results;
    results.reserve(step.collectives.size());
    for (const Collective &collective : step.collectives)
      results.push_back(gather(collective));

    std::set<std::pair<Rank, int64_t>> fresh;
    for (size_t i = 0; i < results.size(); ++i) {
      const Collective &collective = step.collectives[i];
      scatter(collective, results[i], fresh);
      for (Rank rank : sets[plan.groups[collective.group]])
        fresh.insert({rank, collective.offset});
    }
    for (const Send &send : step.sends)
      write(&send, send.stream, send.to);
  }

  void unpack(Id id) {
    const Stream &stream = phase.streams[id];
    Ranks ranks = sets[stream.unpack.ranks];
    Ranks origins = sets[stream.pack.ranks];
    for (size_t i = 0; i < origins.size(); ++i) {
      auto found = std::ranges::lower_bound(ranks, origins[i]);
      if (found != ranks.end() && *found == origins[i] &&
          stream.unpack.offsetAt(found - ranks.begin()) !=
              stream.pack.offsetAt(i))
        throw Finding(&stream.unpack, "rank ", origins[i],
                      " packs and unpacks ", name(id), " at different offsets")
            .note(&stream.pack, "it is packed here");
    }

    bool uniform = stream.unpack.offsets.size() == 1;
    Extents &common = commonBlocks[stream.unpack.ranks];
    Item first{stream.unpack.offsets.front(), id};
    if (auto known = common.upper_bound(first.offset);
        uniform && known != common.end() && holds(known->second, first))
      return;
    Extent extent = require(&stream.unpack, ranks.front(), first, "unpacks");
    for (size_t i = 1; i < ranks.size(); ++i)
      uniform &= require(&stream.unpack, ranks[i],
                         {stream.unpack.offsetAt(i), id}, "unpacks") == extent;
    if (uniform && extent.block != noId)
      common[extent.bytes.hi] = extent;
  }

  const Plan &plan;
  const RankSets &sets;
  const Phase &phase;
  std::map<Rank, Extents> slots;
  std::vector<Block> blocks;
  std::map<std::vector<Extent>, Id> blockIds;
  /// For each rank set, the blocks that all its ranks are known to end with.
  std::map<Id, Extents> commonBlocks;
  std::set<Id> relayed;
  std::vector<int64_t> payloads;
};

} // namespace

StagingTrace traceStaging(const Plan &plan, const Phase &phase) {
  return Tracer(plan, phase).run();
}

} // namespace reshard
