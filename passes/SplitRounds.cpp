#include "passes/Passes.h"

#include "passes/Stages.h"
#include "passes/support/PipelineLayout.h"
#include "passes/support/Routing.h"
#include "passes/support/StagingLayout.h"
#include "runtime/plan/Error.h"
#include "runtime/plan/Validate.h"

#include <cmath>

using namespace mlir;

namespace reshard::ir {

#define GEN_PASS_DEF_SPLITROUNDS
#include "passes/Passes.h.inc"

namespace {

/// Even links with no latency do not make rounds free.
constexpr double leastRoundSeconds = 10e-6;

class RoundSplitter {
public:
  explicit RoundSplitter(TransitionOp transition)
      : transition(transition), cluster(transition.cluster()),
        slotBytes(transition.getStaging() / usualSlots / streamAlignment *
                  streamAlignment) {}

  void split(PhaseOp phase) {
    auto streams = llvm::to_vector(phase.getOps<StreamOp>());
    if (phase.getBackground()) {
      for (StreamOp stream : streams)
        stream.setWindow(stream.bytes());
      return phase.setRounds(1);
    }
    auto routes = llvm::map_to_vector(streams, routeOf);
    pipelined = phase.getPipelined();
    int64_t rounds = fastestRounds(routes);
    int64_t longest = 0;
    for (const Route &route : routes)
      longest = std::max(longest, route.bytes);
    for (int64_t peak = 0, tries = 0;
         (peak = peakOf(routes, rounds)) > slotBytes;) {
      if (rounds * streamAlignment >= longest)
        return thin(phase, streams);
      double excess =
          static_cast<double>(peak) / static_cast<double>(slotBytes);
      // Each try comes closer to what rounding leaves, and so steps further.
      rounds = std::max(rounds + 1 + rounds * tries / 256,
                        static_cast<int64_t>(
                            std::ceil(static_cast<double>(rounds) * excess)));
      tries = std::min<int64_t>(2 * tries + 1, 256);
    }

    // Rounding windows up can leave the last rounds with nothing to carry.
    int64_t needed = 1;
    for (auto [stream, route] : llvm::zip(streams, routes)) {
      stream.setWindow(windowOf(route, rounds));
      needed = std::max(needed, ceilDiv(route.bytes, *stream.getWindow()));
    }
    if (needed > maxRounds)
      refuse("staging of ", transition.getStaging(), " bytes needs ", needed,
             " rounds, and the limit is ", maxRounds, "; try --staging 256MiB");
    phase.setRounds(needed);
  }

private:
  /// Nothing hides the first round's packing or the last one's unpacking, nor
  /// the filling of a pipeline. More rounds shorten those, but each has a cost.
  int64_t fastestRounds(ArrayRef<Route> routes) {
    if (llvm::none_of(routes, [](const Route &route) { return route.from; }))
      return 1;
    auto secondsToCopy = [&](int64_t staged) {
      constexpr double passesOverMemory = 4;
      return passesOverMemory * static_cast<double>(staged) /
             cluster.device.bandwidth;
    };
    double exposed = 0;
    double perRound = std::max(cluster.nic.latency, cluster.local.latency);
    double most = 256;
    if (pipelined) {
      SmallVector<int64_t> windows = windowsOf(routes, 1);
      PipelineLayout whole(cluster, transition.getWorldSize(), routes, windows);
      auto [apart, together] = secondsOfSteps(whole);
      exposed = secondsToCopy(whole.peak()) + (apart - together);
      most = std::clamp(together / (roundHostSeconds + callHostSeconds), 1.0,
                        most);
    } else {
      exposed = secondsToCopy(peakOf(routes, 1));
      perRound = int{NumHops} * (perRound + callHostSeconds);
    }
    return std::lround(std::clamp(
        std::sqrt(exposed / std::max(perRound, leastRoundSeconds)), 1.0, most));
  }

  /// What the steps of a pipeline take one after another, and all at once.
  std::pair<double, double> secondsOfSteps(const PipelineLayout &layout) {
    Links links(cluster, transition.getWorldSize(), /*overlaps=*/true);
    LinkLoad together(links);
    double apart = 0;
    for (const std::vector<Forwarding> &step : layout.forwards()) {
      LinkLoad load(links);
      for (const Forwarding &forward : step)
        for (auto [rank, offset] : forward.to)
          load.add(forward.from, rank, static_cast<double>(forward.bytes));
      apart += load.busiestSeconds();
      together.add(load);
    }
    return {apart, together.busiestSeconds()};
  }

  static int64_t windowOf(const Route &route, int64_t rounds) {
    return roundUp(ceilDiv(route.bytes, rounds), streamAlignment);
  }

  static SmallVector<int64_t> windowsOf(ArrayRef<Route> routes,
                                        int64_t rounds) {
    return llvm::map_to_vector(
        routes, [&](const Route &route) { return windowOf(route, rounds); });
  }

  int64_t peakOf(ArrayRef<Route> routes, int64_t rounds) {
    int32_t ranks = transition.getWorldSize();
    SmallVector<int64_t> windows = windowsOf(routes, rounds);
    return pipelined ? PipelineLayout(cluster, ranks, routes, windows).peak()
                     : StagingLayout(cluster, ranks, routes, windows).peak();
  }

  /// Deals with a phase that does not fit even with the smallest windows.
  void thin(PhaseOp phase, MutableArrayRef<StreamOp> streams) {
    if (streams.size() == 1) {
      // An all-gather has a lane for each rank, and a broadcast only one.
      streams.front().setBy(Carrier::Broadcast);
      phase.setPipelined(false);
      return split(phase);
    }
    OpBuilder builder(phase.getContext());
    builder.setInsertionPointAfter(phase);
    auto second =
        PhaseOp::create(builder, phase.getLoc(), /*rounds=*/nullptr,
                        /*waits=*/false, phase.getPipelined(),
                        /*measures=*/ValueRange(), /*background=*/false);
    Block &body = second.getContents().emplaceBlock();
    for (StreamOp stream : streams.drop_front(streams.size() / 2))
      stream->moveBefore(&body, body.end());
    split(phase);
    split(second);
  }

  TransitionOp transition;
  Cluster cluster;
  int64_t slotBytes;
  /// Of the phase being split.
  bool pipelined = false;
};

} // namespace

void splitRounds(TransitionOp transition) {
  int64_t least = usualSlots * streamAlignment;
  if (transition.getStaging() < least)
    refuse("staging of ", transition.getStaging(), " bytes is too small; it ",
           "must be at least ", least, ", and the default is 256MiB");
  RoundSplitter splitter(transition);
  for (PhaseOp phase : llvm::to_vector(transition.getOps<PhaseOp>()))
    splitter.split(phase);
}

namespace {

struct SplitRounds : impl::SplitRoundsBase<SplitRounds> {
  void runOnOperation() override {
    if (failed(runStage(getOperation(), Stage::SplitRounds, splitRounds)))
      signalPassFailure();
  }
};

} // namespace
} // namespace reshard::ir
