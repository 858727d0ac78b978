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

/// A refusal that is about one op, and not the whole transition.
struct LocatedError : Error {
  template <typename... Parts>
  explicit LocatedError(mlir::Location loc, const Parts &...parts)
      : Error(ErrorKind::Input, concat(parts...)), loc(loc) {}

  mlir::Location loc;
};

/// Reports what the checker finds in `plan`, at the ops of the transition that
/// it was exported from.
mlir::LogicalResult reportFindings(TransitionOp transition, const Plan &plan);

/// The body of every pass that lowers: calls `lower` unless its work has been
/// done, and reports a refusal as a diagnostic.
mlir::LogicalResult runStage(TransitionOp transition, Stage stage,
                             void (*lower)(TransitionOp));

} // namespace reshard::ir

#endif // RESHARD_PASSES_PASSES_H
