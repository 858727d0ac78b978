// The double's devices, streams, events and copies.

#include "test/cuda/double/Double.h"
#include "test/cuda/double/Memory.h"
#include "test/cuda/double/Scheduler.h"

#include <cstring>
#include <cuda.h>
#include <optional>
#include <utility>
#include <vector>

using namespace reshard::fake;

namespace {

using Clock = std::chrono::steady_clock;

/// When one recording of an event happened, once it has.
using Recording = std::shared_ptr<std::optional<Clock::time_point>>;

struct EventState {
  int device;
  bool timed;
  Recording latest;
};

EventState &stateOf(cudaEvent_t event) {
  return *reinterpret_cast<EventState *>(event);
}

/// A context is its device's number, plus one.
thread_local uintptr_t currentContext = 0;

CUresult getContext(CUcontext *context) {
  *context = reinterpret_cast<CUcontext>(currentContext);
  return CUDA_SUCCESS;
}

CUresult setContext(CUcontext context) {
  currentContext = reinterpret_cast<uintptr_t>(context);
  Scheduler::currentDevice() = context ? currentContext - 1 : 0;
  return CUDA_SUCCESS;
}

CUresult getPointerAttributes(unsigned count, CUpointer_attribute *attributes,
                              void **values, CUdeviceptr address) {
  auto held = Scheduler::lock();
  const Region *region = regionAt(address);
  bool mapped = region && region->mapped;
  for (unsigned i = 0; i < count; ++i) {
    if (attributes[i] == CU_POINTER_ATTRIBUTE_MAPPED)
      *static_cast<bool *>(values[i]) = mapped;
    else if (attributes[i] == CU_POINTER_ATTRIBUTE_IS_MANAGED)
      *static_cast<bool *>(values[i]) = false;
    else if (attributes[i] != CU_POINTER_ATTRIBUTE_MEMORY_TYPE)
      return CUDA_ERROR_INVALID_VALUE;
    else if (region)
      *static_cast<unsigned *>(values[i]) =
          region->device < 0 ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE;
  }
  return CUDA_SUCCESS;
}

bool isPageable(const void *address) {
  return !regionAt(reinterpret_cast<uintptr_t>(address));
}

cudaError_t drainStream(std::unique_lock<std::mutex> &held,
                        cudaStream_t stream) {
  Scheduler &scheduler = Scheduler::current();
  scheduler.runUntil(held, [&] { return scheduler.idle(stream); });
  return scheduler.error;
}

} // namespace

const char *cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorMemoryAllocation ? "out of memory"
                                            : "refused by the test double";
}

cudaError_t cudaGetLastError() {
  return std::exchange(Scheduler::lastError(), cudaSuccess);
}

cudaError_t cudaPeekAtLastError() { return Scheduler::lastError(); }

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode *) {
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int *count) {
  *count = deviceCount;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  setContext(reinterpret_cast<CUcontext>(device + 1));
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *properties, int device) {
  *properties = {.name = "test double"};
  properties->uuid.bytes[0] = static_cast<char>(device);
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int *value, cudaDeviceAttr attribute, int) {
  *value = 0;
  return attribute == cudaDevAttrHostNumaId ? cudaSuccess
                                            : cudaErrorInvalidValue;
}

cudaError_t
cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned,
                                 unsigned long long,
                                 cudaDriverEntryPointQueryResult *) {
  std::map<std::string_view, void *> functions = {
      {"cuCtxGetCurrent", reinterpret_cast<void *>(&getContext)},
      {"cuCtxSetCurrent", reinterpret_cast<void *>(&setContext)},
      {"cuPointerGetAttributes",
       reinterpret_cast<void *>(&getPointerAttributes)}};
  *function = functions[name];
  return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *lowest, int *highest) {
  *lowest = *highest = 0;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags,
                                         int) {
  auto held = Scheduler::lock();
  if (flags != cudaStreamNonBlocking)
    return cudaErrorNotSupported;
  *stream = Scheduler::current().createStream();
  ++controls().liveObjects;
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  auto held = Scheduler::lock();
  Scheduler::current().destroyStream(stream);
  --controls().liveObjects;
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  auto held = Scheduler::lock();
  return drainStream(held, stream);
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
  auto held = Scheduler::lock();
  *event = reinterpret_cast<cudaEvent_t>(new EventState{
      Scheduler::currentDevice(), (flags & cudaEventDisableTiming) == 0, {}});
  ++controls().liveObjects;
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  auto held = Scheduler::lock();
  delete &stateOf(event);
  --controls().liveObjects;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  auto held = Scheduler::lock();
  if (stateOf(event).device != Scheduler::currentDevice())
    return cudaErrorInvalidResourceHandle;
  auto recording = std::make_shared<Recording::element_type>();
  stateOf(event).latest = recording;
  return Scheduler::current().enqueue(stream, [recording] {
    *recording = Clock::now();
    return true;
  });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event,
                                unsigned) {
  auto held = Scheduler::lock();
  Scheduler &scheduler = Scheduler::current();
  Recording recording = stateOf(event).latest;
  if (controls().fault == Fault::DropEventWaits && stream &&
      scheduler.positionOf(stream) == controls().faultyStream)
    recording = nullptr;
  return scheduler.enqueue(
      stream, [recording] { return !recording || recording->has_value(); });
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  auto held = Scheduler::lock();
  Scheduler &scheduler = Scheduler::current();
  Recording recording = stateOf(event).latest;
  auto happened = [&] { return !recording || recording->has_value(); };
  // Stopping at the event leaves the rest of the work undone.
  while (!happened() && scheduler.step())
    ;
  if (scheduler.error != cudaSuccess)
    return scheduler.error;
  return happened() ? cudaSuccess : Scheduler::lastError() = cudaErrorNotReady;
}

cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t first,
                                 cudaEvent_t second) {
  auto held = Scheduler::lock();
  const EventState &from = stateOf(first), &to = stateOf(second);
  if (!from.timed || !to.timed || !from.latest || !to.latest)
    return cudaErrorInvalidResourceHandle;
  if (!*from.latest || !*to.latest)
    return cudaErrorNotReady;
  *milliseconds =
      std::chrono::duration<float, std::milli>(**to.latest - **from.latest)
          .count();
  return cudaSuccess;
}

/// Pageable memory is read or written during the call, and the rest later.
cudaError_t cudaMemcpyAsync(void *target, const void *source, size_t bytes,
                            cudaMemcpyKind, cudaStream_t stream) {
  auto held = Scheduler::lock();
  Scheduler &scheduler = Scheduler::current();
  std::vector<char> taken;
  if (isPageable(source))
    taken.assign(static_cast<const char *>(source),
                 static_cast<const char *>(source) + bytes);
  bool blocks = isPageable(target);
  cudaError_t status =
      scheduler.enqueue(stream, [=, &scheduler, taken = std::move(taken)] {
        void *to = blocks ? target : reach(target, bytes);
        const void *from = taken.data();
        if (taken.empty())
          from = reach(source, bytes);
        if (to && from)
          std::memcpy(to, from, bytes);
        else
          scheduler.fail(cudaErrorIllegalAddress, "a copy leaves its memory");
        return true;
      });
  return blocks && status == cudaSuccess ? drainStream(held, stream) : status;
}
