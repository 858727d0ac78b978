#include "runtime/python/bindings/Bindings.h"

#include <pybind11/chrono.h>

#include <thread>

namespace reshard::python {
namespace {

/// Name, tensor, chunk, and whether it is optional and trained.
using Entries = std::optional<
    std::vector<std::tuple<std::string, py::object, int, bool, bool>>>;

std::optional<std::vector<layer::Named>> toNamed(const Entries &entries) {
  if (!entries)
    return std::nullopt;
  std::vector<layer::Named> result;
  for (const auto &[name, tensor, chunk, optional, trained] : *entries)
    result.push_back({name, handleOf(tensor), chunk, optional, trained});
  return result;
}

py::dict toTensors(const std::vector<layer::Named> &inboxes) {
  py::object wrap = py::module_::import("torch._C").attr("_wrap_tensor_impl");
  py::dict tensors;
  for (const layer::Named &inbox : inboxes)
    tensors[py::str(inbox.name)] = wrap(py::capsule(inbox.tensor));
  return tensors;
}

/// The executor of reshard._executor. Each call is given the Python object that
/// answers its callbacks: one kept here would hide cycles from the collector.
class PythonExecutor {
public:
  PythonExecutor(std::shared_ptr<Plan> plan, uint64_t checksum,
                 std::shared_ptr<Plan> subset, uint64_t subsetChecksum,
                 Rank rank, std::string storeGroup, std::string name,
                 const Entries &train, const Entries &rollout,
                 std::optional<std::vector<int32_t>> replicas, bool pulls,
                 double timeout, py::handle refusal,
                 const std::vector<std::string> &hooks, int deviceIndex,
                 std::vector<Rank> engine, std::string address,
                 py::handle callbacks);

  /// Calls `action` without the GIL, with `callbacks` answering for Python.
  template <typename Action> auto call(py::handle callbacks, Action action) {
    if (current)
      refuse(
          "the executor is already running; call it from one thread at a time");
    Call scope(*this, callbacks);
    py::gil_scoped_release noGil;
    return action(*bound);
  }

  /// During a call, it takes effect when that ends.
  void close();

  Executor &core() { return bound->core(); }
  std::optional<int64_t> version() {
    return closed ? lastVersion : core().version();
  }

  std::unique_ptr<layer::Bound> bound;

private:
  class Call {
  public:
    Call(PythonExecutor &executor, py::handle callbacks) : executor(executor) {
      executor.current = callbacks;
      executor.caller = std::this_thread::get_id();
    }
    Call(const Call &) = delete;
    // Closing throws nothing.
    // NOLINTNEXTLINE(bugprone-exception-escape)
    ~Call() {
      executor.current = {};
      executor.listed = {};
      if (executor.closing)
        executor.close();
    }

  private:
    PythonExecutor &executor;
  };

  /// Calls a method that returns a result, and an Error in its place if it
  /// failed.
  template <typename... Arguments>
  py::object ask(const char *method, const Arguments &...arguments) {
    auto [result, failure] =
        current.attr(method)(arguments...)
            .template cast<std::pair<py::object, py::object>>();
    if (std::optional<Error> error = toRefusal(failure))
      throw Error(*error);
    return result;
  }
  void refresh();
  Hooks hooksNamed(const std::vector<std::string> &names);

  py::handle current;
  std::thread::id caller;
  /// Keeps the tensors of training state alive for the layer.
  py::object listed;
  bool closing = false;
  bool closed = false;
  std::optional<int64_t> lastVersion;
};

PythonExecutor::PythonExecutor(
    std::shared_ptr<Plan> plan, uint64_t checksum, std::shared_ptr<Plan> subset,
    uint64_t subsetChecksum, Rank rank, std::string storeGroup,
    std::string name, const Entries &train, const Entries &rollout,
    std::optional<std::vector<int32_t>> replicas, bool pulls, double timeout,
    py::handle refusal, const std::vector<std::string> &hooks, int deviceIndex,
    std::vector<Rank> engine, std::string address, py::handle callbacks) {
  layer::Options options{
      .rank = rank,
      .storeGroup = std::move(storeGroup),
      .name = std::move(name),
      .train = toNamed(train),
      .rollout = toNamed(rollout),
      .replicas = std::move(replicas),
      .pulls = pulls,
      .addGloo =
          [this](const std::string &group, std::chrono::milliseconds limit) {
            // The layer reports Gloo's failure in its own words.
            py::gil_scoped_acquire gil;
            current.attr("add_gloo")(group, limit);
          },
      .refusal = toRefusal(refusal),
      .wait = {timeout, signalCheck()},
      .state =
          [this] {
            return withGil(
                [&] { return stateHandlesOf(listed = ask("state")); });
          },
      .refresh = [this] { withGil([&] { refresh(); }); },
      .hooks = hooksNamed(hooks),
      .observer = {[this](const std::string &part) {
                     withGil([&] { current.attr("begin")(part); });
                   },
                   [this] { withGil([&] { current.attr("end")(); }); },
                   [this](const std::string &text) {
                     withGil([&] { ask("warn", text); });
                   }},
      .deviceIndex = deviceIndex,
      .background = {std::move(engine), std::move(address)}};
  if (!callbacks.attr("watch").is_none())
    options.wait.interrupt = [this, signals = signalCheck()] {
      signals();
      if (std::this_thread::get_id() == caller && current && !current.is_none())
        withGil([&] { ask("look_out"); });
    };
  if (!callbacks.attr("replay").is_none())
    options.replay = [this](int32_t batch,
                            const std::vector<layer::Named> &inboxes) {
      withGil([&] { ask("deliver", batch, toTensors(inboxes)); });
    };
  if (!callbacks.attr("rehearse").is_none())
    options.rehearse = [this](int32_t batch,
                              const std::vector<layer::Named> &inboxes) {
      return withGil([&] {
        return ask("try_out", batch, toTensors(inboxes))
            .cast<std::vector<std::string>>();
      });
    };
  options.subset = {std::move(subset), subsetChecksum};
  Call scope(*this, callbacks);
  py::gil_scoped_release noGil;
  bound = torchLayer().bind(std::move(plan), checksum, std::move(options));
}

void PythonExecutor::refresh() {
  ask("refresh", py::cpp_function([this](Side side, const py::list &tensors) {
        bound->replace(side, handlesOf(tensors));
      }));
}

Hooks PythonExecutor::hooksNamed(const std::vector<std::string> &names) {
  auto hook = [&](const char *name) -> std::function<void()> {
    if (std::ranges::count(names, name) == 0)
      return nullptr;
    return [this, name] { withGil([&] { ask("hook", name); }); };
  };
  return {hook("wake_weights"), hook("after_update"), hook("wake_cache"),
          hook("sleep")};
}

void PythonExecutor::close() {
  closing = static_cast<bool>(current);
  if (closing || closed)
    return;
  lastVersion = version();
  closed = true;
  call(py::none(), [](layer::Bound &executor) { executor.close(); });
}

RunOptions optionsOf(std::optional<int64_t> version, bool verify, bool trace,
                     py::handle refusal) {
  return {.version = version,
          .verify = verify,
          .trace = trace,
          .refusal = toRefusal(refusal)};
}

RunStats run(PythonExecutor &self, py::handle callbacks,
             std::optional<int64_t> version, bool verify, bool trace,
             py::handle refusal) {
  RunOptions options = optionsOf(version, verify, trace, refusal);
  return self.call(callbacks, [&](layer::Bound &bound) {
    return bound.run(std::move(options));
  });
}

void start(PythonExecutor &self, py::handle callbacks,
           std::optional<int64_t> version, bool verify, py::handle refusal) {
  RunOptions options = optionsOf(version, verify, /*trace=*/false, refusal);
  self.call(callbacks,
            [&](layer::Bound &bound) { bound.start(std::move(options)); });
}

RunStats commit(PythonExecutor &self, py::handle callbacks) {
  return self.call(callbacks,
                   [](layer::Bound &bound) { return bound.commit(); });
}

void audit(PythonExecutor &self, py::handle callbacks) {
  self.call(callbacks, [](layer::Bound &bound) { bound.audit({}); });
}

RunStats enterRollout(PythonExecutor &self, py::handle callbacks,
                      std::optional<int64_t> version, bool verify,
                      py::handle refusal) {
  RunOptions options = optionsOf(version, verify, /*trace=*/false, refusal);
  return self.call(callbacks, [&](layer::Bound &bound) {
    return bound.switcher().enter(std::move(options));
  });
}

void exitRollout(PythonExecutor &self, py::handle callbacks) {
  self.call(callbacks, [](layer::Bound &bound) { bound.switcher().exit(); });
}

void turnBack(PythonExecutor &self, py::handle callbacks, py::handle cause) {
  std::optional<Error> error = toRefusal(cause);
  self.call(callbacks, [&](layer::Bound &bound) {
    bound.switcher().turnBack(error ? &*error : nullptr);
  });
}

py::list spansOf(const RunStats &stats) {
  py::list spans;
  for (const RoundSpan &span : stats.spans)
    spans.append(py::make_tuple(static_cast<int>(span.lane), span.phase,
                                span.round, span.start, span.end));
  return spans;
}

template <auto Method> auto ofCore(PythonExecutor &self) {
  return (self.core().*Method)();
}

} // namespace

void bindExecutor(py::module_ &module) {
  using namespace py::literals;
  py::class_<RunStats>(module, "RunStats")
      .def_readonly("seconds", &RunStats::seconds)
      .def_readonly("bytes_sent", &RunStats::bytesSent)
      .def_readonly("bytes_received", &RunStats::bytesReceived)
      .def_readonly("missed", &RunStats::missed)
      .def_readonly("phases", &RunStats::phases)
      .def_property_readonly("spans", spansOf);

  py::class_<PythonExecutor>(module, "Executor",
                             py::release_gil_before_calling_cpp_dtor())
      .def(py::init<std::shared_ptr<Plan>, uint64_t, std::shared_ptr<Plan>,
                    uint64_t, Rank, std::string, std::string, const Entries &,
                    const Entries &, std::optional<std::vector<int32_t>>, bool,
                    double, py::handle, const std::vector<std::string> &, int,
                    std::vector<Rank>, std::string, py::handle>(),
           "plan"_a, "checksum"_a, "subset"_a, "subset_checksum"_a, "rank"_a,
           "store_group"_a, "name"_a, "train"_a, "rollout"_a, "replicas"_a,
           "pulls"_a, "timeout"_a, "refusal"_a, "hooks"_a, "device_index"_a,
           "engine"_a, "address"_a, "callbacks"_a)
      .def_property_readonly("runs_subset", ofCore<&Executor::runsSubset>)
      .def_property_readonly("has_failed", ofCore<&Executor::hasFailed>)
      .def_property_readonly("disconnected", ofCore<&Executor::disconnected>)
      .def("run", run)
      .def("start", start)
      .def("ready", ofCore<&Executor::ready>)
      .def("commit", commit)
      .def("audit", audit)
      .def("enter_rollout", enterRollout)
      .def("exit_rollout", exitRollout)
      .def("turn_back", turnBack)
      .def("close", &PythonExecutor::close)
      .def("holds", [](PythonExecutor &self,
                       Side side) { return self.core().holds(side); })
      .def_property_readonly("in_rollout",
                             [](PythonExecutor &self) {
                               return self.bound->switcher().inRollout();
                             })
      .def_property_readonly(
          "device_index",
          [](PythonExecutor &self) { return self.bound->deviceIndex(); })
      .def_property_readonly("version", &PythonExecutor::version)
      .def_property_readonly("device_bytes", ofCore<&Executor::deviceBytes>)
      .def_property_readonly("pulls", ofCore<&Executor::pulls>)
      .def_property_readonly("key_prefix", ofCore<&Executor::keyPrefix>)
      .def_property_readonly("warnings", ofCore<&Executor::warnings>);
}

} // namespace reshard::python
