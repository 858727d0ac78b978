#include "passes/Passes.h"

#include "passes/Stages.h"
#include "passes/support/PipelineLayout.h"
#include "passes/support/Routing.h"
#include "passes/support/StagingLayout.h"
#include "passes/support/Topology.h"
#include "runtime/plan/Images.h"

#include <ranges>

using namespace mlir;

namespace reshard::ir {

#define GEN_PASS_DEF_ASSIGNSTAGING
#include "passes/Passes.h.inc"

namespace {

/// NCCL has been seen to hang on groups of a few thousand calls.
constexpr int maxCallsPerStep = 256;

/// A rank, and where a window lies on it.
using Place = std::pair<Rank, int64_t>;

struct PendingSend {
  Value stream;
  Place from;
  SmallVector<Place, 1> to;
};

/// Writes a single offset where all are equal.
ArrayRef<int64_t> compact(ArrayRef<int64_t> offsets) {
  return llvm::all_equal(offsets) ? offsets.take_front() : offsets;
}

ArrayRef<Rank> asArray(Ranks ranks) { return {ranks.data(), ranks.size()}; }

/// Deals sends out to as few steps as keep every rank's calls bounded.
std::vector<std::vector<PendingSend>> boundCalls(ArrayRef<PendingSend> sends) {
  DenseMap<Rank, int> totals;
  int most = 1;
  for (const PendingSend &send : sends)
    for (Place to : send.to)
      for (Rank rank : {send.from.first, to.first})
        most = std::max(most, ++totals[rank]);

  std::vector<std::vector<PendingSend>> steps(ceilDiv(most, maxCallsPerStep));
  std::vector<DenseMap<Rank, int>> calls(steps.size());
  for (const PendingSend &send : sends) {
    for (Place to : send.to) {
      auto load = [&](size_t step) {
        return std::max(calls[step].lookup(send.from.first),
                        calls[step].lookup(to.first));
      };
      size_t step =
          std::ranges::min(std::views::iota(size_t{0}, steps.size()), {}, load);
      if (load(step) == maxCallsPerStep) {
        step = steps.size();
        steps.emplace_back();
        calls.emplace_back();
      }
      ++calls[step][send.from.first];
      ++calls[step][to.first];
      std::vector<PendingSend> &list = steps[step];
      if (list.empty() || list.back().stream != send.stream ||
          list.back().from != send.from)
        list.push_back({send.stream, send.from, {}});
      list.back().to.push_back(to);
    }
  }
  return steps;
}

int64_t windowOf(StreamOp stream) { return *stream.getWindow(); }

class RoundBuilder {
public:
  RoundBuilder(const Cluster &cluster, Trees &trees, TransitionOp transition,
               PhaseOp phase)
      : cluster(cluster), trees(trees), loc(phase.getLoc()),
        builder(OpBuilder::atBlockEnd(phase.getBody())),
        streams(phase.getOps<StreamOp>()),
        routes(llvm::map_to_vector(streams, routeOf)),
        layout(cluster, transition.getWorldSize(), routes,
               llvm::map_to_vector(streams, windowOf)) {}

  void build() {
    for (auto [stream, route, window] :
         llvm::zip(streams, routes, layout.windows)) {
      if (route.from) {
        PackOp::create(builder, stream.getLoc(), stream, *route.from,
                       window.atOrigin);
        addSends(stream, route, window);
      } else {
        PackOp::create(builder, stream.getLoc(), stream, asArray(route.to),
                       compact(window.atTargets));
      }
    }
    for (Hop hop : {ToRelay, AcrossHosts, InsideHost})
      buildSteps(hop);
    for (auto [stream, window] : llvm::zip(streams, layout.windows))
      UnpackOp::create(builder, stream.getLoc(), stream,
                       stream.lead().getToAttr(),
                       builder.getDenseI64ArrayAttr(compact(window.atTargets)));
  }

private:
  void addSends(StreamOp stream, const Route &route, const Window &window) {
    auto send = [&](Hop hop, Rank from, Ranks to) {
      PendingSend &pending = sends[hop].emplace_back(
          PendingSend{stream, {from, window.offsetOn(route, from)}, {}});
      for (Rank rank : to)
        pending.to.emplace_back(rank, window.offsetOn(route, rank));
    };
    if (route.carrier == Carrier::Send)
      trees.forEachSend(route, send);
    else if (route.via != route.from)
      send(ToRelay, *route.from, {&*route.via, 1});
  }

  void buildSteps(Hop hop) {
    StepOp step;
    for (const std::vector<PendingSend> &list : boundCalls(sends[hop])) {
      step = StepOp::create(builder, loc);
      OpBuilder body =
          OpBuilder::atBlockEnd(&step.getContents().emplaceBlock());
      for (const PendingSend &send : list)
        SendOp::create(
            body, send.stream.getLoc(), send.stream, send.from.first,
            send.from.second, llvm::to_vector(llvm::make_first_range(send.to)),
            compact(llvm::to_vector(llvm::make_second_range(send.to))));
    }
    OpBuilder body = OpBuilder::atBlockEnd(step.getBody());
    for (const SharedArea &area : layout.areas)
      buildCollectives(body, area, hop);
    if (step.getBody()->empty())
      step.erase();
  }

  void buildCollectives(OpBuilder &body, const SharedArea &area, Hop hop) {
    int64_t railBytes = area.lanes() / area.rails * area.laneBytes;
    if (hop == InsideHost && area.rails > 1)
      for (Ranks host : splitByHost(cluster, area.over))
        AllGatherOp::create(body, loc, railBytes, area.offset, asArray(host));
    if (hop != AcrossHosts)
      return;
    if (area.carrier == Carrier::Broadcast) {
      BroadcastOp::create(body, loc, area.laneBytes, area.offset, area.root,
                          asArray(area.over));
      return;
    }
    for (int64_t rail = 0; rail < area.rails; ++rail) {
      SmallVector<Rank> members;
      for (int64_t i = rail; i < area.lanes(); i += area.rails)
        members.push_back(area.over[i]);
      AllGatherOp::create(body, loc, area.laneBytes,
                          area.offset + rail * railBytes, members);
    }
  }

  const Cluster &cluster;
  Trees &trees;

  Location loc;
  OpBuilder builder;
  SmallVector<StreamOp> streams;
  SmallVector<Route> routes;
  StagingLayout layout;
  std::array<std::vector<PendingSend>, NumHops> sends;
};

void buildPipelinedRound(const Cluster &cluster, int32_t worldSize,
                         PhaseOp phase) {
  auto streams = llvm::to_vector(phase.getOps<StreamOp>());
  auto routes = llvm::map_to_vector(streams, routeOf);
  auto windows = llvm::map_to_vector(streams, windowOf);
  PipelineLayout layout(cluster, worldSize, routes, windows);
  OpBuilder builder = OpBuilder::atBlockEnd(phase.getBody());
  for (auto [index, stream] : llvm::enumerate(streams)) {
    const Route &route = routes[index];
    PackOp::create(builder, stream.getLoc(), stream,
                   route.from ? ArrayRef(*route.from) : asArray(route.to),
                   layout.packOffset(index));
  }
  // A step that is empty has no later one that depends on an earlier.
  for (const std::vector<Forwarding> &forwards : layout.forwards()) {
    if (forwards.empty())
      continue;
    auto step = StepOp::create(builder, phase.getLoc());
    OpBuilder body = OpBuilder::atBlockEnd(&step.getContents().emplaceBlock());
    for (const auto &[from, offset, bytes, to] : forwards)
      ForwardOp::create(body, phase.getLoc(), bytes, from, offset,
                        llvm::to_vector(llvm::make_first_range(to)),
                        compact(llvm::to_vector(llvm::make_second_range(to))));
  }
  for (auto [index, stream] : llvm::enumerate(streams))
    UnpackOp::create(builder, stream.getLoc(), stream,
                     stream.lead().getToAttr(),
                     builder.getDenseI64ArrayAttr(layout.unpackOffsets(index)));
}

/// Lays the streams of background phases end to end in each rank's image.
class ImageLayout {
public:
  explicit ImageLayout(TransitionOp transition)
      : transition(transition), ends(transition.getWorldSize()) {}

  void place(PhaseOp phase) {
    auto streams = llvm::to_vector(phase.getOps<StreamOp>());
    OpBuilder builder = OpBuilder::atBlockEnd(phase.getBody());
    for (StreamOp stream : streams) {
      std::optional<Rank> from = stream.lead().getFrom();
      if (!from)
        throw LocatedError(stream.getLoc(),
                           "a background stream must come `from` one rank");
      PackOp::create(builder, stream.getLoc(), stream, *from,
                     append(stream, *from, Side::Train));
    }
    for (StreamOp stream : streams)
      UnpackOp::create(builder, stream.getLoc(), stream, stream.lead().getTo(),
                       append(stream, stream.lead().getTo(), Side::Rollout));
  }

  void declareBuffers() {
    std::map<std::pair<Side, int64_t>, std::vector<Rank>> alike;
    for (Rank rank = 0; rank < std::ssize(ends); ++rank)
      if (ends[rank].second > 0)
        alike[ends[rank]].push_back(rank);
    OpBuilder builder = OpBuilder::atBlockEnd(transition.getBody());
    for (const auto &[end, ranks] : alike)
      HostBufferOp::create(
          builder, transition.getLoc(), ArrayRef(ranks), end.second,
          spareBytes(transition.mode(), end.first, end.second));
  }

private:
  SmallVector<int64_t> append(StreamOp stream, ArrayRef<Rank> ranks,
                              Side side) {
    SmallVector<int64_t> offsets;
    for (Rank rank : ranks) {
      offsets.push_back(ends[rank].second);
      ends[rank] = {side, offsets.back() + windowOf(stream)};
    }
    offsets.resize(compact(offsets).size());
    return offsets;
  }

  TransitionOp transition;
  /// By rank: its side, and how much of its image is taken.
  std::vector<std::pair<Side, int64_t>> ends;
};

} // namespace

void assignStaging(TransitionOp transition) {
  Cluster cluster = transition.cluster();
  Trees trees(cluster);
  ImageLayout images(transition);
  for (PhaseOp phase : transition.getOps<PhaseOp>())
    if (phase.getBackground())
      images.place(phase);
    else if (phase.getPipelined())
      buildPipelinedRound(cluster, transition.getWorldSize(), phase);
    else
      RoundBuilder(cluster, trees, transition, phase).build();
  images.declareBuffers();
}

namespace {

struct AssignStaging : impl::AssignStagingBase<AssignStaging> {
  void runOnOperation() override {
    if (failed(runStage(getOperation(), Stage::AssignStaging, assignStaging)))
      signalPassFailure();
  }
};

} // namespace
} // namespace reshard::ir
