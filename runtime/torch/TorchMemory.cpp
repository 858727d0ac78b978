#include "runtime/torch/TorchMemory.h"

#include "runtime/torch/TorchBackend.h"

#include <ATen/MapAllocator.h>
#include <ATen/core/TensorBase.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/DeviceGuard.h>

#include <malloc.h>
#include <sys/mman.h>
#include <unistd.h>

namespace reshard {
namespace {

// Torch can make every use of a storage's data throw, which beats a crash on a
// null pointer, but has no call to undo that. An explicit instantiation is the
// one place where C++ lets us name the private flag.
using StorageFlag = bool c10::StorageImpl::*;
StorageFlag throwsOnUseFlag();
template <StorageFlag Flag> struct NameFlag {
  friend StorageFlag throwsOnUseFlag() { return Flag; }
};
template struct NameFlag<&c10::StorageImpl::throw_on_immutable_data_ptr_>;

constexpr const char *offloadedMessage =
    "reshard has taken this tensor off its device; call reshard.reload on it, "
    "or enter or leave the rollout, before using it";

class TorchPool final : public Pool {
public:
  explicit TorchPool(c10::Device place)
      : place(place), copier(makeBackend(place).device) {}

  Device &device() override { return *copier; }
  CallerStream stream() override { return currentStream(place); }

  void trim() override {
    // A new thread would otherwise open a context on the first GPU.
    c10::DeviceGuard guard(place);
    if (place.is_cpu())
      malloc_trim(0);
    else
      c10::getDeviceAllocator(place.type())->emptyCache();
  }

private:
  c10::Device place;
  std::shared_ptr<Device> copier;
};

class TorchStorage final : public Storage {
public:
  TorchStorage(const c10::Storage &storage, Pool &pool)
      : reference(storage.getWeakStorageImpl()),
        impl(*storage.unsafeGetStorageImpl()), owner(pool) {}

  Key key() const override { return &impl; }
  Pool &pool() const override { return owner; }
  bool alive() const override { return !reference.expired(); }

  std::span<std::byte> bytes() const override {
    return {static_cast<std::byte *>(impl._mutable_data_ptr_no_checks().get()),
            impl.nbytes()};
  }

  std::shared_ptr<void> detach() override;
  void attach(int64_t size) override;
  void zero() override;

private:
  bool mayHaveRawViews() const;
  c10::DataPtr allocate(int64_t size);

  c10::weak_intrusive_ptr<c10::StorageImpl> reference;
  c10::StorageImpl &impl;
  Pool &owner;
  /// The allocation of a detached storage that has to keep its address.
  std::shared_ptr<c10::DataPtr> parked;
};

} // namespace

/// The addresses of the pages of size `page` that lie wholly in `bytes`.
static Range pagesInside(std::span<std::byte> bytes, int64_t page) {
  auto address = reinterpret_cast<intptr_t>(bytes.data());
  return {roundUp(address, page), (address + std::ssize(bytes)) / page * page};
}

static void advise(Range pages, int advice) {
  if (!pages.empty())
    madvise(reinterpret_cast<void *>(pages.lo), pages.size(), advice);
}

/// Faulting fresh memory in, a small page at a time, would cost several times
/// as much as the copy. Both hints may be ignored.
static void prepareForWriting(std::span<std::byte> bytes) {
  auto address = reinterpret_cast<intptr_t>(bytes.data());
  int64_t page = getpagesize();
  Range all{address / page * page, roundUp(address + std::ssize(bytes), page)};
  Range huge = pagesInside(bytes, int64_t{2} << 20);
  advise(all, MADV_HUGEPAGE);
  if (huge.empty())
    return advise(all, MADV_POPULATE_WRITE);
  advise({all.lo, huge.lo}, MADV_POPULATE_WRITE);
  advise({huge.hi, all.hi}, MADV_POPULATE_WRITE);
}

/// Tensor.numpy() hands out the address, and marks the storage as fixed.
bool TorchStorage::mayHaveRawViews() const {
  return impl.device_type() == c10::kCPU && !impl.resizable() &&
         impl.data_ptr().get_deleter() ==
             c10::GetAllocator(c10::kCPU)->raw_deleter();
}

std::shared_ptr<void> TorchStorage::detach() {
  std::span<std::byte> old = bytes();
  bool keepsAddress = mayHaveRawViews();
  auto memory = std::make_shared<c10::DataPtr>(
      std::move(impl._mutable_data_ptr_no_checks()));
  impl.set_data_ptr_noswap(c10::DataPtr(nullptr, memory->device()));
  impl.set_nbytes(0);
  impl.release_data_and_set_meta_custom_data_ptr_error_msg_(offloadedMessage);
  if (!keepsAddress)
    return memory;
  parked = memory;
  return {old.data(), [memory, old](void *) {
            advise(pagesInside(old, getpagesize()), MADV_DONTNEED);
          }};
}

c10::DataPtr TorchStorage::allocate(int64_t size) {
  // Borrowed memory, such as a mapped checkpoint, comes back as torch's own.
  if (!impl.resizable()) {
    impl.set_allocator(c10::GetAllocator(impl.device_type()));
    impl.set_resizable(true);
  }
  try {
    c10::DeviceGuard guard(impl.device());
    return impl.allocator()->allocate(size);
  } catch (const c10::Error &error) {
    throw Error(ErrorKind::Memory,
                concat("no room for ", size, " bytes on ", impl.device(),
                       "; free or offload something else, then try again (",
                       error.what_without_backtrace(), ")"));
  }
}

void TorchStorage::attach(int64_t size) {
  impl.set_data_ptr_noswap(parked ? std::move(*std::exchange(parked, nullptr))
                                  : allocate(size));
  impl.set_nbytes(size);
  impl.*throwsOnUseFlag() = false;
  if (impl.device_type() == c10::kCPU)
    prepareForWriting(bytes());
}

void TorchStorage::zero() {
  auto view = at::detail::make_tensor_base<c10::TensorImpl>(
      c10::Storage(reference.lock()),
      c10::DispatchKeySet(
          c10::computeDispatchKey(c10::kByte, c10::kStrided, impl.device())),
      caffe2::TypeMeta::Make<uint8_t>());
  view.unsafeGetTensorImpl()->set_sizes_contiguous({std::ssize(bytes())});
  view.zero_();
}

static Pool &poolOf(c10::Device place) {
  static std::mutex mutex;
  static auto &pools = *new std::unordered_map<c10::Device, TorchPool>;
  std::scoped_lock lock(mutex);
  return pools.try_emplace(place, place).first->second;
}

Registry &registry() {
  static auto &instance = *new Registry;
  return instance;
}

Storage::Key storageKey(const at::TensorBase &tensor) {
  return tensor.storage().unsafeGetStorageImpl();
}

std::shared_ptr<Storage> storageOf(const at::TensorBase &tensor) {
  const c10::Storage &storage = tensor.storage();
  return std::make_shared<TorchStorage>(storage, poolOf(storage.device()));
}

const char *whyImmovable(const at::TensorBase &tensor) {
  const c10::Storage &storage = tensor.storage();
  if (storage.nbytes() == 0)
    return nullptr;
  if (storage.device().is_cpu()) {
    constexpr int shared =
        at::ALLOCATOR_MAPPED_SHARED | at::ALLOCATOR_MAPPED_SHAREDMEM;
    at::MapAllocator *map = at::MapAllocator::fromDataPtr(storage.data_ptr());
    return map && (map->flags() & shared) != 0
               ? "memory that other processes share"
               : nullptr;
  }
  // A device is busy until a call that did not block has finished.
  registry().wait();
  if (poolOf(storage.device())
          .device()
          .isManaged(static_cast<const std::byte *>(storage.data())))
    return "managed CUDA memory";
  return storage.resizable() ? nullptr
                             : "device memory that torch does not own";
}

std::byte *hostCopyOf(const at::TensorBase &tensor) {
  std::byte *copy = registry().hostCopy(storageKey(tensor));
  return copy ? copy + tensor.storage_offset() * tensor.element_size()
              : nullptr;
}

} // namespace reshard
