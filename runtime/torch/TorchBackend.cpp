#include "runtime/torch/TorchBackend.h"

#include "runtime/cpu/CpuBackend.h"
#include "runtime/cuda/CudaBackend.h"

#include <ATen/Parallel.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

namespace reshard {

Backend makeBackend(c10::Device device, NetworkFactory network) {
  if (device.is_cpu())
    return makeCpuBackend(at::get_num_threads(), std::move(network));
  if (device.is_cuda())
    return makeCudaBackend(device.index());
  throw Error(ErrorKind::Binding,
              concat("the tensors are on ", device, "; expected cpu or cuda"));
}

CallerStream currentStream(c10::Device device) {
  if (!device.is_cuda())
    return nullptr;
  return c10::impl::getDeviceGuardImpl(device.type())
      ->getStream(device)
      .native_handle();
}

} // namespace reshard
