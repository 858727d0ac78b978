// The LibTorch layer, as the Python module sees it. The layer is built once for
// each release of torch and the module once for each Python, so this header
// includes nothing of either.

#ifndef RESHARD_RUNTIME_TORCH_LAYER_H
#define RESHARD_RUNTIME_TORCH_LAYER_H

#include "runtime/core/switch/Switch.h"
#include "runtime/cpu/Network.h"

namespace reshard::layer {

/// A c10::TensorImpl, which Python shows as Tensor._cdata. The caller keeps the
/// tensor alive during a call.
using TensorHandle = void *;

/// As NamedTensor.
struct Named {
  std::string name;
  TensorHandle tensor = nullptr;
  int32_t chunk = 0;
  bool optional = false;
  bool trained = false;
};

/// Tensors of training state, by StateKind.
using StateHandles = std::array<std::vector<TensorHandle>, numStateKinds>;

/// As TorchOptions. Stores and Gloo groups cross in a process group that is
/// registered with c10d under a name.
struct Options {
  Rank rank = 0;
  /// A group that has the store.
  std::string storeGroup;
  std::string name;
  std::optional<std::vector<Named>> train;
  std::optional<std::vector<Named>> rollout;
  std::optional<std::vector<int32_t>> replicas;
  bool pulls = true;
  /// Gives the named group a Gloo back end, on the group's own store.
  std::function<void(const std::string &group,
                     std::chrono::milliseconds timeout)>
      addGloo;
  std::optional<Error> refusal;
  WaitPolicy wait;
  std::function<StateHandles()> state;
  std::function<void()> refresh;
  Hooks hooks;
  SwitchObserver observer;
  /// Either may be empty. The handles are good during the call.
  std::function<void(int32_t batch, const std::vector<Named> &)> replay;
  std::function<std::vector<std::string>(int32_t batch,
                                         const std::vector<Named> &)>
      rehearse;
  /// The index of TorchOptions::device, or -1.
  int deviceIndex = -1;
  SubsetPlan subset;
  BackgroundOptions background;
};

/// A TorchExecutor.
class Bound {
public:
  virtual ~Bound() = default;

  virtual Executor &core() = 0;
  virtual Switch &switcher() = 0;
  virtual RunStats run(RunOptions options) = 0;
  virtual void start(RunOptions options) = 0;
  virtual RunStats commit() = 0;
  virtual void audit(RunOptions options) = 0;
  virtual void replace(Side side, std::span<const TensorHandle> tensors) = 0;
  virtual void close() = 0;
  /// The index of the CUDA device, or -1 on a CPU.
  virtual int deviceIndex() const = 0;
};

/// A storage of training state.
struct Found {
  std::shared_ptr<Storage> storage;
  std::shared_ptr<void> life;
  StateKind kind = StateKind::Weights;
  int deviceIndex = -1;
};

class Layer {
public:
  virtual ~Layer() = default;

  /// That of the headers that the layer was built with.
  virtual std::string torchVersion() const = 0;
  virtual std::unique_ptr<Bound> bind(std::shared_ptr<const Plan> part,
                                      uint64_t checksum,
                                      Options options) const = 0;
  /// See distinctStorages.
  virtual std::vector<Found>
  findStorages(const StateHandles &tensors) const = 0;
};

/// The name of the layer's one exported function, an EntryPoint.
inline constexpr const char *entryPointName = "reshardLayer";
using EntryPoint = const Layer *();

} // namespace reshard::layer

#endif // RESHARD_RUNTIME_TORCH_LAYER_H
