// What a runtime may take beyond a plan's own buffers. The checker's peaks
// count on these.

#ifndef RESHARD_RUNTIME_PLAN_OVERHEADS_H
#define RESHARD_RUNTIME_PLAN_OVERHEADS_H

#include <cstdint>

namespace reshard {

/// Device memory to describe one copy, without and with a transform.
inline constexpr int64_t descriptorBytes = 128;
inline constexpr int64_t transformDescriptorBytes = 320;

} // namespace reshard

#endif // RESHARD_RUNTIME_PLAN_OVERHEADS_H
