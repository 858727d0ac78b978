#include "passes/Passes.h"

#include "passes/Stages.h"
#include "passes/support/Groups.h"
#include "passes/support/Routing.h"

using namespace mlir;

namespace reshard::ir {

#define GEN_PASS_DEF_SCHEDULE
#include "passes/Passes.h.inc"

namespace {

/// A family joins the phase before it to save at least this much of its time.
constexpr double worthwhileSaving = 0.02;

/// Moves by the route they share.
using Streams =
    llvm::MapVector<std::tuple<RanksAttr, Attribute, Attribute, Attribute>,
                    SmallVector<Value>>;

/// What some moves ask of the links and of staging.
class PhaseLoad {
public:
  PhaseLoad(const Links &links, Trees *trees, ArrayRef<MoveOp> moves)
      : load(links), staged(links.numRanks()) {
    std::vector<Route> routes = routesOf(moves);
    llvm::MapVector<const Rank *, std::pair<Ranks, int64_t>> arrivals;
    for (const Route &route : routes) {
      auto &[ranks, bytes] = arrivals[route.to.data()];
      ranks = route.to;
      bytes += route.bytes;
      if (route.from)
        staged[*route.from] += route.bytes;
    }
    for (auto [ranks, bytes] : llvm::make_second_range(arrivals))
      for (Rank rank : ranks)
        staged[rank] += bytes;

    if (trees)
      trees->addTo(load, routes);
  }

  void add(const PhaseLoad &other) {
    load.add(other.load);
    std::ranges::transform(staged, other.staged, staged.begin(), std::plus());
  }

  double busiestSeconds() const { return load.busiestSeconds(); }
  int64_t mostStaged() const { return std::ranges::max(staged); }

private:
  LinkLoad load;
  std::vector<int64_t> staged;
};

class Scheduler {
public:
  explicit Scheduler(TransitionOp transition)
      : transition(transition), cluster(transition.cluster()),
        links(cluster, transition.getWorldSize(), /*overlaps=*/false),
        trees(cluster), builder(OpBuilder::atBlockEnd(transition.getBody())) {}

  void run() {
    SortedMoves sorted(transition);
    fillWorkspace(sorted.factors, sorted.scales);
    if (transition.isBackground())
      return scheduleInBackground(sorted);
    if (transition.isPipelined()) {
      for (const Moves &moves : groupForPipeline(transition, sorted))
        addPhase(moves).setPipelined(crossesHosts(cluster, moves) &&
                                     llvm::all_of(moves, [](MoveOp move) {
                                       return move.getLocal() || move.getVia();
                                     }));
      return;
    }
    scheduleWeights(sorted.families);
    // Batches take turns in the arena, and a replay may read any other tensor.
    for (const Moves &batch : sorted.batches)
      addPhase(batch);
  }

private:
  /// Scales are those of the merged weights, so LoRA factors come first.
  void fillWorkspace(ArrayRef<MoveOp> factors, ArrayRef<MoveOp> scales) {
    if (!factors.empty()) {
      addPhase(factors);
      workspaceChanged = true;
    }
    SmallVector<Value> measures;
    for (PieceOp piece : transition.getOps<PieceOp>())
      if (piece.getScales())
        measures.push_back(piece);
    if (measures.empty())
      return;
    // The first holder of a block answers once it has heard from the others.
    SmallVector<MoveOp> reports;
    SmallVector<MoveOp> answers;
    for (MoveOp move : scales)
      (move.targetOp()->isBeforeInBlock(move.sourceOp()) ? reports : answers)
          .push_back(move);
    addPhase(reports, measures);
    workspaceChanged = true;
    if (!answers.empty()) {
      addPhase(answers);
      workspaceChanged = true;
    }
  }

  void scheduleInBackground(const SortedMoves &sorted) {
    Moves own;
    for (const Moves &family : sorted.families)
      own.append(family);
    if (!own.empty())
      addPhase(own).setBackground(true);
    for (const Moves &batch : sorted.batches)
      addPhase(batch).setBackground(true);
  }

  void scheduleWeights(ArrayRef<Moves> families) {
    std::optional<PhaseLoad> load;
    Moves phase;
    for (const Moves &family : families) {
      // The links matter only where they could decide a merge.
      PhaseLoad next(links, mergesLarge(transition) ? &trees : nullptr, family);
      if (load && shouldMerge(*load, next)) {
        load->add(next);
      } else {
        if (load)
          addPhase(std::exchange(phase, {}));
        load = std::move(next);
      }
      phase.append(family);
    }
    if (load)
      addPhase(phase);
  }

  bool shouldMerge(const PhaseLoad &phase, const PhaseLoad &next) {
    if (!transition.enables(Optimization::Merge))
      return false;
    PhaseLoad both = phase;
    both.add(next);
    return both.mostStaged() <= transition.getStaging() / usualSlots ||
           phase.busiestSeconds() + next.busiestSeconds() >
               (1 + worthwhileSaving) * both.busiestSeconds();
  }

  PhaseOp addPhase(ArrayRef<MoveOp> moves, ValueRange measures = {}) {
    Streams streams;
    for (MoveOp move : moves)
      streams[{move.getToAttr(), move.getFromAttr(), move.getViaAttr(),
               move.getOverAttr()}]
          .push_back(move);

    auto phase =
        PhaseOp::create(builder, transition.getLoc(), /*rounds=*/nullptr,
                        std::exchange(workspaceChanged, false),
                        /*pipelined=*/false, measures, /*background=*/false);
    OpBuilder body = OpBuilder::atBlockEnd(&phase.getContents().emplaceBlock());
    for (ValueRange members : llvm::make_second_range(streams))
      StreamOp::create(body, members.front().getLoc(),
                       body.getType<StreamType>(), members, /*by=*/nullptr,
                       /*window=*/nullptr);
    return phase;
  }

  TransitionOp transition;
  Cluster cluster;
  Links links;
  Trees trees;
  OpBuilder builder;
  bool workspaceChanged = false;
};

} // namespace

void schedule(TransitionOp transition) { Scheduler(transition).run(); }

namespace {

struct Schedule : impl::ScheduleBase<Schedule> {
  void runOnOperation() override {
    if (failed(runStage(getOperation(), Stage::Schedule, schedule)))
      signalPassFailure();
  }
};

} // namespace
} // namespace reshard::ir
