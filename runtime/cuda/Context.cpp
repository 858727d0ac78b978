#include "runtime/cuda/Context.h"

#include "runtime/plan/Error.h"

#include <cuda.h>

namespace reshard::cuda {

namespace {

template <typename Function> Function *driverFunction(const char *name) {
  constexpr unsigned abiVersion = 12000;
  void *function = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &function, abiVersion,
                                         cudaEnableDefault),
        "open the driver");
  if (!function)
    refuse("the CUDA driver has no ", name, "; install one for CUDA 13");
  return reinterpret_cast<Function *>(function);
}

/// Looked up rather than linked, so that the library loads without a driver.
struct Driver {
  decltype(cuCtxGetCurrent) *getContext =
      driverFunction<decltype(cuCtxGetCurrent)>("cuCtxGetCurrent");
  decltype(cuCtxSetCurrent) *setContext =
      driverFunction<decltype(cuCtxSetCurrent)>("cuCtxSetCurrent");
  decltype(cuPointerGetAttributes) *getAttributes =
      driverFunction<decltype(cuPointerGetAttributes)>(
          "cuPointerGetAttributes");
};

const Driver &driver() {
  static const Driver instance;
  return instance;
}

} // namespace

bool succeeded(cudaError_t status) {
  if (status != cudaSuccess)
    cudaGetLastError();
  return status == cudaSuccess;
}

void check(cudaError_t status, std::string_view action) {
  if (succeeded(status))
    return;
  throw Error(
      status == cudaErrorMemoryAllocation ? ErrorKind::Memory
                                          : ErrorKind::Binding,
      concat("CUDA failed to ", action, ": ", cudaGetErrorString(status)));
}

Context::Context(int ordinal) : number(ordinal) {
  int count = 0;
  cudaError_t status = cudaGetDeviceCount(&count);
  if (!succeeded(status))
    refuse("cuda:", ordinal, " cannot be used: ", cudaGetErrorString(status),
           "; it needs a GPU and a driver for CUDA 13");
  if (ordinal < 0 || ordinal >= count)
    refuse("there is no cuda:", ordinal, "; this process sees ", count,
           " GPUs");
  Scope scope(nullptr);
  check(cudaSetDevice(ordinal), concat("open cuda:", ordinal));
  driver().getContext(&handle);
}

Backing Context::backingOf(const std::byte *address) const {
  CUpointer_attribute attributes[] = {CU_POINTER_ATTRIBUTE_MAPPED,
                                      CU_POINTER_ATTRIBUTE_IS_MANAGED,
                                      CU_POINTER_ATTRIBUTE_MEMORY_TYPE};
  // Zeroed and wide, since the header does not say how large a flag is.
  uint64_t mapped = 0, managed = 0, type = 0;
  void *values[] = {&mapped, &managed, &type};
  Scope scope(*this);
  if (driver().getAttributes(std::size(values), attributes, values,
                             reinterpret_cast<CUdeviceptr>(address)) !=
      CUDA_SUCCESS)
    return Backing::Nothing;
  if (managed != 0)
    return Backing::Managed;
  if (type == CU_MEMORYTYPE_HOST)
    return Backing::PinnedHost;
  return mapped != 0 ? Backing::Device : Backing::Nothing;
}

Context::Scope::Scope(CUctx_st *handle) {
  driver().getContext(&previous);
  if (handle && handle != previous)
    driver().setContext(handle);
}

// The constructor has found the driver, which is all that can throw.
// NOLINTNEXTLINE(bugprone-exception-escape)
Context::Scope::~Scope() {
  CUcontext current = nullptr;
  driver().getContext(&current);
  if (current != previous)
    driver().setContext(previous);
}

StreamHandle createStream(const Context &context, bool urgent) {
  Context::Scope scope(context);
  int lowest = 0, highest = 0;
  check(cudaDeviceGetStreamPriorityRange(&lowest, &highest),
        "list stream priorities");
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking,
                                     urgent ? highest : lowest),
        "create a stream");
  return {stream, {context}};
}

EventHandle createEvent(const Context &context, bool timed) {
  Context::Scope scope(context);
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, timed ? cudaEventDefault
                                               : cudaEventDisableTiming),
        "create an event");
  return {event, {context}};
}

} // namespace reshard::cuda
