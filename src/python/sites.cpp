#include "python/sites.h"

#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>
#include <array>
#include <map>
#include <unordered_map>
#include <vector>

#include "python/bindings.h"
#include "runtime/host/work_queue.h"

namespace anynpu::python {
namespace {

enum class Origin : uint8_t { kFramework, kLibrary, kUser };

struct Code {
  py::object keep_alive;
  Origin origin;
  std::string file;
  std::string function;
  mutable std::vector<std::pair<int, int>> lines =
      {};  // Where each run of bytecode ends, and its line.
};

// Python's own search takes time in proportion to the length of the code.
int line_of(const Code& code, const py::handle frame) {
  static const py::handle kOffset = PyUnicode_InternFromString("f_lasti");
  if (code.lines.empty()) {
    std::vector<std::pair<int, int>> lines;
    for (const py::handle run : code.keep_alive.attr("co_lines")()) {
      const auto [begin, end, line] = run.cast<std::tuple<int, int, std::optional<int>>>();
      lines.emplace_back(end, line.value_or(0));
    }
    code.lines = std::move(lines);
  }
  const auto run = std::ranges::upper_bound(code.lines, frame.attr(kOffset).cast<int>(), {},
                                            &std::pair<int, int>::first);
  return run != code.lines.end() ? run->second : 0;
}

// File names need not be UTF-8.
std::string bytes_of(py::handle text) {
  const auto encoded = py::reinterpret_steal<py::bytes>(PyUnicode_EncodeFSDefault(text.ptr()));
  if (!encoded) throw py::error_already_set();
  return encoded;
}

Origin origin_of(const std::string& file, const std::string& module) {
  const std::string package = module.substr(0, module.find('.'));
  if (package == "torch" || package == "torch_npu" || package == "anynpu" ||
      file.starts_with("<frozen ") || file.starts_with("<eval_with_key>")) {
    return Origin::kFramework;
  }
  const bool is_installed = file.find("/site-packages/") != std::string::npos ||
                            file.find("/dist-packages/") != std::string::npos ||
                            file.find("/lib/python3") != std::string::npos;
  return is_installed ? Origin::kLibrary : Origin::kUser;
}

// The GIL guards these two tables, which outlive the interpreter.
const Code& code_of(PyFrameObject* frame) {
  static auto* const known = new std::unordered_map<PyObject*, Code>;
  auto code =
      py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetCode(frame)));
  if (const auto found = known->find(code.ptr()); found != known->end()) return found->second;

  const py::dict globals = py::handle(reinterpret_cast<PyObject*>(frame)).attr("f_globals");
  PyObject* module = PyDict_GetItemString(globals.ptr(), "__name__");
  const std::string file = bytes_of(code.attr("co_filename"));
  const bool is_named = module != nullptr && PyUnicode_Check(module);
  return (*known)[code.ptr()] = {.keep_alive = code,
                                 .origin = origin_of(file, is_named ? bytes_of(module) : ""),
                                 .file = file,
                                 .function = bytes_of(code.attr("co_name"))};
}

const Site* site_from(PyFrameObject* innermost) {
  using Lines = std::array<std::pair<const Code*, int>, 2>;
  static auto* const known = new std::map<Lines, Site>;

  Lines lines{};
  auto frame = py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(innermost));
  while (frame) {
    auto* raw = reinterpret_cast<PyFrameObject*>(frame.ptr());
    const Code& code = code_of(raw);
    if (code.origin == Origin::kUser) {
      lines[1] = {&code, line_of(code, frame)};
      break;
    }
    if (code.origin == Origin::kLibrary && lines[0].first == nullptr) {
      lines[0] = {&code, line_of(code, frame)};
    }
    frame = py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetBack(raw)));
  }
  if (lines == Lines{}) return nullptr;

  const auto [entry, is_new] = known->try_emplace(lines);
  for (const auto& [code, line] : lines) {
    if (is_new && code != nullptr) entry->second.push_back({code->file, line, code->function});
  }
  return &entry->second;
}

// Autograd runs on a thread of its own, while the user's waits for it.
const Site* site_of_backward() {
  thread_local std::pair<int64_t, const Site*> last{-1, nullptr};

  const int64_t task = torch::autograd::get_current_graph_task_id();
  if (task == last.first) return last.second;
  last = {task, nullptr};
  if (task < 0) return nullptr;
  const py::dict frames = py::handle(PySys_GetObject("_current_frames"))();
  for (const auto& [thread, frame] : frames) {
    auto* raw = reinterpret_cast<PyFrameObject*>(frame.ptr());
    if (last.second == nullptr && code_of(raw).function == "_engine_run_backward") {
      last.second = site_from(raw);
    }
  }
  return last.second;
}

}  // namespace

const Site* locate() {
  if (Py_IsInitialized() == 0 || on_worker_thread() || PyGILState_GetThisThreadState() == nullptr) {
    return nullptr;
  }
  const py::gil_scoped_acquire gil;
  const py::error_scope keep_pending_error;  // Tensors are freed while exceptions travel.
  try {
    const Site* site = site_from(PyEval_GetFrame());
    return site != nullptr ? site : site_of_backward();
  } catch (const py::error_already_set&) {
    return nullptr;
  }
}

}  // namespace anynpu::python
