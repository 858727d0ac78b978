#include "runtime/torch/TorchExecutor.h"

#include "runtime/core/switch/Switch.h"
#include "runtime/plan/Names.h"
#include "runtime/plan/PlanFile.h"
#include "runtime/torch/TorchBackend.h"
#include "runtime/torch/TorchJobView.h"
#include "runtime/torch/TorchMemory.h"

namespace reshard {

/// The first accelerator that holds a weight, or else the caller's choice.
static c10::Device chooseDevice(const TorchOptions &options) {
  for (const auto *side : {&options.train, &options.rollout})
    if (*side)
      for (const NamedTensor &named : **side)
        if (const at::Tensor &tensor = named.tensor;
            !named.optional && !needsNoSync(named.name) && tensor.defined() &&
            !tensor.is_cpu() && !tensor.is_meta())
          return tensor.device();
  return options.device.value_or(c10::kCPU);
}

/// Turns a callback that takes tensors into one that takes inboxes.
template <typename Result>
static std::function<Result(int32_t, std::span<const Inbox>)> takingInboxes(
    std::function<Result(int32_t, std::span<const NamedTensor>)> callback,
    c10::Device device) {
  if (!callback)
    return nullptr;
  return [callback = std::move(callback),
          device](int32_t batch, std::span<const Inbox> inboxes) {
    std::vector<NamedTensor> tensors;
    for (const Inbox &inbox : inboxes)
      tensors.push_back({inbox.name, tensorOf(inbox, device)});
    try {
      return callback(batch, tensors);
    } catch (const Error &) {
      throw;
    } catch (const std::exception &error) {
      refuse(error.what());
    }
  };
}

TorchExecutor::TorchExecutor(std::string_view planBytes, TorchOptions options)
    : bytes(planBytes),
      parsed(std::make_shared<Plan>(parsePlanFor(planBytes, options.rank))) {
  bind(planChecksum(planBytes), std::move(options));
}

TorchExecutor::TorchExecutor(std::shared_ptr<const Plan> part,
                             uint64_t checksum, TorchOptions options)
    : parsed(std::move(part)) {
  bind(checksum, std::move(options));
}

void TorchExecutor::bind(uint64_t checksum, TorchOptions options) {
  job = std::make_unique<TorchJobView>(chooseDevice(options), options);
  if (!options.store)
    refuse("TorchOptions::store is empty; pass wrapStore() of a c10d store");
  BindOptions binding{
      .plan = parsed,
      .checksum = checksum,
      .rank = options.rank,
      .store = std::move(options.store),
      .name = std::move(options.name),
      .replicas = std::move(options.replicas),
      .pulls = options.pulls,
      .refusal = std::move(options.refusal),
      .wait = std::move(options.wait),
      .refresh = std::move(options.refresh),
      .replay = takingInboxes(std::move(options.replay), device()),
      .rehearse = takingInboxes(std::move(options.rehearse), device()),
      .subset = options.subset,
      .background = std::move(options.background)};
  // Even a rank that refuses must say which sides it stands for.
  if (options.train)
    binding.train.emplace();
  if (options.rollout)
    binding.rollout.emplace();
  try {
    binding.backend = makeBackend(device(), std::move(options.network));
    if (options.train)
      binding.train = job->bound(Side::Train)
                          .bind(Side::Train, *options.train, device(),
                                binding.backend.device);
    if (options.rollout)
      binding.rollout = job->bound(Side::Rollout)
                            .bind(Side::Rollout, *options.rollout, device(),
                                  binding.backend.device);
  } catch (const Error &error) {
    binding.refusal = binding.refusal.value_or(error);
  }
  if (device().is_cuda() && binding.backend.device)
    binding.releaseCache = [this, gpu = binding.backend.device,
                            wait = binding.wait] {
      // Freeing waits for the whole device, and no deadline reaches in there.
      gpu->awaitCaller(currentStream(device()), wait);
      poolOf(device()).trim();
    };
  executor.emplace(std::move(binding));
  rolloutSwitch = std::make_unique<Switch>(
      *executor,
      (executor->runsSubset() ? options.subset.plan : parsed)->memory,
      options.rank, *job, std::move(options.hooks),
      std::move(options.observer));
}

TorchExecutor::~TorchExecutor() = default;

Executor &TorchExecutor::core() {
  if (!executor)
    refuse("the executor is closed; make a new one");
  return *executor;
}

const Plan &TorchExecutor::plan() const {
  if (!whole && !bytes.empty())
    whole = parsePlan(bytes);
  return whole ? *whole : *parsed;
}

c10::Device TorchExecutor::device() const { return job->device; }

std::span<at::Tensor> TorchExecutor::tensors(Side side) {
  return job->bound(side).tensors;
}

RunStats TorchExecutor::run(RunOptions options) {
  options.stream = currentStream(device());
  RunStats stats = core().run(options);
  rolloutSwitch->afterUpdate();
  return stats;
}

void TorchExecutor::start(RunOptions options) {
  options.stream = currentStream(device());
  core().start(std::move(options));
}

RunStats TorchExecutor::commit() {
  RunStats stats = core().commit({.stream = currentStream(device())});
  rolloutSwitch->afterUpdate();
  return stats;
}

void TorchExecutor::audit(RunOptions options) {
  options.stream = currentStream(device());
  core().audit(options);
}

RunStats TorchExecutor::enterRollout(RunOptions options) {
  return rolloutSwitch->enter(std::move(options));
}

void TorchExecutor::exitRollout() { rolloutSwitch->exit(); }

bool TorchExecutor::inRollout() const { return rolloutSwitch->inRollout(); }

void TorchExecutor::close() {
  rolloutSwitch->forgetExecutor();
  executor.reset();
  for (Side side : {Side::Train, Side::Rollout})
    job->bound(side) = {};
}

} // namespace reshard
