#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <memory>
#include <utility>

namespace anynpu::python {

namespace py = pybind11;

// For calls that may wait.
using WithoutGil = py::call_guard<py::gil_scoped_release>;

// A reference that any thread may copy and drop, with or without the GIL.
inline std::shared_ptr<py::object> share(py::object object) {
  return {new py::object(std::move(object)), [](py::object* shared) {
            if (Py_IsInitialized() == 0) return;
            const py::gil_scoped_acquire gil;
            delete shared;
          }};
}

// Routes the runtime's warnings and stack queries to Python, and lets Ctrl-C end a wait.
void install_hooks(py::object warn_function, py::object stack_function);

void bind_measurements(py::module_& module);
void bind_operators(py::module_& module);
void bind_results(py::module_& module);
void bind_compile(py::module_& module);
void bind_distributed(py::module_& module);
void bind_memory(py::module_& module);
void bind_sharing(py::module_& module);
void bind_graphs(py::module_& module);
void bind_limits(py::module_& module);
void bind_sanitizer(py::module_& module);
void bind_trace_callbacks(py::module_& module);

}  // namespace anynpu::python
