// A table of copies in GPU memory, launched one batch at a time.

#ifndef RESHARD_RUNTIME_CUDA_CUDAPROGRAM_H
#define RESHARD_RUNTIME_CUDA_CUDAPROGRAM_H

#include "runtime/cuda/CudaDevice.h"

namespace reshard::cuda {

std::unique_ptr<Program> makeProgram(CudaDevice &device, CopyTable table);

} // namespace reshard::cuda

#endif // RESHARD_RUNTIME_CUDA_CUDAPROGRAM_H
