// The parts of the module reshard._C, and what they share.

#ifndef RESHARD_RUNTIME_PYTHON_BINDINGS_BINDINGS_H
#define RESHARD_RUNTIME_PYTHON_BINDINGS_BINDINGS_H

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

namespace at {
class Tensor;
} // namespace at

namespace reshard::python {

namespace py = pybind11;

/// Unwraps a torch.Tensor. Only Module.cpp includes torch's slow type casters.
at::Tensor toTensor(py::handle object);

} // namespace reshard::python

#endif // RESHARD_RUNTIME_PYTHON_BINDINGS_BINDINGS_H
