// The parts of the module reshard._C, and what they share.

#ifndef RESHARD_RUNTIME_PYTHON_BINDINGS_BINDINGS_H
#define RESHARD_RUNTIME_PYTHON_BINDINGS_BINDINGS_H

#include "runtime/cpu/Network.h"

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

namespace at {
class Tensor;
} // namespace at

namespace reshard::python {

namespace py = pybind11;

/// Unwraps a torch.Tensor. Only Module.cpp includes torch's slow type casters.
at::Tensor toTensor(py::handle object);
/// Unwraps a torch.distributed.Store.
std::shared_ptr<Store> toStore(py::handle object);
/// A network over groups that torch.distributed.ProcessGroupGloo opens.
NetworkFactory pythonGlooNetwork();

/// Takes the message and kind of a reshard.Error, or None.
std::optional<Error> toRefusal(py::handle error);

void bindPlan(py::module_ &module);
void bindExecutor(py::module_ &module);
void bindMemory(py::module_ &module);

} // namespace reshard::python

#endif // RESHARD_RUNTIME_PYTHON_BINDINGS_BINDINGS_H
