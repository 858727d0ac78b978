// Some of vLLM's models build their embedding, vision tower, final norm and
// head on every pipeline stage, and which do changes between its releases.

#ifndef RESHARD_RUNTIME_CORE_BINDING_IDLEENDS_H
#define RESHARD_RUNTIME_CORE_BINDING_IDLEENDS_H

#include "runtime/plan/Layouts.h"

namespace reshard {

/// Whether the `vllm` preset has put `buffer` on a stage that never uses it. An
/// engine may lack such a buffer, and is then sent its values for nothing.
bool isIdleEnd(const Layouts &layouts, const Buffer &buffer, Rank rank);

} // namespace reshard

#endif // RESHARD_RUNTIME_CORE_BINDING_IDLEENDS_H
