// Where inboxes lie in a rank's arena, and which batch a phase fills.

#ifndef RESHARD_RUNTIME_PLAN_INBOXES_H
#define RESHARD_RUNTIME_PLAN_INBOXES_H

#include "runtime/plan/Plan.h"

namespace reshard {

/// The room that an inbox takes. Those of a batch lie end to end, in the order
/// of their buffers, from the start of the arena.
int64_t inboxBytes(const Buffer &inbox);

/// For each rank, the size of its largest batch.
std::vector<int64_t> arenaBytes(const Layouts &layouts);

/// The buffers that a phase writes on any rank, ascending.
std::vector<Id> targetsOf(const Layouts &layouts, const Phase &phase);

/// The last batch that a phase writes; 0 if it writes only the engine's own
/// tensors, and nothing if it writes no rollout buffer.
std::optional<int32_t> batchOf(const Layouts &layouts, const Phase &phase);

} // namespace reshard

#endif // RESHARD_RUNTIME_PLAN_INBOXES_H
