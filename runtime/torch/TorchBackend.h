// The back end that serves a torch device.

#ifndef RESHARD_RUNTIME_TORCH_TORCHBACKEND_H
#define RESHARD_RUNTIME_TORCH_TORCHBACKEND_H

#include "runtime/cpu/Network.h"

#include <c10/core/Device.h>

namespace reshard {

/// Throws a binding error for a device that this build cannot drive. The CPU
/// back end has as many threads as torch, and `network` between hosts.
Backend makeBackend(c10::Device device, NetworkFactory network = nullptr);

/// torch's current stream on `device`, for the calling thread.
CallerStream currentStream(c10::Device device);

} // namespace reshard

#endif // RESHARD_RUNTIME_TORCH_TORCHBACKEND_H
