// Takes the place of the CUDA back end in a build without it.

#include "runtime/cuda/CudaBackend.h"

namespace reshard {

std::shared_ptr<Device> makeCudaDevice(int ordinal) {
  refuse("the tensors are on cuda:", ordinal,
         ", but reshard was built without CUDA; beside a torch for CUDA 13, "
         "run `pip install 'cuda-toolkit[cccl,crt,nvcc,nvvm]'` and build "
         "reshard again");
}

Backend makeCudaBackend(int ordinal) { return {makeCudaDevice(ordinal), {}}; }

} // namespace reshard
