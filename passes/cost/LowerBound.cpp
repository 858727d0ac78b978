#include "passes/cost/LowerBound.h"

#include "dialect/LayoutAlgebra.h"
#include "runtime/plan/Error.h"
#include "runtime/plan/Mesh.h"

#include <set>

namespace reshard {
namespace {

/// A box of a tensor family that some ranks hold or need.
struct PlacedBox {
  Box box;
  Ranks ranks;
};

struct FamilyDemand {
  std::vector<PlacedBox> held;
  std::vector<PlacedBox> needed;
  int64_t width = INT64_MAX;
  int64_t volume = 0;
};

/// `served` is filled with the sets of ranks that the result refers to.
std::vector<FamilyDemand> familiesOf(const Layouts &layouts,
                                     std::vector<std::vector<Rank>> &served) {
  std::vector<Rank> engines = servedRanks(layouts);
  served.resize(layouts.rankSets.size());
  for (Id id = 0; id < layouts.rankSets.size(); ++id)
    std::ranges::copy_if(layouts.rankSets[id], std::back_inserter(served[id]),
                         [&](Rank rank) { return contains(engines, rank); });
  std::vector<FamilyDemand> families(layouts.tensors.size());
  std::multimap<Id, Id> scalesOf;
  for (Id id = 0; id < std::ssize(layouts.tensors); ++id) {
    const Tensor &tensor = layouts.tensors[id];
    for (Range layers : tensor.layers)
      families[id].volume += layers.size() * tensor.bounds().layerVolume();
    if (tensor.role == TensorRole::BlockScale)
      scalesOf.emplace(tensor.base, id);
  }
  for (const Piece &piece : layouts.pieces) {
    const Buffer &buffer = layouts.bufferOf(piece);
    if (buffer.side == Side::Workspace)
      continue;
    FamilyDemand &family = families[piece.tensor];
    Ranks ranks = layouts.rankSets[piece.ranks];
    family.width = std::min(family.width, byteWidth(buffer.dtype));
    if (buffer.side == Side::Rollout) {
      if (!served[piece.ranks].empty())
        family.needed.push_back({piece.box, served[piece.ranks]});
      continue;
    }
    family.held.push_back({piece.box, ranks});
    // Whoever has part of a block may be able to work out its scale.
    if (auto scales = scalesOf.find(piece.tensor); scales != scalesOf.end())
      families[scales->second].held.push_back(
          {blocksOf(piece.box, layouts.tensors[scales->second].encoding),
           ranks});
  }
  std::erase_if(families,
                [](const FamilyDemand &f) { return f.needed.empty(); });
  return families;
}

/// The bytes that must enter and leave each part of a partition of the ranks.
class Cuts {
public:
  /// `partOf` gives each rank's part, numbered from 0.
  Cuts(std::span<const FamilyDemand> families, std::vector<int32_t> parts)
      : partOf(std::move(parts)), inbound(std::ranges::max(partOf) + 1),
        outbound(inbound.size()) {
    for (const FamilyDemand &family : families)
      add(family);
  }

private:
  struct Boxes {
    std::vector<Box> any;
    /// Those that no other part has.
    std::vector<Box> only;
  };

  std::map<int32_t, Boxes> byPart(std::span<const PlacedBox> placed) const {
    std::map<int32_t, Boxes> parts;
    for (const PlacedBox &each : placed) {
      std::set<int32_t> owners;
      for (Rank rank : each.ranks)
        owners.insert(partOf[rank]);
      for (int32_t owner : owners)
        parts[owner].any.push_back(each.box);
      if (owners.size() == 1)
        parts[*owners.begin()].only.push_back(each.box);
    }
    return parts;
  }

  static int64_t volumeOf(std::span<const PlacedBox> placed) {
    int64_t total = 0;
    for (const PlacedBox &each : placed)
      total += each.box.volume();
    return total;
  }

  void add(const FamilyDemand &family) {
    std::map<int32_t, Boxes> held = byPart(family.held);
    std::map<int32_t, Boxes> needed = byPart(family.needed);
    for (const auto &[part, boxes] : needed)
      inbound[part] += volumeOutside(boxes.any, held[part].any) * family.width;
    // Where pieces repeat one another, or some are not wanted, there may be
    // nothing that one part has to send.
    if (volumeOf(family.held) != family.volume ||
        volumeOf(family.needed) < family.volume)
      return;
    for (const auto &[part, boxes] : held)
      outbound[part] +=
          volumeOutside(boxes.only, needed[part].only) * family.width;
  }

  std::vector<int32_t> partOf;

public:
  std::vector<int64_t> inbound;
  std::vector<int64_t> outbound;
};

class BoundFinder {
public:
  BoundFinder(const Layouts &layouts, const Cluster &cluster)
      : layouts(layouts), cluster(cluster),
        families(familiesOf(layouts, served)) {}

  LowerBound run() {
    cutRanks();
    cutHosts();
    cutTrainer();
    std::vector<int64_t> written = rolloutBytesByRank(layouts);
    for (Rank rank : servedRanks(layouts))
      consider(written[rank], cluster.device.bandwidth, "into device memory");
    return bound;
  }

private:
  template <typename PartOf> Cuts cutBy(PartOf partOf) const {
    std::vector<int32_t> parts(layouts.worldSize);
    for (Rank rank = 0; rank < layouts.worldSize; ++rank)
      parts[rank] = partOf(rank);
    return {families, std::move(parts)};
  }

  void consider(int64_t bytes, double bandwidth, const std::string &cut) {
    double seconds = static_cast<double>(bytes) / bandwidth;
    if (seconds > bound.seconds) {
      bound.seconds = seconds;
      bound.cut = cut;
    }
  }

  void considerAll(const Cuts &cuts, double bandwidth, const char *part) {
    for (size_t i = 0; i < cuts.inbound.size(); ++i) {
      consider(cuts.inbound[i], bandwidth, concat("into ", part, " ", i));
      consider(cuts.outbound[i], bandwidth, concat("out of ", part, " ", i));
    }
  }

  void cutRanks() {
    Cuts cuts = cutBy([](Rank rank) { return rank; });
    for (int64_t bytes : cuts.inbound)
      bound.bytes += bytes;
    bool manyHosts = layouts.worldSize > cluster.ranksPerHost;
    considerAll(cuts,
                (cluster.ranksPerHost > 1 ? cluster.local.bandwidth : 0) +
                    (manyHosts || cluster.ranksPerHost == 1
                         ? cluster.nic.bandwidth
                         : 0),
                "rank");
  }

  double hostBandwidth() const {
    return cluster.nicsPerHost * cluster.nic.bandwidth;
  }

  void cutHosts() {
    considerAll(cutBy([&](Rank rank) { return cluster.hostOf(rank); }),
                hostBandwidth(), "host");
  }

  /// Few trainers may feed many engines.
  void cutTrainer() {
    std::set<int32_t> hosts;
    for (Rank rank : layouts.train.ranks)
      hosts.insert(cluster.hostOf(rank));
    int64_t bytes = 0;
    for (const FamilyDemand &family : families) {
      std::vector<Box> outside;
      for (const PlacedBox &need : family.needed)
        if (std::ranges::any_of(need.ranks, [&](Rank rank) {
              return !hosts.contains(cluster.hostOf(rank));
            }))
          outside.push_back(need.box);
      bytes += volumeOutside(outside, {}) * family.width;
    }
    consider(bytes, hostBandwidth() * static_cast<double>(hosts.size()),
             "out of the trainer's hosts");
  }

  const Layouts &layouts;
  const Cluster &cluster;
  std::vector<std::vector<Rank>> served;
  std::vector<FamilyDemand> families;
  LowerBound bound;
};

} // namespace

std::vector<int64_t> rolloutBytesByRank(const Layouts &layouts) {
  std::vector<int64_t> written(layouts.worldSize);
  for (const Buffer &buffer : layouts.buffers)
    if (buffer.side == Side::Rollout)
      for (Rank rank : layouts.rankSets[buffer.ranks])
        written[rank] += buffer.members() * (buffer.elements() - buffer.kept) *
                         byteWidth(buffer.dtype);
  return written;
}

double enterLowerBound(const Plan &plan, const MemoryModel &model,
                       const LowerBound &run) {
  int64_t most = 0;
  for (Rank rank : plan.layouts.train.ranks) {
    int64_t leaving = 0;
    for (Action action : plan.memory.enter)
      if (action.kind == ActionKind::Offload ||
          action.kind == ActionKind::TransferAndOffload)
        leaving += std::max<int64_t>(
            model.sizes(rank)[static_cast<MemoryUse>(action.state)] -
                action.stays,
            0);
    most = std::max(most, leaving);
  }
  return std::max(run.seconds,
                  static_cast<double>(most) / plan.cluster.pcie.bandwidth);
}

LowerBound lowerBound(const Layouts &layouts, const Cluster &cluster) {
  return BoundFinder(layouts, cluster).run();
}

} // namespace reshard
