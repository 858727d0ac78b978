// Runs the real kernel body on the CPU, thread by thread over the real grid.
// This file is built so that a misaligned access traps, as it does on a GPU.

#include "runtime/cuda/CopyKernel.h"
#include "test/cuda/double/Double.h"
#include "test/cuda/double/Memory.h"
#include "test/cuda/double/Scheduler.h"

#include <array>
#include <stdexcept>
#include <vector>

namespace reshard::fake {
namespace {

template <typename T> T *reachAll(T *address, int64_t count) {
  std::byte *backing =
      reach(static_cast<const void *>(address), count * sizeof(T));
  if (!backing)
    throw std::out_of_range("a kernel reaches outside mapped memory");
  return reinterpret_cast<T *>(backing);
}

/// Rewrites a batch's addresses as ones that the host can use, and throws if
/// an operand is not wholly inside one live allocation.
class Translation {
public:
  explicit Translation(const cuda::Batch &onDevice)
      : batch(onDevice), onDevice(onDevice) {
    batch.copies = reachAll(onDevice.copies, batch.count);
    batch.firstTiles = reachAll(onDevice.firstTiles, batch.count);
    for (int64_t index = 0; index < batch.count; ++index)
      addCopy(batch.copies[index]);
    batch.bases = bases.data();
  }

  cuda::Batch batch;

private:
  void addCopy(const Copy &copy) {
    auto [planes, rows, cols] = copy.shape;
    if (copy.op != CopyOp::Zero)
      add(copy.source, copy.from, {planes, rows, cols});
    if (copy.op != CopyOp::Measure)
      add(copy.target, copy.to, {planes, rows, cols});
    if (copy.transform < 0)
      return;
    batch.transforms = reachAll(onDevice.transforms, copy.transform + 1);
    const Transform &more = batch.transforms[copy.transform];
    if (copy.op == CopyOp::Quantize || copy.op == CopyOp::Measure)
      add(more.scales, DType::F32,
          {planes, ((more.rowInBlock + rows - 1) >> quantShift) + 1,
           ((more.colInBlock + cols - 1) >> quantShift) + 1});
    if (more.loraRank > 0) {
      add(more.loraA, more.loraAType, {planes, more.loraRank, cols});
      add(more.loraB, more.loraBType, {planes, rows, more.loraRank});
    }
  }

  void add(const Operand &operand, DType dtype,
           std::array<int64_t, copyDims> shape) {
    int64_t bytes = byteWidth(dtype);
    for (int dim = 0; dim < copyDims; ++dim)
      bytes += (shape[dim] - 1) * operand.strides[dim];
    std::byte *base = *reachAll(onDevice.bases + operand.base, 1);
    bases.resize(std::max<size_t>(bases.size(), operand.base + 1));
    bases[operand.base] =
        reachAll(base + operand.offset, bytes) - operand.offset;
  }

  const cuda::Batch &onDevice;
  std::vector<std::byte *> bases;
};

} // namespace
} // namespace reshard::fake

using namespace reshard;
using namespace reshard::fake;

const void *cuda::copyKernel() {
  return reinterpret_cast<const void *>(&cuda::copyKernel);
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes *, const void *kernel) {
  return kernel == cuda::copyKernel() ? cudaSuccess
                                      : cudaErrorInvalidDeviceFunction;
}

cudaError_t cudaLaunchKernel(const void *kernel, dim3 grid, dim3 block,
                             void **arguments, size_t, cudaStream_t stream) {
  auto held = Scheduler::lock();
  if (kernel != cuda::copyKernel() || grid.x == 0 || grid.x > INT32_MAX)
    return cudaErrorInvalidConfiguration;
  ++controls().launches;
  Scheduler &scheduler = Scheduler::current();
  auto batch = *static_cast<cuda::Batch *>(arguments[0]);
  return scheduler.enqueue(stream, [=, &scheduler] {
    try {
      Translation translation(batch);
      // Blocks may run in any order, so start at a seeded one.
      uint32_t first = scheduler.draw(grid.x);
      for (uint32_t index = 0; index < grid.x; ++index)
        for (uint32_t thread = 0; thread < block.x; ++thread)
          cuda::runCopyThread(translation.batch, (first + index) % grid.x,
                              thread);
    } catch (const std::out_of_range &fault) {
      scheduler.fail(cudaErrorIllegalAddress, fault.what());
    }
    return true;
  });
}
