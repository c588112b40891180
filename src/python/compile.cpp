// The way into and out of Inductor's code. Its cost is paid for each tensor of each call, so it
// keeps to Python's C API.

#include <torch/csrc/Dtype.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>

#include <algorithm>

#include "python/bindings.h"
#include "runtime/rule_table.h"
#include "torch/compile/bridge.h"
#include "torch/compile/leases.h"

namespace anynpu::python {
namespace {

using backend::CompiledScope;

py::object wrap(const at::Tensor& tensor) {
  PyObject* object = THPVariable_Wrap(tensor);
  if (object == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(object);
}

const at::Tensor* tensor_in(py::handle object) {
  const bool is_tensor = THPVariable_CheckExact(object.ptr()) || THPVariable_Check(object.ptr());
  return is_tensor ? &THPVariable_Unpack(object.ptr()) : nullptr;
}

// Calls code that was compiled for the engine, with npu tensors.
class CompiledGraph {
 public:
  // A result's source is the position of the argument that it is, or one of these.
  static constexpr int kOnDevice = -1, kElsewhere = -2;

  CompiledGraph(py::object code, int device, std::vector<int> sources)
      : code_(std::move(code)), device_(device), sources_(std::move(sources)) {}

  // Empties `arguments`, so that the code can free each of them after its last use.
  py::list operator()(const py::list& arguments) const {
    const py::list lent(arguments.size());
    for (size_t i = 0; i < arguments.size(); ++i) {
      const py::handle argument = PyList_GET_ITEM(arguments.ptr(), i);
      const at::Tensor* tensor = tensor_in(argument);
      const bool on_npu = tensor != nullptr && tensor->is_privateuseone();
      PyList_SET_ITEM(lent.ptr(), i,
                      (on_npu ? wrap(backend::lend(*tensor)).release() : argument.inc_ref()).ptr());
    }
    const py::list results(sources_.size());
    for (size_t i = 0; i < sources_.size(); ++i) {
      results[i] = sources_[i] >= 0 ? py::object(arguments[sources_[i]]) : py::none();
    }
    PyList_SetSlice(arguments.ptr(), 0, PY_SSIZE_T_MAX, nullptr);

    const py::tuple made = run(lent);
    backend::Reclaimer reclaim(device_);
    for (size_t i = 0; i < sources_.size(); ++i) {
      if (sources_[i] >= 0) continue;
      const py::object result = made[i];
      const at::Tensor* tensor = tensor_in(result);
      if (tensor != nullptr && sources_[i] == kOnDevice) {
        results[i] = wrap(reclaim(*tensor));
      } else {
        // A CPU result must not hold the host engine's memory.
        results[i] =
            tensor != nullptr && backend::is_lent(*tensor) ? wrap(tensor->clone()) : result;
      }
    }
    return results;
  }

 private:
  py::tuple run(const py::list& arguments) const {
    CompiledScope scope(device_);
    try {
      const py::tuple results(code_(arguments));
      scope.finish();
      return results;
    } catch (const py::error_already_set& error) {
      if (!error.matches(py::module_::import("torch").attr("OutOfMemoryError"))) throw;
      scope.fail_out_of_memory(py::str(error.value()));
    }
  }

  py::object code_;
  int device_;
  std::vector<int> sources_;
};

c10::DimVector integers_in(PyObject* tuple) {
  c10::DimVector values;
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(tuple); ++i) {
    values.push_back(PyLong_AsLongLong(PyTuple_GET_ITEM(tuple, i)));
    if (values.back() == -1 && PyErr_Occurred() != nullptr) throw python_error();
  }
  return values;
}

// Stands in for Inductor's empty_strided(sizes, strides, dtype), which is `stock`. Outside a
// CompiledScope it is the same: a CPU model may share the generated code.
PyObject* counted_empty(PyObject* stock, PyObject* arguments) {
  HANDLE_TH_ERRORS
  const std::optional<int> device = CompiledScope::active_device();
  PyObject *sizes = nullptr, *strides = nullptr, *dtype = nullptr;
  if (!device) return PyObject_Call(stock, arguments, nullptr);
  if (PyArg_ParseTuple(arguments, "O!O!O!", &PyTuple_Type, &sizes, &PyTuple_Type, &strides,
                       &THPDtypeType, &dtype) == 0) {
    return nullptr;
  }
  return THPVariable_Wrap(backend::lend_new(*device, integers_in(sizes), integers_in(strides),
                                            reinterpret_cast<THPDtype*>(dtype)->scalar_type));
  END_HANDLE_TH_ERRORS
}

}  // namespace

void bind_compile(py::module_& m) {
  py::class_<CompiledGraph>(m, "_CompiledGraph")
      .def(py::init<py::object, int, std::vector<int>>())
      .def("__call__", &CompiledGraph::operator())
      .def_readonly_static("ON_DEVICE", &CompiledGraph::kOnDevice)
      .def_readonly_static("ELSEWHERE", &CompiledGraph::kElsewhere);
  m.def("_lend", [](const at::Tensor& tensor) {
    TORCH_CHECK(tensor.is_privateuseone(), "Expected a npu tensor, got one on ", tensor.device());
    return backend::lend(tensor);
  });
  m.def("_counted_empty", [](const py::object& stock) {
    static PyMethodDef method{"counted_empty", &counted_empty, METH_VARARGS, nullptr};
    return py::reinterpret_steal<py::object>(PyCFunction_New(&method, stock.ptr()));
  });
  m.def("_refuse", [](std::string_view id, const std::string& detail) {
    const auto found = std::ranges::find(rules::kAll, id, &Rule::id);
    TORCH_CHECK(found != std::end(rules::kAll), "There is no chip rule ", id);
    refuse(**found, detail);
  });
  m.def("_register_bridge", [](std::string name, std::string target, std::string overload,
                               int device, std::vector<size_t> on_cpu) {
    backend::register_bridge({.name = std::move(name),
                              .target = std::move(target),
                              .overload = std::move(overload),
                              .device = device,
                              .on_cpu = std::move(on_cpu)});
  });
}

}  // namespace anynpu::python
