// The parts of the module reshard._C, and what they share.

#ifndef RESHARD_RUNTIME_PYTHON_BINDINGS_BINDINGS_H
#define RESHARD_RUNTIME_PYTHON_BINDINGS_BINDINGS_H

#include "runtime/plan/Plan.h"
#include "runtime/torch/Layer.h"

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

namespace reshard::python {

namespace py = pybind11;

/// Throws an input error before `load_layer`.
const layer::Layer &torchLayer();

/// Of a torch.Tensor.
layer::TensorHandle handleOf(py::handle tensor);
std::vector<layer::TensorHandle> handlesOf(const py::list &tensors);
/// From one list of tensors for each kind of state.
layer::StateHandles stateHandlesOf(py::handle lists);

/// Takes the message, kind and peers of a reshard.Error, or None.
std::optional<Error> toRefusal(py::handle error);

/// A Python exception on its way through C++, such as KeyboardInterrupt. It is
/// no std::exception, so nothing takes it for a failure to report to peers.
struct Interruption {
  py::error_already_set cause;
};

/// Calls Python from C++ that runs without the GIL.
template <typename Call> auto withGil(Call call) {
  py::gil_scoped_acquire gil;
  try {
    return call();
  } catch (py::error_already_set &error) {
    throw Interruption{std::move(error)};
  }
}

/// For WaitPolicy::interrupt: runs Python's signal handlers.
std::function<void()> signalCheck();

/// A rank's buffers on one side, each with its pieces. _C.pyi has the fields.
py::list piecesByBuffer(const Plan &plan, std::string_view side, Rank rank);

void bindPlan(py::module_ &module);
void bindExecutor(py::module_ &module);
void bindMemory(py::module_ &module);
void bindSnapshot(py::module_ &module);

} // namespace reshard::python

#endif // RESHARD_RUNTIME_PYTHON_BINDINGS_BINDINGS_H
