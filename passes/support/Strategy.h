// Chooses among the ways of routing a transition, by simulating each.

#ifndef RESHARD_PASSES_SUPPORT_STRATEGY_H
#define RESHARD_PASSES_SUPPORT_STRATEGY_H

#include "dialect/Dialect.h"

namespace reshard::ir {

/// Sets the `pipelined`, `gather` and `disabled` of a transition that has moves
/// but no routes, to those of the fastest plan that fits the device's limit. It
/// keeps what is disabled, and leaves one that states its strategy alone.
void chooseStrategy(TransitionOp transition);

} // namespace reshard::ir

#endif // RESHARD_PASSES_SUPPORT_STRATEGY_H
