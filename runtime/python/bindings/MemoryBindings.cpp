// Offload and reload, the steps of the switch, and the memory log's figures.

#include "runtime/memory/HostUsage.h"
#include "runtime/python/bindings/Bindings.h"
#include "runtime/torch/TorchExecutor.h"
#include "runtime/torch/TorchMemory.h"

#include <malloc.h>

namespace reshard::python {

// Freeing a tensor may take the GIL, and happens with the registry locked. So
// no thread may hold the GIL while it calls the registry.
using WithoutGil = py::call_guard<py::gil_scoped_release>;

using Request = std::tuple<py::handle, Residency, int64_t>;

/// Calls `use` on the requests that can be met. Returns why others cannot.
template <typename Use>
static std::vector<std::string> withMovable(const std::vector<Request> &given,
                                            Use use) {
  std::vector<at::Tensor> tensors;
  tensors.reserve(given.size());
  for (const Request &request : given)
    tensors.push_back(toTensor(std::get<0>(request)));

  py::gil_scoped_release release;
  std::vector<OffloadRequest> requests;
  std::vector<std::string> reasons;
  for (size_t i = 0; i < given.size(); ++i) {
    auto [_, target, writes] = given[i];
    if (const char *reason = whyImmovable(tensors[i]))
      reasons.emplace_back(reason);
    else
      requests.push_back({storageOf(tensors[i]), target, writes});
  }
  use(requests);
  return reasons;
}

static std::vector<std::string> offload(const std::vector<Request> &given,
                                        bool nonBlocking) {
  return withMovable(given, [&](std::span<const OffloadRequest> requests) {
    registry().offload(requests, {.blocking = !nonBlocking});
  });
}

static void reserve(const std::vector<Request> &given) {
  withMovable(given, [](std::span<const OffloadRequest> requests) {
    registry().reserve(requests);
  });
}

static void reload(const std::vector<py::handle> &tensors, bool nonBlocking) {
  std::vector<Storage::Key> keys;
  keys.reserve(tensors.size());
  for (py::handle tensor : tensors)
    keys.push_back(storageKey(toTensor(tensor)));
  py::gil_scoped_release release;
  registry().reload(keys, {.blocking = !nonBlocking});
}

static Residency residency(py::handle tensor) {
  Storage::Key key = storageKey(toTensor(tensor));
  py::gil_scoped_release release;
  return registry().residency(key);
}

static std::map<std::string, std::optional<int64_t>> hostUsage() {
  HostUsage usage = readHostUsage();
  return {{"rss", usage.rss},
          {"cgroup_used", usage.cgroupUsed},
          {"cgroup_shared", usage.cgroupShared},
          {"cgroup_limit", usage.cgroupLimit},
          {"host_available", usage.available},
          {"pinned", registry().hostBytes()}};
}

/// The bytes that malloc has handed out, and those that it holds.
static std::pair<size_t, size_t> heapUsage() {
  struct mallinfo2 heap = mallinfo2();
  return {heap.uordblks + heap.hblkhd, heap.arena + heap.hblkhd};
}

static Side toSide(std::string_view name) {
  return name == sideName(Side::Train) ? Side::Train : Side::Rollout;
}

static std::vector<std::pair<std::string_view, std::string_view>>
named(const std::vector<Action> &actions) {
  constexpr std::array names = {"offload",
                                "release",
                                "reload",
                                "rebuild",
                                "wake_weights",
                                "transfer",
                                "transfer_and_offload",
                                "wake_cache",
                                "sleep"};
  std::vector<std::pair<std::string_view, std::string_view>> result;
  result.reserve(actions.size());
  for (auto [kind, state] : actions)
    result.emplace_back(names[static_cast<int>(kind)],
                        stateKindName(kind == ActionKind::TransferAndOffload
                                          ? StateKind::Weights
                                          : state));
  return result;
}

/// A run that allocates managed rollout storages, and with `offloads` takes
/// train storages off the device, as its rounds come to them.
static RunStats transfer(TorchExecutor &executor,
                         std::optional<int64_t> version, bool verify,
                         py::handle refusal, bool offloads) {
  RunOptions options{
      .version = version, .verify = verify, .refusal = toRefusal(refusal)};
  py::gil_scoped_release release;
  if (executor.plan().memory.rollout == RolloutMemory::Managed)
    options.allocate = [&](int64_t first) {
      registry().allocate(storageKey(executor.tensors(Side::Rollout)[first]));
    };
  // Trimming waits for the device, so it is put off unless the engine is in
  // another process, which could not have the memory otherwise.
  MoveOptions eachMove{.trim = executor.core().hasPartner()};
  Pool *pool = nullptr;
  if (offloads)
    options.offload = [&](int64_t first) {
      const at::Tensor &tensor = executor.tensors(Side::Train)[first];
      if (whyImmovable(tensor) || hostCopyOf(tensor))
        return;
      OffloadRequest request{storageOf(tensor)};
      registry().offload({&request, 1}, eachMove);
      pool = &request.storage->pool();
    };
  RunStats stats = executor.run(std::move(options));
  if (pool)
    pool->trim();
  return stats;
}

static void agree(TorchExecutor &executor, py::handle refusal) {
  std::optional<Error> error = toRefusal(refusal);
  py::gil_scoped_release release;
  executor.core().agree(error);
}

static void bindSwitch(py::module_ &module) {
  py::class_<MemoryPlan>(module, "MemoryPlan")
      .def(py::init([](const Plan &plan) { return plan.memory; }))
      .def_property_readonly("managed",
                             [](const MemoryPlan &plan) {
                               return plan.rollout == RolloutMemory::Managed;
                             })
      .def_property_readonly(
          "enter", [](const MemoryPlan &plan) { return named(plan.enter); })
      .def_property_readonly(
          "exit", [](const MemoryPlan &plan) { return named(plan.exit); });
  module.def("transfer", transfer);
  module.def("agree", agree);
  module.def("device_bytes", [](TorchExecutor &executor) {
    return executor.core().deviceBytes();
  });
  module.def("holds", [](TorchExecutor &executor, std::string_view side) {
    return executor.core().holds(toSide(side));
  });
  module.def("storages", [](TorchExecutor &executor, std::string_view side) {
    return executor.core().storages(toSide(side));
  });
  module.def(
      "reach",
      [](TorchExecutor &executor, uint32_t milestone) {
        executor.core().reach(milestone);
      },
      WithoutGil());
  module.def(
      "await_partner",
      [](TorchExecutor &executor, uint32_t milestone) {
        executor.core().awaitPartner(milestone);
      },
      WithoutGil());
}

void bindMemory(py::module_ &module) {
  bindSwitch(module);
  py::enum_<Residency>(module, "Residency")
      .value("RESIDENT", Residency::Resident)
      .value("OFFLOADED", Residency::Offloaded)
      .value("FROZEN", Residency::Frozen)
      .value("RELEASED", Residency::Released)
      .value("VACANT", Residency::Vacant);
  module.def("offload", offload);
  module.def("reserve", reserve);
  module.def("reload", reload);
  module.def("residency", residency);
  module.def("wait_for_offload", [] { registry().wait(); }, WithoutGil());
  module.def("trim_host_memory", [] { registry().trim(); }, WithoutGil());
  module.def("host_usage", hostUsage, WithoutGil());
  module.def("heap_usage", heapUsage);
}

} // namespace reshard::python
