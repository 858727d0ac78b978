#include "passes/Passes.h"

#include "dialect/Progress.h"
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

/// The pass before `stage` whose work it cannot do without.
static Stage neededBy(Stage stage) {
  switch (stage) {
  case Stage::AddOperands:
  case Stage::Intersect:
    return Stage::Import;
  case Stage::Schedule:
    return Stage::ChooseSources;
  case Stage::SplitRounds:
    return Stage::Schedule;
  default:
    return static_cast<Stage>(static_cast<int>(stage) - 1);
  }
}

LogicalResult runStage(TransitionOp transition, Stage stage,
                       void (*lower)(TransitionOp)) {
  upgrade(transition);
  Stage progress = progressOf(transition);
  try {
    if (progress < neededBy(stage))
      refuse(keywordOf(stage), " needs the work of ",
             keywordOf(neededBy(stage)), ", which this transition at level ",
             keywordOf(transition.level()),
             " lacks; run the passes in order, as --reshard-pipeline does");
    if (progress < stage)
      lower(transition);
  } catch (const LocatedError &error) {
    return emitError(error.loc) << error.what();
  } catch (const Error &error) {
    return emitError(transition.getLoc()) << error.what();
  }
  if (progress <= stage)
    advance(transition, stage);
  return success();
}

} // namespace reshard::ir
