#include "runtime/cuda/CudaBackend.h"

#include "runtime/cuda/CudaDevice.h"
#include "runtime/cuda/NcclTransport.h"

namespace reshard {

std::shared_ptr<Device> makeCudaDevice(int ordinal) {
  return std::make_shared<cuda::CudaDevice>(ordinal);
}

Backend makeCudaBackend(int ordinal) {
  auto device = std::make_shared<cuda::CudaDevice>(ordinal);
  return {device, [device](const TransportSetup &setup) {
            return cuda::connectNccl(device, setup);
          }};
}

} // namespace reshard
