#include "runtime/torch/TorchExecutor.h"

#include "runtime/plan/PlanFile.h"
#include "runtime/torch/TorchBackend.h"
#include "runtime/torch/TorchMemory.h"

#include <map>

namespace reshard {
namespace {

template <typename... Parts>
[[noreturn]] void refuseTensor(Side side, std::string_view name,
                               const Parts &...parts) {
  throw Error(ErrorKind::Binding,
              concat(sideName(side), " tensor ", name, ' ', parts...));
}

std::optional<DType> toDType(c10::ScalarType type) {
  switch (type) {
  case c10::kFloat:
    return DType::F32;
  case c10::kBFloat16:
    return DType::BF16;
  case c10::kHalf:
    return DType::F16;
  case c10::kFloat8_e4m3fn:
    return DType::F8E4M3;
  case c10::kByte:
    return DType::U8;
  case c10::kChar:
    return DType::I8;
  case c10::kInt:
    return DType::I32;
  case c10::kLong:
    return DType::I64;
  case c10::kDouble:
    return DType::F64;
  default:
    return std::nullopt;
  }
}

/// True if the tensor's values are just the bytes of its storage.
bool isPlain(const at::Tensor &tensor) {
  return tensor.defined() && tensor.layout() == c10::kStrided &&
         tensor.has_storage() && !tensor.is_nested() && !tensor.is_neg() &&
         !tensor.key_set().has(c10::DispatchKey::Python);
}

void requireUsable(Side side, std::string_view name, const at::Tensor &tensor,
                   c10::Device device) {
  if (!isPlain(tensor))
    refuseTensor(side, name,
                 "is sparse, lazy or a tensor subclass; expected a dense "
                 "tensor that holds its own values");
  if (tensor.numel() > 0 && tensor.device() != device)
    refuseTensor(side, name, "is on ", tensor.device(), ", but this rank uses ",
                 device, "; move all of a rank's tensors to one device");
}

/// The first accelerator that holds a weight, or else the CPU.
c10::Device chooseDevice(const TorchOptions &options) {
  for (const auto *side : {&options.train, &options.rollout})
    if (*side)
      for (const NamedTensor &named : **side)
        if (const at::Tensor &tensor = named.tensor;
            !named.optional && tensor.defined() && !tensor.is_cpu() &&
            !tensor.is_meta())
          return tensor.device();
  return c10::kCPU;
}

LocalTensor describe(const NamedTensor &named) {
  LocalTensor result{
      .name = named.name,
      .chunk = named.chunk,
      .optional = named.optional,
      .trained = named.trained ||
                 (named.tensor.defined() && named.tensor.requires_grad())};
  const at::Tensor &tensor = named.tensor;
  if (!isPlain(tensor)) {
    result.otherDType = "a sparse, lazy or subclassed tensor";
    return result;
  }
  result.dtype = toDType(tensor.scalar_type());
  if (!result.dtype)
    result.otherDType = c10::toString(tensor.scalar_type());
  result.shape = tensor.sizes().vec();
  result.strides = tensor.strides().vec();
  result.storageOffset = tensor.storage_offset() * tensor.element_size();
  return result;
}

/// Where a tensor starts, in a form that holds while its memory is released.
std::pair<const c10::StorageImpl *, int64_t> placeOf(const at::Tensor &tensor) {
  return {tensor.storage().unsafeGetStorageImpl(),
          tensor.storage_offset() * tensor.element_size()};
}

bool fitsInStorage(const at::Tensor &tensor) {
  int64_t last = tensor.storage_offset();
  for (int64_t dim = 0; dim < tensor.dim(); ++dim)
    last += (tensor.size(dim) - 1) * tensor.stride(dim);
  return std::cmp_less_equal((last + 1) * tensor.element_size(),
                             tensor.storage().nbytes());
}

} // namespace

TorchExecutor::TorchExecutor(std::string_view planBytes, TorchOptions options)
    : parsed(std::make_shared<Plan>(parsePlan(planBytes))),
      boundDevice(chooseDevice(options)) {
  if (!options.store)
    refuse("TorchOptions::store is empty; pass wrapStore() of a c10d store");
  BindOptions binding{.plan = parsed,
                      .checksum = planChecksum(planBytes),
                      .rank = options.rank,
                      .store = std::move(options.store),
                      .name = std::move(options.name),
                      .replicas = std::move(options.replicas),
                      .pulls = options.pulls,
                      .refusal = std::move(options.refusal),
                      .wait = std::move(options.wait)};
  // Even a rank that refuses must say which sides it stands for.
  if (options.train)
    binding.train.emplace();
  if (options.rollout)
    binding.rollout.emplace();
  try {
    if (options.train)
      binding.train = bind(Side::Train, *options.train);
    if (options.rollout)
      binding.rollout = bind(Side::Rollout, *options.rollout);
    binding.backend = makeBackend(boundDevice, std::move(options.network));
  } catch (const Error &error) {
    binding.refusal = binding.refusal.value_or(error);
  }
  executor.emplace(std::move(binding));
}

SideTensors TorchExecutor::bind(Side side,
                                const std::vector<NamedTensor> &named) {
  BoundSide &state = bound(side);
  std::map<const c10::StorageImpl *, size_t> storages;
  std::map<std::pair<const c10::StorageImpl *, int64_t>, size_t> places;
  for (size_t index = 0; index < named.size(); ++index) {
    const at::Tensor &tensor = named[index].tensor;
    if (!named[index].optional)
      requireUsable(side, named[index].name, tensor, boundDevice);
    size_t storage = index, twin = index;
    if (isPlain(tensor) && tensor.numel() > 0) {
      storage = storages.emplace(placeOf(tensor).first, index).first->second;
      twin = places.emplace(placeOf(tensor), index).first->second;
    }
    state.tensors.push_back(tensor);
    state.descriptions.push_back(describe(named[index]));
    state.descriptions.back().storage = static_cast<int64_t>(storage);
    state.twins.push_back(twin);
  }
  return {state.descriptions,
          [this, side](size_t index) { return addressOf(side, index); }};
}

std::byte *TorchExecutor::addressOf(Side side, size_t index) {
  const BoundSide &state = bound(side);
  const at::Tensor &tensor = state.tensors[index];
  const LocalTensor &was = state.descriptions[index];
  requireUsable(side, was.name, tensor, boundDevice);
  if (toDType(tensor.scalar_type()) != was.dtype ||
      tensor.sizes() != c10::IntArrayRef(was.shape) ||
      tensor.strides() != c10::IntArrayRef(was.strides))
    refuseTensor(side, was.name, "is now ", tensor.scalar_type(), ' ',
                 tensor.sizes(), " with strides ", tensor.strides(),
                 ", which is not how it was bound; make a new executor");
  if (side == Side::Train)
    if (std::byte *copy = hostCopyOf(tensor))
      return copy;
  if (tensor.numel() == 0 || !fitsInStorage(tensor))
    return nullptr;
  // Writing may first have to break a copy-on-write share.
  const void *address =
      side == Side::Train ? tensor.const_data_ptr() : tensor.mutable_data_ptr();
  return static_cast<std::byte *>(const_cast<void *>(address));
}

RunStats TorchExecutor::run(RunOptions options) {
  options.stream = currentStream(boundDevice);
  // Only one of two tied tensors is written, so the other would go stale.
  for (size_t index = 0; index < rollout.twins.size(); ++index) {
    size_t twin = rollout.twins[index];
    const at::Tensor &a = rollout.tensors[twin], &b = rollout.tensors[index];
    if (twin != index && !options.refusal &&
        !rollout.descriptions[index].optional &&
        !(isPlain(a) && isPlain(b) && placeOf(a) == placeOf(b)))
      options.refusal.emplace(
          ErrorKind::Binding,
          concat("rollout tensor ", rollout.descriptions[index].name,
                 " no longer shares memory with ",
                 rollout.descriptions[twin].name, "; tie them again"));
  }
  try {
    RunStats stats = executor->run(options);
    markWritten();
    return stats;
  } catch (...) {
    if (!executor->weightsIntact())
      markWritten();
    throw;
  }
}

void TorchExecutor::markWritten() {
  for (const at::Tensor &tensor : rollout.tensors)
    if (tensor.defined() && !tensor.is_inference())
      tensor.unsafeGetTensorImpl()->bump_version();
}

} // namespace reshard
