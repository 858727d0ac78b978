// What the passes call of each other, mostly to try a strategy. All throw input
// errors, and leave the transition's level as it was.

#ifndef RESHARD_PASSES_STAGES_H
#define RESHARD_PASSES_STAGES_H

#include "dialect/Dialect.h"

namespace reshard::ir {

/// A train piece that `add-operands` has yet to serve, or null.
PieceOp findLackingOperands(TransitionOp transition);

void chooseSources(TransitionOp transition);
void relay(TransitionOp transition);
void schedule(TransitionOp transition);
void formCollectives(TransitionOp transition);
void splitRounds(TransitionOp transition);
void assignStaging(TransitionOp transition);

/// By how many bytes the best order of the switch exceeds the device's limit.
int64_t bytesOverLimit(TransitionOp transition, Plan &plan);

} // namespace reshard::ir

#endif // RESHARD_PASSES_STAGES_H
