// The registry of host copies over a CUDA device.

#include "runtime/cuda/CudaBackend.h"
#include "runtime/memory/Registry.h"
#include "test/cuda/DeviceBytes.h"

#include <cuda_runtime_api.h>
#include <gtest/gtest.h>

namespace reshard::test {
namespace {

constexpr int64_t storageBytes = 1 << 16;

struct CudaPool final : Pool {
  Device &device() override { return *gpu; }
  CallerStream stream() override { return nullptr; }
  void trim() override {}

  std::shared_ptr<Device> gpu = makeCudaDevice(0);
};

/// Like a caching allocator, it frees without waiting for any stream, and the
/// memory's next owner writes to it at once.
struct CachedStorage final : Storage {
  explicit CachedStorage(CudaPool &owner) : owner(owner) {}

  Key key() const override { return this; }
  Pool &pool() const override { return owner; }
  bool alive() const override { return true; }
  std::span<std::byte> bytes() const override {
    return {memory->data(), static_cast<size_t>(attached ? memory->size() : 0)};
  }
  std::shared_ptr<void> detach() override {
    attached = false;
    return {this, [this](void *) { zero(); }};
  }
  void attach(int64_t) override { attached = true; }
  void zero() override { callerCopies(*memory, *zeros); }

  static void callerCopies(Memory &target, const Memory &source) {
    EXPECT_EQ(cudaMemcpyAsync(target.data(), source.data(), source.size(),
                              cudaMemcpyDefault, nullptr),
              cudaSuccess);
  }

  CudaPool &owner;
  std::unique_ptr<Memory> memory = upload(*owner.gpu, filled(storageBytes, 0));
  std::unique_ptr<Memory> zeros = upload(*owner.gpu, filled(storageBytes, 0));
  bool attached = true;
};

TEST(OffloadTest, CopiesRunBetweenTheCallersWriteAndItsRead) {
  CudaPool pool;
  std::shared_ptr<Device> caller = makeCudaDevice(0);
  auto storage = std::make_shared<CachedStorage>(pool);
  auto result = upload(*caller, filled(storageBytes, 0));
  Registry registry;
  for (int value = 1; value < 32; ++value) {
    MoveOptions options{.blocking = value % 2 == 0};
    auto source = upload(*caller, filled(storageBytes, value));
    CachedStorage::callerCopies(*storage->memory, *source);
    registry.offload(std::array{OffloadRequest{storage}}, options);
    ASSERT_EQ(registry.hostCopy(storage->key())[storageBytes - 1],
              std::byte(value));

    registry.reload(std::array{storage->key()}, options);
    CachedStorage::callerCopies(*result, *storage->memory);
    ASSERT_EQ(cudaStreamSynchronize(nullptr), cudaSuccess);
    registry.wait();
    ASSERT_EQ(download(*caller, *result), filled(storageBytes, value));
  }
  EXPECT_EQ(registry.hostBytes(), storageBytes);
}

} // namespace
} // namespace reshard::test
