#include "passes/Passes.h"

#include "passes/Export.h"
#include "passes/check/Checker.h"

#include "mlir/IR/BuiltinOps.h"
#include "mlir/Pass/PassManager.h"

using namespace mlir;

namespace reshard::ir {

#define GEN_PASS_DEF_CHECK
#include "passes/Passes.h.inc"

namespace {

/// Where the ops are that a plan's parts came from. Export keeps their order.
class SiteLocations {
public:
  SiteLocations(TransitionOp transition, const Plan &plan) {
    locations.emplace(Site(), transition.getLoc());
    pair(plan.layouts.buffers, transition.getOps<BufferOp>());
    pair(plan.layouts.pieces, transition.getOps<PieceOp>());
    pair(plan.hostBuffers, transition.getOps<HostBufferOp>());
    for (auto [phase, op] :
         llvm::zip(plan.phases, transition.getOps<PhaseOp>()))
      add(phase, op);
    for (EnterOp enter : transition.getOps<EnterOp>())
      pair(plan.memory.enter, llvm::make_pointer_range(*enter.getBody()));
    for (ExitOp exit : transition.getOps<ExitOp>())
      pair(plan.memory.exit, llvm::make_pointer_range(*exit.getBody()));
  }

  Location operator[](Site site) const { return locations.at(site); }

private:
  template <typename Parts, typename Ops>
  void pair(const Parts &parts, Ops ops) {
    for (auto [part, op] : llvm::zip(parts, ops))
      locations.emplace(&part, op->getLoc());
  }

  void add(const Phase &phase, PhaseOp phaseOp) {
    pair(phase.streams, phaseOp.getOps<StreamOp>());
    for (auto [stream, op] :
         llvm::zip(phase.streams, phaseOp.getOps<StreamOp>())) {
      for (auto [move, value] : llvm::zip(stream.moves, op.getMoves()))
        locations.emplace(&move, value.getLoc());
      for (Operation *user : op->getUsers())
        if (isa<PackOp, UnpackOp>(user))
          locations.emplace(isa<PackOp>(user) ? &stream.pack : &stream.unpack,
                            user->getLoc());
    }
    for (auto [step, op] : llvm::zip(phase.steps, phaseOp.getOps<StepOp>())) {
      pair(step.sends, op.getOps<SendOp>());
      pair(step.forwards, op.getOps<ForwardOp>());
      pair(step.collectives,
           llvm::make_filter_range(llvm::make_pointer_range(*op.getBody()),
                                   llvm::IsaPred<BroadcastOp, AllGatherOp>));
    }
  }

  std::map<Site, Location> locations;
};

struct Check : impl::CheckBase<Check> {
  void runOnOperation() override {
    markAllAnalysesPreserved();
    // A copy is lowered, whose ops keep the locations of those they came from.
    OwningOpRef<ModuleOp> module = ModuleOp::create(getOperation().getLoc());
    TransitionOp copy = getOperation().clone();
    module->push_back(copy);
    PassManager manager(&getContext());
    manager.enableVerifier(false);
    buildPipeline(manager);
    try {
      if (failed(manager.run(*module)) ||
          failed(reportFindings(copy, exportPlan(copy))))
        signalPassFailure();
    } catch (const Error &error) {
      emitError(copy.getLoc()) << error.what();
      signalPassFailure();
    }
  }
};

} // namespace

LogicalResult reportFindings(TransitionOp transition, const Plan &plan) {
  std::vector<Finding> findings = findFaults(plan);
  if (findings.empty())
    return success();
  SiteLocations places(transition, plan);
  for (const Finding &finding : findings) {
    InFlightDiagnostic diagnostic = emitError(places[finding.site])
                                    << finding.what();
    for (const Note &note : finding.notes)
      diagnostic.attachNote(places[note.site]) << note.text;
  }
  return failure();
}

} // namespace reshard::ir
