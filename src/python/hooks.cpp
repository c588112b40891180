#include "runtime/hooks.h"

#include <torch/csrc/Exceptions.h>
#include <unistd.h>

#include <optional>
#include <tuple>

#include "python/bindings.h"
#include "runtime/host/work_queue.h"

namespace anynpu::python {
namespace {

// Never released: the runtime outlives the interpreter.
py::handle g_warn;
py::handle g_stack;

// Workers must never need the GIL, or the interpreter could not exit with work pending.
bool python_is_reachable() { return Py_IsInitialized() != 0 && !on_worker_thread(); }

// The form of a Python error that PyTorch's bindings and autograd threads hand on intact.
[[noreturn]] void throw_python_error() {
  python_error error;
  error.persist();
  throw std::move(error);
}

void warn(const std::string& message) {
  if (!python_is_reachable()) return;
  const py::gil_scoped_acquire gil;
  PyObject* result = PyObject_CallFunction(g_warn.ptr(), "s", message.c_str());
  if (result == nullptr) throw_python_error();
  Py_DECREF(result);
}

std::vector<StackFrame> stack(size_t max_frames) {
  std::vector<StackFrame> frames;
  if (!python_is_reachable()) return frames;
  const py::gil_scoped_acquire gil;
  for (const py::handle frame : g_stack(max_frames)) {
    auto [file, line, function] = frame.cast<std::tuple<std::string, int, std::string>>();
    frames.push_back({.file = std::move(file), .line = line, .function = std::move(function)});
  }
  return frames;
}

void wait(const std::function<bool()>& wait_a_while) {
  const bool reachable = python_is_reachable();
  std::optional<py::gil_scoped_release> release;
  if (reachable && PyGILState_Check() != 0) release.emplace();
  while (!wait_a_while()) {
    if (!reachable || gettid() != getpid()) continue;  // Only the main thread gets signals.
    const py::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() != 0) throw_python_error();
  }
}

}  // namespace

void install_hooks(py::object warn_function, py::object stack_function) {
  g_warn = warn_function.release();
  g_stack = stack_function.release();
  hooks() = {.warn = &warn, .stack = &stack, .wait = &wait};
}

}  // namespace anynpu::python
