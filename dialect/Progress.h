// How far a transition has been lowered. That shows in its ops, so any IR that
// verifies resumes where it stands.

#ifndef RESHARD_DIALECT_PROGRESS_H
#define RESHARD_DIALECT_PROGRESS_H

#include "dialect/Dialect.h"

namespace reshard::ir {

/// The last pass whose work can be seen. One that may have nothing to do, such
/// as `relay`, can have run without showing. The transition must be upgraded.
Stage progressOf(TransitionOp transition);

/// Records that `stage` has run: sets the level, and drops the annotations that
/// no later pass reads.
void advance(TransitionOp transition, Stage stage);

/// Rewrites an older version in today's form, which lowers to the same plan.
void upgrade(TransitionOp transition);

/// Adds to the transition's `disabled`.
void disable(TransitionOp transition, Optimization optimization);

} // namespace reshard::ir

#endif // RESHARD_DIALECT_PROGRESS_H
