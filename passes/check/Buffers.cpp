#include "passes/check/Coverage.h"
#include "passes/check/ExactCover.h"
#include "passes/check/Finding.h"

namespace reshard {
namespace {

constexpr int64_t maxRunsPerBuffer = int64_t{1} << 22;

/// A buffer seen as a box: its members, and the flat elements of each.
Box footprint(Range layers, Range experts, Range elements) {
  return {{layers, experts, elements, Range{}}};
}

/// Appends the contiguous runs that `piece` occupies.
void addRuns(const Buffer &buffer, const Piece &piece, std::vector<Box> &runs) {
  Range layers;
  Range experts;
  std::vector<std::pair<int64_t, int64_t>> loops;
  for (int dim = 0; dim < numDims; ++dim) {
    int64_t size = piece.box[dim].size();
    if (dim == Layer && buffer.perLayer())
      layers = {piece.firstLayer, piece.firstLayer + size};
    else if (dim == Expert && buffer.perExpert())
      experts = {piece.firstExpert, piece.firstExpert + size};
    else if (size > 1)
      loops.emplace_back(piece.strides[dim], size);
  }
  std::ranges::sort(loops);

  int64_t length = 1;
  std::vector<int64_t> starts{piece.offset};
  for (auto [stride, size] : loops) {
    if (stride == length && starts.size() == 1) {
      length *= size;
      continue;
    }
    int64_t known = std::ssize(starts);
    if (known * size + std::ssize(runs) > maxRunsPerBuffer)
      throw Finding(&piece, "the pieces of ", buffer.name, " lie in more than ",
                    maxRunsPerBuffer, " separate runs, which is the limit");
    for (int64_t i = known; i < known * size; ++i)
      starts.push_back(starts[i - known] + stride);
  }
  for (int64_t start : starts)
    runs.push_back(footprint(layers, experts, {start, start + length}));
}

/// Adds the gaps between `runs`, which must come to the kept elements.
std::vector<Box> withKept(const Buffer &buffer, Rank rank,
                          std::span<const Box> runs) {
  std::vector<Range> ranges{{buffer.elements(), buffer.elements()}};
  for (const Box &run : runs)
    ranges.push_back(run[Row]);
  std::ranges::sort(ranges);
  std::vector<Box> all(runs.begin(), runs.end());
  int64_t next = 0, gaps = 0;
  for (Range range : ranges) {
    if (range.lo > next) {
      all.push_back(footprint(buffer.layers, buffer.experts, {next, range.lo}));
      gaps += range.lo - next;
    }
    next = std::max(next, range.hi);
  }
  if (gaps != buffer.kept)
    throw Finding(&buffer, "on rank ", rank, ", ", gaps, " elements of ",
                  buffer.name, " are in no piece or padding, but it keeps ",
                  buffer.kept);
  return all;
}

void checkTiled(const Layouts &layouts, const Buffer &buffer,
                const ByRankSet<Box> &runs) {
  Box whole = footprint(buffer.layers, buffer.experts, {0, buffer.elements()});
  forEachRankClass(
      layouts.rankSets, layouts.rankSets[buffer.ranks], runs,
      [&](Rank rank, std::span<const Box> own) {
        if (auto fault =
                buffer.kept == 0
                    ? findCoverFault(whole, own)
                    : findCoverFault(whole, withKept(buffer, rank, own)))
          throw Finding(
              &buffer, "on rank ", rank, ", element ", fault->at[Row], " of ",
              instanceName(buffer.name, fault->at[Layer], fault->at[Expert]),
              " is in ", fault->count,
              " pieces or paddings; it must be in exactly one");
      });
}

void requireDistinct(Rank rank, std::span<const Buffer *const> namesakes) {
  for (size_t i = 0; i < namesakes.size(); ++i)
    for (const Buffer *other : namesakes.first(i)) {
      Range layers = intersect(namesakes[i]->layers, other->layers);
      Range experts = intersect(namesakes[i]->experts, other->experts);
      if (!layers.empty() && !experts.empty())
        throw Finding(namesakes[i], "rank ", rank, " has two buffers named ",
                      instanceName(other->name, layers.lo, experts.lo))
            .note(other, "the other is here");
    }
}

void checkDistinct(const Layouts &layouts) {
  std::map<std::tuple<Side, int32_t, int32_t, std::string_view>,
           ByRankSet<const Buffer *>>
      byName;
  for (const Buffer &buffer : layouts.buffers)
    if (buffer.side != Side::Workspace)
      byName[{buffer.side, buffer.chunk, buffer.batch, buffer.name}]
            [buffer.ranks]
                .push_back(&buffer);

  std::vector<Rank> world(layouts.worldSize);
  std::ranges::generate(world, [next = 0]() mutable { return next++; });
  for (const auto &[key, namesakes] : byName)
    forEachRankClass(layouts.rankSets, world, namesakes, requireDistinct);
}

} // namespace

void checkBuffers(const Layouts &layouts) {
  checkDistinct(layouts);
  std::vector<std::vector<const Piece *>> pieces(layouts.buffers.size());
  std::vector<std::vector<const Padding *>> paddings(layouts.buffers.size());
  for (const Piece &piece : layouts.pieces)
    pieces[piece.buffer].push_back(&piece);
  for (const Padding &padding : layouts.paddings)
    paddings[padding.buffer].push_back(&padding);

  for (size_t id = 0; id < layouts.buffers.size(); ++id) {
    const Buffer &buffer = layouts.buffers[id];
    if (buffer.side == Side::Train || buffer.elements() == 0)
      continue;
    ByRankSet<Box> runs;
    for (const Piece *piece : pieces[id])
      addRuns(buffer, *piece, runs[piece->ranks]);
    for (const Padding *padding : paddings[id])
      runs[padding->ranks].push_back(
          footprint(buffer.layers, buffer.experts, padding->elements));
    checkTiled(layouts, buffer, runs);
  }
}

} // namespace reshard
