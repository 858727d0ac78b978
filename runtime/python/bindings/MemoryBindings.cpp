// Offload and reload, and the memory log's figures.

#include "runtime/core/support/HostUsage.h"
#include "runtime/python/bindings/Bindings.h"

#include <dlfcn.h>

namespace reshard::python {

// Freeing a tensor may take the GIL, and happens with the registry locked. So
// no thread may hold the GIL while it calls the registry.
using WithoutGil = py::call_guard<py::gil_scoped_release>;

/// A storage, where it is to go, and a count of the writes to it.
using Request = std::tuple<const layer::Found *, Residency, int64_t>;

static std::vector<layer::Found> findStorages(py::handle lists) {
  layer::StateHandles handles = stateHandlesOf(lists);
  py::gil_scoped_release release;
  return torchLayer().findStorages(handles);
}

/// Returns what kinds of memory had to stay.
static std::set<std::string> offload(const std::vector<Request> &given,
                                     bool nonBlocking) {
  MoveOptions options{.blocking = !nonBlocking,
                      .wait = {.interrupt = signalCheck()}};
  py::gil_scoped_release release;
  registry().wait(options.wait);
  std::vector<OffloadRequest> requests;
  std::set<std::string> immovable;
  for (auto [found, target, writes] : given) {
    if (const char *memory = found->storage->whyImmovable())
      immovable.emplace(memory);
    else
      requests.push_back({found->storage, target, writes});
  }
  registry().offload(requests, options);
  return immovable;
}

static void reload(const std::vector<const layer::Found *> &storages,
                   bool nonBlocking) {
  MoveOptions options{.blocking = !nonBlocking,
                      .wait = {.interrupt = signalCheck()}};
  std::vector<Storage::Key> keys;
  keys.reserve(storages.size());
  for (const layer::Found *found : storages)
    keys.push_back(found->storage->key());
  py::gil_scoped_release release;
  registry().reload(keys, options);
}

static void waitForOffload() {
  WaitPolicy policy{.interrupt = signalCheck()};
  py::gil_scoped_release release;
  registry().wait(policy);
}

static Residency residencyOf(const layer::Found &found) {
  py::gil_scoped_release release;
  return registry().residency(found.storage->key());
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

/// glibc's mallinfo and mallinfo2, which differ only in the type of the fields.
template <typename Size> struct MallocInfo {
  Size arena, ordblks, smblks, hblks, hblkhd, usmblks, fsmblks, uordblks,
      fordblks, keepcost;
};

template <typename Size>
static std::pair<size_t, size_t> heapUsageFrom(void *function) {
  auto heap = reinterpret_cast<MallocInfo<Size> (*)()>(function)();
  size_t mapped = heap.hblkhd;
  return {heap.uordblks + mapped, heap.arena + mapped};
}

/// The bytes that malloc has handed out, and those that it holds. Before glibc
/// 2.33 there is only mallinfo, whose fields wrap around at 4 GiB.
static std::pair<size_t, size_t> heapUsage() {
  if (void *function = dlsym(RTLD_DEFAULT, "mallinfo2"))
    return heapUsageFrom<size_t>(function);
  return heapUsageFrom<uint32_t>(dlsym(RTLD_DEFAULT, "mallinfo"));
}

void bindMemory(py::module_ &module) {
  py::enum_<Residency>(module, "Residency")
      .value("RESIDENT", Residency::Resident)
      .value("OFFLOADED", Residency::Offloaded)
      .value("FROZEN", Residency::Frozen)
      .value("RELEASED", Residency::Released)
      .value("VACANT", Residency::Vacant);
  py::class_<layer::Found>(module, "Storage")
      .def_readonly("kind", &layer::Found::kind)
      .def_readonly("device_index", &layer::Found::deviceIndex)
      .def_property_readonly("key",
                             [](const layer::Found &found) {
                               return reinterpret_cast<uintptr_t>(
                                   found.storage->key());
                             })
      .def_property_readonly("nbytes",
                             [](const layer::Found &found) {
                               return found.storage->bytes().size();
                             })
      .def_property_readonly("residency", residencyOf)
      .def("weak", [](const layer::Found &found) {
        return layer::Found{found.storage, nullptr, found.kind};
      });
  module.def("find_storages", findStorages);
  module.def("offload", offload);
  module.def("reload", reload);
  module.def("wait_for_offload", waitForOffload);
  module.def("trim_host_memory", [] { registry().trim(); }, WithoutGil());
  module.def("host_usage", hostUsage, WithoutGil());
  module.def("heap_usage", heapUsage);
}

} // namespace reshard::python
