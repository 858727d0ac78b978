// NCCL as a Transport, on non-blocking communicators of its own.

#ifndef RESHARD_RUNTIME_CUDA_NCCLTRANSPORT_H
#define RESHARD_RUNTIME_CUDA_NCCLTRANSPORT_H

#include "runtime/core/Transport.h"
#include "runtime/cuda/CudaDevice.h"

namespace reshard::cuda {

std::unique_ptr<Transport> connectNccl(std::shared_ptr<CudaDevice> device,
                                       const TransportSetup &setup);

} // namespace reshard::cuda

#endif // RESHARD_RUNTIME_CUDA_NCCLTRANSPORT_H
