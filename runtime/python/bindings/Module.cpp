#include "runtime/python/bindings/Bindings.h"
#include "runtime/torch/C10d.h"

#include <pybind11/chrono.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>
#include <torch/csrc/utils/pybind.h>
#include <torch/headeronly/version.h>

namespace reshard::python {

/// In the order of ErrorKind.
constexpr std::array<std::string_view, 6> kindNames = {
    "input", "binding", "peer", "timeout", "memory", "mismatch"};

at::Tensor toTensor(py::handle object) { return object.cast<at::Tensor>(); }

std::shared_ptr<Store> toStore(py::handle object) {
  return wrapStore(object.cast<c10::intrusive_ptr<c10d::Store>>());
}

NetworkFactory pythonGlooNetwork() {
  return glooNetwork([](const c10::intrusive_ptr<c10d::Store> &store, int rank,
                        int size, std::chrono::milliseconds timeout) {
    py::gil_scoped_acquire gil;
    return py::module_::import("torch.distributed")
        .attr("ProcessGroupGloo")(store, rank, size, timeout)
        .cast<c10::intrusive_ptr<c10d::Backend>>();
  });
}

std::optional<Error> toRefusal(py::handle error) {
  if (error.is_none())
    return std::nullopt;
  auto kind =
      std::ranges::find(kindNames, error.attr("kind").cast<std::string>());
  return Error(kind == kindNames.end()
                   ? ErrorKind::Input
                   : static_cast<ErrorKind>(kind - kindNames.begin()),
               py::str(error));
}

static void raise(const Error &error) {
  // A name in a plan file can be any bytes.
  py::object message =
      py::bytes(error.what()).attr("decode")("utf8", "replace");
  py::object type = py::module_::import("reshard._errors").attr("Error");
  py::set_error(type,
                type(message,
                     py::arg("kind") = kindNames[static_cast<int>(error.kind)],
                     py::arg("peers") = error.peers,
                     py::arg("weights_intact") = error.weightsIntact));
}

static void translate(std::exception_ptr exception) {
  try {
    std::rethrow_exception(std::move(exception));
  } catch (const Error &error) {
    raise(error);
  }
}

PYBIND11_MODULE(_C, module) {
  module.attr("torch_version") = TORCH_VERSION;
  py::register_local_exception_translator(translate);
  bindPlan(module);
  bindExecutor(module);
  bindMemory(module);
}

} // namespace reshard::python
