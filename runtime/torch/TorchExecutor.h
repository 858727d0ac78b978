// Runs a plan on LibTorch tensors: the API for C++ trainers.

#ifndef RESHARD_RUNTIME_TORCH_TORCHEXECUTOR_H
#define RESHARD_RUNTIME_TORCH_TORCHEXECUTOR_H

#include "runtime/core/Executor.h"
#include "runtime/torch/C10d.h"

#include <ATen/core/Tensor.h>

namespace reshard {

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
};

/// An Executor whose back end follows from the tensors' device.
class TorchExecutor {
public:
  /// Collective. `planBytes` are the contents of a plan file.
  TorchExecutor(std::string_view planBytes, TorchOptions options);
  TorchExecutor(const TorchExecutor &) = delete;
  TorchExecutor &operator=(const TorchExecutor &) = delete;

  /// Collective. Reads the tensors' addresses anew, follows torch's current
  /// stream, and bumps the version counters of the rollout's tensors.
  RunStats run(RunOptions options = {});

  Executor &core() { return *executor; }
  const Plan &plan() const { return *parsed; }
  c10::Device device() const { return boundDevice; }

  /// A side's tensors, in the order given. One may be replaced between runs by
  /// another of the same shape, strides and dtype. RunOptions's callbacks name
  /// a storage by the index of its first tensor here.
  std::span<at::Tensor> tensors(Side side) { return bound(side).tensors; }

private:
  struct BoundSide {
    std::vector<at::Tensor> tensors;
    /// As they were when bound.
    std::vector<LocalTensor> descriptions;
    /// The first tensor that began at the same address then.
    std::vector<size_t> twins;
  };

  BoundSide &bound(Side side) { return side == Side::Train ? train : rollout; }
  SideTensors bind(Side side, const std::vector<NamedTensor> &named);
  std::byte *addressOf(Side side, size_t index);
  void markWritten();

  std::shared_ptr<const Plan> parsed;
  c10::Device boundDevice = c10::kCPU;
  BoundSide train;
  BoundSide rollout;
  std::optional<Executor> executor;
};

} // namespace reshard

#endif // RESHARD_RUNTIME_TORCH_TORCHEXECUTOR_H
