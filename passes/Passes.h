// The passes from two layouts to rounds.

#ifndef RESHARD_PASSES_PASSES_H
#define RESHARD_PASSES_PASSES_H

#include "dialect/Dialect.h"

#include "mlir/Pass/Pass.h"

namespace reshard::ir {

#define GEN_PASS_DECL
#include "passes/Passes.h.inc"

/// Adds every pass, in order, to a manager of modules.
void buildPipeline(mlir::OpPassManager &manager);

/// Registers every pass and `reshard-pipeline` with the command line.
void registerPassesAndPipeline();

/// The body of every pass: calls `lower` if `stage` is the next one, does
/// nothing if it has already run, and reports a refusal as a diagnostic.
mlir::LogicalResult runStage(TransitionOp transition, Stage stage,
                             void (*lower)(TransitionOp));

} // namespace reshard::ir

#endif // RESHARD_PASSES_PASSES_H
