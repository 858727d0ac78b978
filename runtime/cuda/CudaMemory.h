// Memory on a GPU, shared between its processes, and pinned on the host. None
// comes from torch's allocators, so their settings make no difference.

#ifndef RESHARD_RUNTIME_CUDA_CUDAMEMORY_H
#define RESHARD_RUNTIME_CUDA_CUDAMEMORY_H

#include "runtime/core/Device.h"
#include "runtime/cuda/Context.h"

namespace reshard::cuda {

/// The driver maps device memory in multiples of this.
inline constexpr int64_t mappingGranule = int64_t{2} << 20;

std::unique_ptr<Memory> allocateOnDevice(const Context &context, int64_t bytes);

/// Device memory with a handle for openIpc.
std::unique_ptr<Memory> allocateForIpc(const Context &context, int64_t bytes);
std::unique_ptr<Memory> openIpc(const Context &context,
                                const std::string &handle);

/// Pins just the pages that `bytes` need, near the GPU if the system allows.
std::unique_ptr<Memory> allocatePinned(const Context &context, int64_t bytes);

} // namespace reshard::cuda

#endif // RESHARD_RUNTIME_CUDA_CUDAMEMORY_H
