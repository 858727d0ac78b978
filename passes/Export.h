// From lowered IR to the plan that it describes.

#ifndef RESHARD_PASSES_EXPORT_H
#define RESHARD_PASSES_EXPORT_H

#include "dialect/Dialect.h"

namespace reshard::ir {

/// Translates a transition whose staging has been assigned, deciding nothing.
/// The result is validated, but not checked. Throws an input error.
Plan exportPlan(TransitionOp transition);

} // namespace reshard::ir

#endif // RESHARD_PASSES_EXPORT_H
