#include "passes/Passes.h"

#include "runtime/plan/Error.h"

#include "mlir/Pass/PassManager.h"

using namespace mlir;

namespace reshard::ir {

#define GEN_PASS_REGISTRATION
#include "passes/Passes.h.inc"

void buildPipeline(OpPassManager &manager) {
  OpPassManager &passes = manager.nest<TransitionOp>();
  passes.addPass(createAddOperands());
  passes.addPass(createIntersect());
  passes.addPass(createChooseSources());
  passes.addPass(createRelay());
  passes.addPass(createSchedule());
  passes.addPass(createFormCollectives());
  passes.addPass(createSplitRounds());
  passes.addPass(createAssignStaging());
  passes.addPass(createPlanMemory());
}

void registerPassesAndPipeline() {
  registerReshardPasses();
  static PassPipelineRegistration<> pipeline(
      "reshard-pipeline", "Run every pass that has not run yet", buildPipeline);
}

LogicalResult runStage(TransitionOp transition, Stage stage,
                       void (*lower)(TransitionOp)) {
  if (transition.stage() >= stage)
    return success();
  try {
    auto previous = static_cast<Stage>(static_cast<int>(stage) - 1);
    if (transition.stage() != previous)
      refuse(keywordOf(stage), " runs after ", keywordOf(previous),
             ", but this transition is after ", keywordOf(transition.stage()));
    lower(transition);
  } catch (const Error &error) {
    return emitError(transition.getLoc()) << error.what();
  }
  transition.setAfter(stage);
  return success();
}

} // namespace reshard::ir
