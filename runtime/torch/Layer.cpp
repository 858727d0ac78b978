#include "runtime/torch/Layer.h"

#include "runtime/core/support/System.h"
#include "runtime/torch/TorchJobView.h"
#include "runtime/torch/TorchMemory.h"

#include <c10/util/ScopeExit.h>
#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>
#include <torch/version.h>

namespace reshard::layer {
namespace {

at::Tensor toTensor(TensorHandle handle) {
  return at::Tensor(
      c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>::
          unsafe_reclaim_from_nonowning(
              static_cast<c10::TensorImpl *>(handle)));
}

std::optional<std::vector<NamedTensor>>
toNamed(std::optional<std::vector<Named>> side) {
  if (!side)
    return std::nullopt;
  std::vector<NamedTensor> result;
  for (auto &[name, handle, chunk, optional, trained] : *side)
    result.push_back(
        {std::move(name), toTensor(handle), chunk, optional, trained});
  return result;
}

template <typename Result>
std::function<Result(int32_t, std::span<const NamedTensor>)> takingTensors(
    std::function<Result(int32_t, const std::vector<Named> &)> callback) {
  if (!callback)
    return nullptr;
  return [callback = std::move(callback)](
             int32_t batch, std::span<const NamedTensor> inboxes) {
    std::vector<Named> handles;
    for (const NamedTensor &inbox : inboxes)
      handles.push_back({inbox.name, inbox.tensor.unsafeGetTensorImpl()});
    return callback(batch, handles);
  };
}

std::vector<StateTensor> toState(const StateHandles &handles) {
  std::vector<StateTensor> state;
  for (size_t kind = 0; kind < handles.size(); ++kind)
    for (TensorHandle handle : handles[kind])
      state.push_back({toTensor(handle), static_cast<StateKind>(kind)});
  return state;
}

GlooFactory glooThrough(decltype(Options::addGloo) addGloo) {
  return [addGloo = std::move(addGloo)](
             const c10::intrusive_ptr<c10d::Store> &store, int rank, int size,
             std::chrono::milliseconds timeout) {
    auto group = c10::make_intrusive<c10d::ProcessGroup>(store, rank, size);
    std::string name = concat("reshard/", randomWord());
    c10d::register_process_group(name, group);
    auto forget =
        c10::make_scope_exit([&] { c10d::unregister_process_group(name); });
    addGloo(name, timeout);
    return group->getBackend(c10::kCPU);
  };
}

int cudaIndexOf(c10::Device device) {
  return device.is_cuda() ? device.index() : -1;
}

class TorchBound final : public Bound {
public:
  TorchBound(std::shared_ptr<const Plan> part, uint64_t checksum,
             TorchOptions options)
      : executor(std::move(part), checksum, std::move(options)) {}

  Executor &core() override { return executor.core(); }
  Switch &switcher() override { return executor.switcher(); }
  RunStats run(RunOptions options) override {
    return executor.run(std::move(options));
  }
  void start(RunOptions options) override {
    executor.start(std::move(options));
  }
  RunStats commit() override { return executor.commit(); }
  void audit(RunOptions options) override {
    executor.audit(std::move(options));
  }
  void replace(Side side, std::span<const TensorHandle> tensors) override {
    std::span<at::Tensor> bound = executor.tensors(side);
    if (tensors.size() != bound.size())
      refuse(bound.size(), ' ', sideName(side), " tensors are bound, not ",
             tensors.size());
    std::ranges::transform(tensors, bound.begin(), toTensor);
  }
  void close() override { executor.close(); }
  int deviceIndex() const override { return cudaIndexOf(executor.device()); }

private:
  TorchExecutor executor;
};

class TorchLayer final : public Layer {
public:
  std::string torchVersion() const override { return TORCH_VERSION; }

  std::unique_ptr<Bound> bind(std::shared_ptr<const Plan> part,
                              uint64_t checksum,
                              Options options) const override {
    std::optional<c10::Device> device;
    if (options.deviceIndex >= 0)
      device.emplace(c10::kCUDA,
                     static_cast<c10::DeviceIndex>(options.deviceIndex));
    return std::make_unique<TorchBound>(
        std::move(part), checksum,
        TorchOptions{
            .rank = options.rank,
            .store = wrapStore(
                c10d::resolve_process_group(options.storeGroup)->getStore()),
            .name = std::move(options.name),
            .train = toNamed(std::move(options.train)),
            .rollout = toNamed(std::move(options.rollout)),
            .replicas = std::move(options.replicas),
            .pulls = options.pulls,
            .network = glooNetwork(glooThrough(std::move(options.addGloo))),
            .refusal = std::move(options.refusal),
            .wait = std::move(options.wait),
            .state =
                [state = std::move(options.state)] { return toState(state()); },
            .refresh = std::move(options.refresh),
            .hooks = std::move(options.hooks),
            .observer = std::move(options.observer),
            .replay = takingTensors(std::move(options.replay)),
            .rehearse = takingTensors(std::move(options.rehearse)),
            .device = device,
            .subset = std::move(options.subset),
            .background = std::move(options.background)});
  }

  std::vector<Found> findStorages(const StateHandles &tensors) const override {
    std::vector<Found> found;
    for (const auto &[tensor, kind] : distinctStorages(toState(tensors))) {
      std::shared_ptr<Storage> storage = storageOf(tensor);
      found.push_back(
          {storage, storage->retain(), kind, cudaIndexOf(tensor.device())});
    }
    return found;
  }
};

} // namespace
} // namespace reshard::layer

extern "C" [[gnu::visibility("default")]] const reshard::layer::Layer *
reshardLayer() {
  static const reshard::layer::TorchLayer layer;
  return &layer;
}
