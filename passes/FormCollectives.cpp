#include "passes/Passes.h"

#include "passes/Stages.h"
#include "passes/support/Routing.h"
#include "passes/support/StagingLayout.h"
#include "passes/support/Topology.h"

using namespace mlir;

namespace reshard::ir {

#define GEN_PASS_DEF_FORMCOLLECTIVES
#include "passes/Passes.h.inc"

namespace {

/// A collective ties its ranks together, so it has to be this much faster than
/// sends, or for an all-gather, which needs fewer peers, no more than this much
/// slower.
constexpr double margin = 1.25;

/// Streams that end up on the same ranks.
struct Candidate {
  SmallVector<StreamOp> streams;
  /// The bytes that each rank would contribute.
  std::map<Rank, int64_t> lanes;
  int64_t total = 0;

  void add(StreamOp stream, Rank contributor) {
    streams.push_back(stream);
    lanes[contributor] += stream.bytes();
    total += stream.bytes();
  }

  int64_t widestLane() const {
    return std::ranges::max(llvm::make_second_range(lanes));
  }
};

class CollectiveFormer {
public:
  CollectiveFormer(const Cluster &cluster, int64_t staging, PhaseOp phase)
      : cluster(cluster),
        slotBytes(std::max<int64_t>(staging / usualSlots, 1)) {
    for (StreamOp stream : phase.getOps<StreamOp>()) {
      Route route = routeOf(stream);
      if (route.via)
        spread[stream.lead().getOverAttr()].add(stream, *route.via);
      else if (route.from)
        addDirect(stream, route);
    }
  }

  void run() {
    for (auto &[group, candidate] : spread)
      if (group.getValue().size() > 2)
        apply(candidate, group, cheaperCollective(candidate, group.getValue()));
    for (auto &[group, candidate] : direct)
      if (Carrier carrier = insteadOfSends(candidate, group.getValue());
          carrier != Carrier::Send)
        apply(candidate, group, carrier);
  }

private:
  void addDirect(StreamOp stream, const Route &route) {
    for (Rank rank : route.to) {
      if (rank == *route.from)
        continue;
      sent[*route.from] += route.bytes;
      mostReceived = std::max(mostReceived, received[rank] += route.bytes);
    }
    // Across hosts, spreading is the relay pass's decision.
    std::vector<Rank> group = withRank(route.to, *route.from);
    if (group.size() > 2 && !spansHosts(cluster, group))
      direct[RanksAttr::get(stream.getContext(), group)].add(stream,
                                                             *route.from);
  }

  Carrier cheaperCollective(const Candidate &candidate, Ranks group) const {
    int64_t rounds = ceilDiv(candidate.total, slotBytes);
    double gather =
        fastestGather(cluster, group, ceilDiv(candidate.widestLane(), rounds))
            .seconds;
    Ring ring(cluster, group);
    double broadcasts = 0;
    for (int64_t bytes : llvm::make_second_range(candidate.lanes))
      broadcasts += ring.cost(CollectiveKind::Broadcast,
                              static_cast<double>(ceilDiv(bytes, rounds)))
                        .seconds;
    return gather < broadcasts ? Carrier::AllGather : Carrier::Broadcast;
  }

  Carrier insteadOfSends(const Candidate &candidate, Ranks group) const {
    auto padded =
        static_cast<double>(std::ssize(group) * candidate.widestLane());
    if (padded <= margin * static_cast<double>(candidate.total))
      return Carrier::AllGather;
    // A broadcast helps only a sender whose own link holds the phase up.
    bool isBottleneck = llvm::any_of(candidate.lanes, [&](const auto &lane) {
      return static_cast<double>(sent.lookup(lane.first)) >
             margin * static_cast<double>(mostReceived);
    });
    return isBottleneck ? Carrier::Broadcast : Carrier::Send;
  }

  static void apply(const Candidate &candidate, RanksAttr group,
                    Carrier carrier) {
    for (StreamOp stream : candidate.streams) {
      stream.setBy(carrier);
      for (Value value : stream.getMoves()) {
        auto move = value.getDefiningOp<MoveOp>();
        if (!move.getVia())
          move.setViaAttr(move.getFromAttr());
        move.setOverAttr(group);
      }
    }
  }

  const Cluster &cluster;
  int64_t slotBytes;
  llvm::MapVector<RanksAttr, Candidate> spread;
  llvm::MapVector<RanksAttr, Candidate> direct;
  /// Bytes, if every direct stream stayed a send.
  DenseMap<Rank, int64_t> sent;
  DenseMap<Rank, int64_t> received;
  int64_t mostReceived = 0;
};

} // namespace

void formCollectives(TransitionOp transition) {
  if (!transition.enables(Optimization::Collectives))
    return;
  Cluster cluster = transition.cluster();
  for (PhaseOp phase : transition.getOps<PhaseOp>())
    if (!phase.getPipelined() && !phase.getBackground())
      CollectiveFormer(cluster, transition.getStaging(), phase).run();
}

namespace {

struct FormCollectives : impl::FormCollectivesBase<FormCollectives> {
  void runOnOperation() override {
    if (failed(
            runStage(getOperation(), Stage::FormCollectives, formCollectives)))
      signalPassFailure();
  }
};

} // namespace
} // namespace reshard::ir
