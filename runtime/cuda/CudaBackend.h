// The CUDA back end. This header needs no CUDA toolkit, and a build without one
// has both functions, which then throw an input error that says so.

#ifndef RESHARD_RUNTIME_CUDA_CUDABACKEND_H
#define RESHARD_RUNTIME_CUDA_CUDABACKEND_H

#include "runtime/core/Transport.h"

namespace reshard {

/// The GPU that CUDA numbers `ordinal`. Any thread may call it, whatever its
/// current device, and finds that unchanged afterwards.
std::shared_ptr<Device> makeCudaDevice(int ordinal);

/// Such a device, with NCCL as the transport.
Backend makeCudaBackend(int ordinal);

} // namespace reshard

#endif // RESHARD_RUNTIME_CUDA_CUDABACKEND_H
