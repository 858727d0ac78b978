#include "runtime/plan/Error.h"
#include "runtime/python/bindings/Bindings.h"

#include <torch/csrc/utils/pybind.h>
#include <torch/headeronly/version.h>

#include <array>

namespace reshard::python {

at::Tensor toTensor(py::handle object) { return object.cast<at::Tensor>(); }

static void raise(const Error &error) {
  constexpr std::array kinds = {"input",   "binding", "peer",
                                "timeout", "memory",  "mismatch"};
  // A name in a plan file can be any bytes.
  py::object message =
      py::bytes(error.what()).attr("decode")("utf8", "replace");
  py::object type = py::module_::import("reshard._errors").attr("Error");
  py::set_error(
      type, type(message, py::arg("kind") = kinds[static_cast<int>(error.kind)],
                 py::arg("peers") = error.peers,
                 py::arg("weights_intact") = error.weightsIntact));
}

// NOLINTNEXTLINE(performance-unnecessary-value-param): pybind11's signature.
static void translate(std::exception_ptr exception) {
  try {
    std::rethrow_exception(exception);
  } catch (const Error &error) {
    raise(error);
  }
}

PYBIND11_MODULE(_C, module) {
  module.attr("torch_version") = TORCH_VERSION;
  py::register_local_exception_translator(translate);
}

} // namespace reshard::python
