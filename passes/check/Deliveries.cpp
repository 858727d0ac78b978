#include "passes/check/Coverage.h"
#include "passes/check/ExactCover.h"
#include "passes/check/Finding.h"
#include "runtime/plan/Conversion.h"
#include "runtime/plan/Mesh.h"

#include <map>

namespace reshard {
namespace {

struct Delivery {
  const Move *move;
  size_t phase;
  /// The phases before this one were unpacked when the move was packed.
  size_t settledBefore;
};

std::string nameElement(const Tensor &tensor, const Point &at) {
  return concat(instanceName(tensor.name, at[Layer], at[Expert]), "[", at[Row],
                tensor.shape.size() > 1 ? concat(", ", at[Col]) : "", "]");
}

/// The elements of `weight` in the given blocks.
Box elementsOf(Box blocks, const Tensor &weight, const Encoding &encoding) {
  for (int dim : {Row, Col})
    blocks[dim] = {blocks[dim].lo * encoding.edge(dim),
                   blocks[dim].hi * encoding.edge(dim)};
  return intersect(blocks, weight.bounds());
}

class DeliveryChecker {
public:
  explicit DeliveryChecker(const Plan &plan)
      : plan(plan), layouts(plan.layouts), deliveries(layouts.pieces.size()),
        served(servedRanks(layouts)) {}

  void run() {
    findUnmergedAdapters();
    for (size_t phase = 0; phase < plan.phases.size(); ++phase)
      walk(phase);
    for (Id id = 0; id < std::ssize(layouts.pieces); ++id) {
      const Piece &piece = layouts.pieces[id];
      if (isScaleTable(piece))
        checkScales(id);
      else if (layouts.bufferOf(piece).side != Side::Train)
        checkWrittenOnce(id);
    }
  }

private:
  bool isScaleTable(const Piece &piece) const {
    return layouts.bufferOf(piece).side == Side::Workspace &&
           layouts.tensors[piece.tensor].role == TensorRole::BlockScale;
  }

  const std::string &nameOf(Id piece) const {
    return layouts.tensors[layouts.pieces[piece].tensor].name;
  }

  /// Weights whose adapters reach the rollout only by being merged.
  void findUnmergedAdapters() {
    for (const Tensor &tensor : layouts.tensors)
      if (tensor.role == TensorRole::LoraB)
        for (Range layers : tensor.layers)
          mustMerge.emplace(tensor.base, layers);
    for (const Piece &piece : layouts.pieces) {
      const Tensor &tensor = layouts.tensors[piece.tensor];
      if (tensor.role == TensorRole::LoraB &&
          layouts.bufferOf(piece).side == Side::Rollout)
        mustMerge.erase(tensor.base);
    }
  }

  void walk(size_t index) {
    const Phase &phase = plan.phases[index];
    if (phase.waits)
      settledBefore = index;
    for (Id id : phase.measures) {
      readWeight(id);
      if (!measures.try_emplace(layouts.pieces[id].scales, id, index).second)
        throw Finding(&layouts.pieces[id], "a scale table of ", nameOf(id),
                      " is measured twice");
    }
    for (const Stream &stream : phase.streams) {
      for (const Move &move : stream.moves) {
        checkPrecision(move);
        read(move);
        deliveries[move.target][stream.unpack.ranks].push_back(
            {&move, index, settledBefore});
      }
    }
  }

  void checkPrecision(const Move &move) const {
    DType from = readingOf(layouts, layouts.pieces[move.source]).dtype;
    DType to = layouts.bufferOf(layouts.pieces[move.target]).dtype;
    if (move.wire != from && move.wire != to)
      throw Finding(&move, nameOf(move.source),
                    " would lose precision on the wire, as ",
                    dtypeName(move.wire), " between ", dtypeName(from), " and ",
                    dtypeName(to))
          .note(&layouts.bufferOf(layouts.pieces[move.source]),
                "it comes from here")
          .note(&layouts.bufferOf(layouts.pieces[move.target]),
                "and goes here");
  }

  /// Notes that the current phase relies on a workspace piece being complete.
  void rely(Id piece) {
    if (piece != noId)
      dueBefore.try_emplace(piece, settledBefore);
  }

  void readWeight(Id id) {
    const Piece &piece = layouts.pieces[id];
    auto [first, last] = mustMerge.equal_range(piece.tensor);
    auto adapters = std::count_if(first, last, [&](const auto &adapted) {
      return !intersect(adapted.second, piece.box[Layer]).empty();
    });
    if (adapters > 1)
      throw Finding(&piece, nameOf(id),
                    " is read with only one of its adapters");
    if ((adapters == 1) != (piece.loraA != noId))
      throw Finding(&piece, nameOf(id),
                    piece.loraA == noId ? " is read without its LoRA factors"
                                        : " would get its adapter twice");
    rely(piece.loraA);
    rely(piece.loraB);
  }

  void read(const Move &move) {
    const Piece &source = layouts.pieces[move.source];
    if (isScaleTable(layouts.pieces[move.target])) {
      if (!measures.contains(move.source))
        throw Finding(&move, nameOf(move.source),
                      " is exchanged before it is measured");
    } else if (layouts.bufferOf(source).side == Side::Workspace) {
      rely(move.source);
    } else {
      readWeight(move.source);
      if (conversionOf(layouts, move) == Conversion::Quantize)
        rely(source.scales);
    }
  }

  std::vector<Rank> takersOf(const Piece &piece) const {
    std::vector<Rank> takers;
    bool forAll = layouts.bufferOf(piece).side != Side::Rollout;
    std::ranges::copy_if(
        layouts.rankSets[piece.ranks], std::back_inserter(takers),
        [&](Rank rank) { return forAll || contains(served, rank); });
    return takers;
  }

  /// Calls `check` with the deliveries to each class of the piece's takers.
  template <typename Check> void forEachHolder(Id id, Check check) const {
    auto due = dueBefore.find(id);
    forEachRankClass(
        layouts.rankSets, takersOf(layouts.pieces[id]), deliveries[id],
        [&](Rank rank, std::span<const Delivery> own) {
          for (const Delivery &delivery : own)
            if (due != dueBefore.end() && delivery.phase >= due->second)
              throw Finding(&layouts.pieces[id], "on rank ", rank, ", ",
                            nameOf(id), " is read before it has arrived")
                  .note(delivery.move, "this move is too late, or its reader's "
                                       "phase lacks `waits`");
          check(rank, own);
        });
  }

  void checkWrittenOnce(Id id) const {
    const Piece &piece = layouts.pieces[id];
    forEachHolder(id, [&](Rank rank, std::span<const Delivery> own) {
      std::vector<Box> boxes;
      for (const Delivery &delivery : own)
        boxes.push_back(delivery.move->box);
      if (auto fault = findCoverFault(piece.box, boxes))
        throw describeFault(piece, rank, *fault, own);
    });
  }

  Finding describeFault(const Piece &piece, Rank rank, const CoverFault &fault,
                        std::span<const Delivery> own) const {
    std::string element =
        concat("on rank ", rank, ", ",
               nameElement(layouts.tensors[piece.tensor], fault.at));
    if (fault.count == 0)
      return Finding(&piece, element, " is never written")
          .note(&layouts.bufferOf(piece), "it would go stale in this buffer");
    Finding finding(Site(), element, " is written ", fault.count, " times");
    for (const Delivery &delivery : own) {
      bool writes = true;
      for (int dim = 0; dim < numDims; ++dim)
        writes &= delivery.move->box[dim].contains(fault.at[dim]);
      if (writes)
        finding.notes.push_back({delivery.move, "it is also written here"});
    }
    finding.site = finding.notes.back().site;
    finding.notes.back() = {&piece, "it lies in this piece"};
    return finding;
  }

  /// Every element of every block must have been measured by someone whose
  /// result reaches this table.
  void checkScales(Id id) {
    if (!dueBefore.contains(id))
      return;
    const Piece &table = layouts.pieces[id];
    auto measure = measures.find(id);
    if (measure == measures.end() || measure->second.second >= dueBefore.at(id))
      throw Finding(&table, nameOf(id), " is read before it has been measured");
    const Tensor &scales = layouts.tensors[table.tensor];
    const Tensor &weight = layouts.tensors[scales.base];
    forEachHolder(id, [&](Rank rank, std::span<const Delivery> own) {
      std::vector<Box> seen{measured(id)};
      for (const Delivery &delivery : own) {
        Box elements = elementsMoved(*delivery.move);
        seen.push_back(
            passesOnAll(delivery, elements)
                ? elements
                : intersect(measured(delivery.move->source), elements));
      }
      if (!isCovered(elementsOf(table.box, weight, scales.encoding), seen))
        throw Finding(&table, "on rank ", rank, ", ", nameOf(id), " ",
                      table.box, " misses part of a block");
    });
  }

  /// Whether the delivery's source had by then heard of all these elements, on
  /// all its ranks, from those that measured them.
  bool passesOnAll(const Delivery &delivery, const Box &elements) {
    Id source = delivery.move->source;
    auto [entry, isNew] =
        heard.try_emplace({source, elements, delivery.settledBefore}, true);
    if (isNew)
      forEachHolder(source, [&](Rank, std::span<const Delivery> own) {
        std::vector<Box> seen{measured(source)};
        for (const Delivery &earlier : own)
          if (earlier.phase < delivery.settledBefore)
            seen.push_back(intersect(measured(earlier.move->source),
                                     elementsMoved(*earlier.move)));
        entry->second &= isCovered(elements, seen);
      });
    return entry->second;
  }

  /// The weights whose scales a move carries.
  Box elementsMoved(const Move &move) const {
    const Tensor &scales = layouts.tensors[layouts.pieces[move.target].tensor];
    return elementsOf(move.box, layouts.tensors[scales.base], scales.encoding);
  }

  /// The weights that have been measured into a table, on all its ranks.
  Box measured(Id table) const {
    const Piece &weights = layouts.pieces[measures.at(table).first];
    if (weights.ranks != layouts.pieces[table].ranks)
      throw Finding(&weights, nameOf(table),
                    " is not measured on all of its ranks");
    return weights.box;
  }

  const Plan &plan;
  const Layouts &layouts;
  std::vector<ByRankSet<Delivery>> deliveries;
  std::vector<Rank> served;
  std::multimap<Id, Range> mustMerge;
  /// For each scale table, the train piece measured into it and the phase.
  std::map<Id, std::pair<Id, size_t>> measures;
  /// Phases before this one are known to be unpacked.
  size_t settledBefore = 0;
  /// For each workspace piece, the phase before which its writes must lie.
  std::map<Id, size_t> dueBefore;
  /// The answers of passesOnAll.
  std::map<std::tuple<Id, Box, size_t>, bool> heard;
};

} // namespace

void checkDeliveries(const Plan &plan) { DeliveryChecker(plan).run(); }

void checkLeftOut(const Plan &plan) {
  const Layouts &layouts = plan.layouts;
  if (layouts.replicas.empty())
    return;
  std::vector<Rank> served = servedRanks(layouts);
  std::vector<Rank> leftOut = layouts.rollout.ranks;
  std::erase_if(leftOut, [&](Rank rank) { return contains(served, rank); });
  makeSet(leftOut);
  for (const Phase &phase : plan.phases)
    for (const Stream &stream : phase.streams)
      for (const Move &move : stream.moves)
        if (layouts.bufferOf(layouts.pieces[move.target]).side == Side::Rollout)
          for (Rank rank : layouts.rankSets[stream.unpack.ranks])
            if (contains(leftOut, rank))
              throw Finding(&stream.unpack, "the engine of rank ", rank,
                            " is left out, but gets weights");
  // A rank with no staging can have no part in any send or collective.
  for (Rank rank : leftOut)
    if (plan.slotBytes[rank] > 0 &&
        std::ranges::count(layouts.train.ranks, rank) == 0)
      refuse("rank ", rank, " is left out, but has staging to relay through");
}

} // namespace reshard
