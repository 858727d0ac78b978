#include "runtime/cuda/CopyKernel.h"

namespace reshard::cuda {

/// Three blocks to a multiprocessor keep enough loads in flight to fill HBM.
__global__ void __launch_bounds__(blockThreads, 3) runCopies(Batch batch) {
  runCopyThread(batch, blockIdx.x, threadIdx.x);
}

const void *copyKernel() { return reinterpret_cast<const void *>(&runCopies); }

} // namespace reshard::cuda
