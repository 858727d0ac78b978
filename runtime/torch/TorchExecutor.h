// Runs a plan on LibTorch tensors: the API for C++ trainers.

#ifndef RESHARD_RUNTIME_TORCH_TORCHEXECUTOR_H
#define RESHARD_RUNTIME_TORCH_TORCHEXECUTOR_H

#include "runtime/core/Executor.h"
#include "runtime/core/SwitchOptions.h"
#include "runtime/torch/C10d.h"

#include <ATen/core/Tensor.h>

namespace reshard {

class Switch;
class TorchJobView;

struct NamedTensor {
  /// The framework's name; wrapper prefixes such as `module.` may stay.
  std::string name;
  /// This rank's shard. The executor keeps a reference and never copies it.
  at::Tensor tensor;
  /// The virtual pipeline chunk that has it.
  int32_t chunk = 0;
  /// It is no error if the plan does not know it, as with a module's caches.
  bool optional = false;
  /// It is a live parameter, so another copy of it may come to differ.
  bool trained = false;
};

/// Training state beside the bound tensors.
struct StateTensor {
  at::Tensor tensor;
  StateKind kind = StateKind::Optimizer;
};

/// Fields that BindOptions has too mean what they mean there.
struct TorchOptions {
  Rank rank = 0;
  /// See wrapStore.
  std::shared_ptr<Store> store;
  std::string name;
  std::optional<std::vector<NamedTensor>> train;
  std::optional<std::vector<NamedTensor>> rollout;
  std::optional<std::vector<int32_t>> replicas;
  bool pulls = true;
  /// Only for CPU tensors on several hosts; see glooNetwork.
  NetworkFactory network;
  std::optional<Error> refusal;
  WaitPolicy wait;

  /// Lists what else the trainer holds, such as its optimizer's moments, at the
  /// start of each enterRollout. The bound tensors and their gradients are
  /// found without it.
  std::function<std::vector<StateTensor>()> state;
  /// Called before the tensors are read, in a run or a switch. It may replace
  /// some of them; if it throws an Error, all ranks refuse.
  std::function<void()> refresh;
  Hooks hooks;
  SwitchObserver observer;

  /// As BindOptions's, with each inbox as a tensor.
  std::function<void(int32_t batch, std::span<const NamedTensor> inboxes)>
      replay;
  std::function<std::vector<std::string>(int32_t batch,
                                         std::span<const NamedTensor> inboxes)>
      rehearse;
  /// The rank's GPU, for a process whose only tensors are train shards on the
  /// host. Any other follows its tensors.
  std::optional<c10::Device> device;
  /// As in BindOptions.
  SubsetPlan subset;
  BackgroundOptions background;
};

/// An Executor whose back end follows from the tensors' device.
class TorchExecutor {
public:
  /// Collective. `planBytes` are the contents of a plan file.
  TorchExecutor(std::string_view planBytes, TorchOptions options);
  /// The same for what parsePlanFor and planChecksum have made of them.
  TorchExecutor(std::shared_ptr<const Plan> part, uint64_t checksum,
                TorchOptions options);
  TorchExecutor(const TorchExecutor &) = delete;
  TorchExecutor &operator=(const TorchExecutor &) = delete;
  ~TorchExecutor();

  /// Collective. Reads the tensors' addresses anew, follows torch's current
  /// stream, bumps the version counters of the rollout's tensors, and calls
  /// Hooks::afterUpdate.
  RunStats run(RunOptions options = {});

  /// `run` in two steps, for a background plan; see Executor::start. Between
  /// them, `core().ready()` says whether the second would wait.
  void start(RunOptions options = {});
  RunStats commit();

  /// Collective. See Executor::audit.
  void audit(RunOptions options = {});

  /// Collective. Offloads, moves the weights and wakes the engine, in the
  /// plan's order. If it throws, it has gone back to training.
  RunStats enterRollout(RunOptions options = {});
  /// Puts the engine to sleep and reloads the trainer. If it throws, another
  /// call resumes at the step that failed.
  void exitRollout();
  /// From enterRollout until exitRollout has succeeded.
  bool inRollout() const;

  /// Local. Frees staging and connections, and lets go of the tensors.
  /// exitRollout still works; all else throws.
  void close();

  Executor &core();
  /// For reshard's own adapters, which take the switch in steps.
  Switch &switcher() { return *rolloutSwitch; }
  /// The whole plan, which the first call decodes; or the part that was given.
  const Plan &plan() const;
  c10::Device device() const;

  /// A side's tensors, in the order given. One may be replaced between runs by
  /// another of the same shape, strides and dtype. RunOptions's callbacks name
  /// a storage by the index of its first tensor here.
  std::span<at::Tensor> tensors(Side side);

private:
  void bind(uint64_t checksum, TorchOptions options);

  std::string bytes;
  mutable std::optional<Plan> whole;
  std::shared_ptr<const Plan> parsed;
  std::unique_ptr<TorchJobView> job;
  std::optional<Executor> executor;
  std::unique_ptr<Switch> rolloutSwitch;
};

} // namespace reshard

#endif // RESHARD_RUNTIME_TORCH_TORCHEXECUTOR_H
