// The checker's proof that every rollout element is written exactly once.

#ifndef RESHARD_PASSES_CHECK_COVERAGE_H
#define RESHARD_PASSES_CHECK_COVERAGE_H

#include "runtime/plan/Plan.h"

namespace reshard {

/// Throws unless, on every rank, pieces, padding and kept elements exactly
/// cover each rollout and workspace buffer, and no two buffers stand for the
/// same local tensor.
void checkBuffers(const Layouts &layouts);

/// Throws unless, on every rank, the unpacked moves exactly cover each rollout
/// piece, and every transform finds its operands complete.
void checkDeliveries(const Plan &plan);

/// Throws if the plan needs anything of an engine that it leaves out.
void checkLeftOut(const Plan &plan);

/// Throws unless the phases write the engine's own tensors first, and then one
/// batch at a time, in ascending order.
void checkBatches(const Plan &plan);

} // namespace reshard

#endif // RESHARD_PASSES_CHECK_COVERAGE_H
