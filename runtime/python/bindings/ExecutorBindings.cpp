#include "runtime/python/bindings/Bindings.h"
#include "runtime/torch/TorchExecutor.h"

namespace reshard::python {
namespace {

/// Name, tensor, chunk, and whether it is optional and trained.
using Entries = std::optional<
    std::vector<std::tuple<std::string, py::object, int, bool, bool>>>;

std::optional<std::vector<NamedTensor>> toNamed(const Entries &entries) {
  if (!entries)
    return std::nullopt;
  std::vector<NamedTensor> result;
  for (const auto &[name, tensor, chunk, optional, trained] : *entries)
    result.push_back({name, toTensor(tensor), chunk, optional, trained});
  return result;
}

/// Raises KeyboardInterrupt, or whatever else a signal handler raises.
std::function<void()> signalCheck() {
  auto mainThread = py::module_::import("threading")
                        .attr("main_thread")()
                        .attr("ident")
                        .cast<unsigned long>();
  return [mainThread] {
    if (PyThread_get_thread_ident() != mainThread)
      return;
    py::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() != 0)
      throw py::error_already_set();
  };
}

std::unique_ptr<TorchExecutor>
create(std::string_view plan, Rank rank, py::handle store, std::string name,
       const Entries &train, const Entries &rollout,
       std::optional<std::vector<int32_t>> replicas, bool pulls, double timeout,
       py::handle refusal) {
  TorchOptions options{.rank = rank,
                       .store = toStore(store),
                       .name = std::move(name),
                       .train = toNamed(train),
                       .rollout = toNamed(rollout),
                       .replicas = std::move(replicas),
                       .pulls = pulls,
                       .network = pythonGlooNetwork(),
                       .refusal = toRefusal(refusal),
                       .wait = {timeout, signalCheck()}};
  py::gil_scoped_release noGil;
  return std::make_unique<TorchExecutor>(plan, std::move(options));
}

void replaceTensors(TorchExecutor &executor, std::string_view side,
                    const py::list &tensors) {
  std::span<at::Tensor> bound = executor.tensors(
      side == sideName(Side::Train) ? Side::Train : Side::Rollout);
  for (size_t index = 0; index < bound.size(); ++index)
    bound[index] = toTensor(tensors[index]);
}

RunStats run(TorchExecutor &executor, std::optional<int64_t> version,
             bool verify, bool trace, py::handle refusal) {
  RunOptions options{.version = version,
                     .verify = verify,
                     .trace = trace,
                     .refusal = toRefusal(refusal)};
  py::gil_scoped_release noGil;
  return executor.run(std::move(options));
}

py::list spansOf(const RunStats &stats) {
  py::list spans;
  for (const RoundSpan &span : stats.spans)
    spans.append(py::make_tuple(static_cast<int>(span.lane), span.phase,
                                span.round, span.start, span.end));
  return spans;
}

} // namespace

void bindExecutor(py::module_ &module) {
  using namespace py::literals;
  py::class_<RunStats>(module, "RunStats")
      .def_readonly("seconds", &RunStats::seconds)
      .def_readonly("bytes_sent", &RunStats::bytesSent)
      .def_readonly("bytes_received", &RunStats::bytesReceived)
      .def_readonly("phases", &RunStats::phases)
      .def_property_readonly("spans", spansOf);

  py::class_<TorchExecutor>(module, "Executor",
                            py::release_gil_before_calling_cpp_dtor())
      .def(py::init(&create), "plan"_a, "rank"_a, "store"_a, "name"_a,
           "train"_a, "rollout"_a, "replicas"_a, "pulls"_a, "timeout"_a,
           "refusal"_a)
      .def("replace_tensors", replaceTensors)
      .def("run", run, "version"_a, "verify"_a, "trace"_a, "refusal"_a)
      .def_property_readonly(
          "version", [](TorchExecutor &self) { return self.core().version(); })
      .def_property_readonly(
          "pulls", [](TorchExecutor &self) { return self.core().pulls(); })
      .def_property_readonly(
          "key_prefix",
          [](TorchExecutor &self) { return self.core().keyPrefix(); })
      .def_property_readonly("warnings", [](TorchExecutor &self) {
        return self.core().warnings();
      });
}

} // namespace reshard::python
