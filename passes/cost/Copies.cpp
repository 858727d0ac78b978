#include "passes/cost/Copies.h"

#include "runtime/plan/Slices.h"

#include <utility>

namespace reshard {
namespace {

/// A merge takes three instructions for each multiply-add, and an H100 issues
/// ten in the time that its memory moves a byte.
constexpr double bytesPerMultiplyAdd = 0.3;

struct Work {
  double deviceBytes = 0;
  double pcieBytes = 0;

  Work &operator+=(Work other) {
    deviceBytes += other.deviceBytes;
    pcieBytes += other.pcieBytes;
    return *this;
  }
};

Work onDevice(int64_t bytes) { return {static_cast<double>(bytes)}; }

/// The work of one lane on every rank.
class LaneLoad {
public:
  explicit LaneLoad(const Plan &plan)
      : plan(plan), byRank(plan.layouts.worldSize) {}

  StageCost slowest(int64_t rounds) {
    for (auto [ranks, work] : std::exchange(bySet, {}))
      for (Rank rank : plan.layouts.rankSets[ranks])
        byRank[rank] += work;
    const Cluster &cluster = plan.cluster;
    StageCost cost;
    for (Rank rank = 0; rank < std::ssize(byRank); ++rank) {
      auto [deviceBytes, pcieBytes] = byRank[rank];
      cost.keepSlower({deviceBytes / cluster.device.bandwidth,
                       Resource::DeviceMemory, rank});
      cost.keepSlower(
          {pcieBytes / cluster.pcie.bandwidth, Resource::Pcie, rank});
    }
    if (cost.seconds > 0)
      cost.seconds =
          cluster.device.latency + cost.seconds / static_cast<double>(rounds);
    return cost;
  }

  const Plan &plan;
  std::map<Id, Work> bySet;
  std::vector<Work> byRank;
};

class CopyCounter {
public:
  CopyCounter(const Plan &plan, Circumstances circumstances)
      : layouts(plan.layouts), circumstances(circumstances), measured(plan),
        packed(plan), unpacked(plan) {}

  CopyCost run(const Phase &phase) {
    for (Id id : phase.measures)
      measured.bySet[layouts.pieces[id].ranks] +=
          reading(id, layouts.pieces[id].box);
    for (const Stream &stream : phase.streams)
      add(stream);
    return {measured.slowest(1), packed.slowest(phase.rounds),
            unpacked.slowest(phase.rounds)};
  }

private:
  int64_t bytesIn(Id piece, const Box &box) const {
    return box.volume() *
           byteWidth(layouts.bufferOf(layouts.pieces[piece]).dtype);
  }

  Work reading(Id id, const Box &box) const {
    const Piece &piece = layouts.pieces[id];
    Work work = onDevice(bytesIn(id, box));
    if (circumstances.weightsOnHost &&
        layouts.bufferOf(piece).side == Side::Train)
      std::swap(work.deviceBytes, work.pcieBytes);
    if (piece.loraA != noId)
      work.deviceBytes +=
          bytesPerMultiplyAdd * static_cast<double>(box.volume()) *
          static_cast<double>(layouts.pieces[piece.loraA].box[Row].size());
    return work;
  }

  /// Whether the runtime can do the move as one copy from tensor to tensor.
  bool isPlain(const Move &move) const {
    const Piece &source = layouts.pieces[move.source];
    return !circumstances.split && source.scales == noId &&
           source.loraA == noId &&
           layouts.bufferOf(source).side == Side::Train &&
           layouts.bufferOf(layouts.pieces[move.target]).side == Side::Rollout;
  }

  void add(const Stream &stream) {
    Work read;
    int64_t written = 0;
    bool plain = true;
    for (const Move &move : stream.moves) {
      read += reading(move.source, move.box);
      written += bytesIn(move.target, move.box);
      plain &= isPlain(move);
    }
    int64_t payload = payloadBytes(stream.moves);
    bool stays = stream.pack.ranks == stream.unpack.ranks;
    (packed.bySet[stream.pack.ranks] += read) +=
        onDevice(stays && plain ? written : payload);
    if (stays && plain)
      return;
    unpacked.bySet[stream.unpack.ranks] += onDevice(payload + written);

    // An origin that is a taker too reads its tensor again, and not staging.
    Rank origin = layouts.rankSets[stream.pack.ranks].front();
    if (plain && contains(layouts.rankSets[stream.unpack.ranks], origin)) {
      (packed.byRank[origin] += read) += onDevice(written);
      unpacked.byRank[origin] += onDevice(-payload - written);
    }
  }

  const Layouts &layouts;
  Circumstances circumstances;
  LaneLoad measured;
  LaneLoad packed;
  LaneLoad unpacked;
};

} // namespace

CopyCost costOfCopies(const Plan &plan, const Phase &phase,
                      Circumstances circumstances) {
  return CopyCounter(plan, circumstances).run(phase);
}

} // namespace reshard
