#include <torch/csrc/Generator.h>
#include <torch/csrc/utils/pybind.h>

#include "python/bindings.h"
#include "runtime/devices.h"
#include "torch/device/host_pool.h"
#include "torch/device/streams.h"
#include "torch/graph/events.h"
#include "torch/graph/graph.h"
#include "torch/graph/weak_ref.h"

namespace anynpu::python {
namespace {

using backend::CaptureMode;
using backend::ExternalEvent;
using backend::Graph;
using backend::HostPool;

std::function<void()> as_launch(py::object function) {
  if (function.is_none()) return nullptr;
  return [function = share(std::move(function))] {
    const py::gil_scoped_acquire gil;
    (*function)();
  };
}

backend::CudaSegments cuda_segments(py::object object) {
  const std::shared_ptr<py::object> segments = share(std::move(object));
  const auto begin = [segments](const std::vector<at::Generator>& generators) {
    const py::gil_scoped_acquire gil;
    py::list wrapped;
    for (const at::Generator& generator : generators) {
      wrapped.append(py::reinterpret_steal<py::object>(THPGenerator_Wrap(generator)));
    }
    segments->attr("begin")(wrapped);
  };
  const auto end = [segments](bool wanted) {
    const py::gil_scoped_acquire gil;
    return as_launch(segments->attr("end")(wanted));
  };
  return {.begin = begin, .end = end};
}

void bind_graph(py::module_& module) {
  py::class_<Graph, std::shared_ptr<Graph>>(module, "_Graph")
      .def_static("on_host",
                  [](uint8_t mode, std::shared_ptr<HostPool> pool) {
                    return Graph::begin(static_cast<CaptureMode>(mode), std::move(pool));
                  })
      .def_static("on_cuda",
                  [](uint8_t mode, py::object segments) {
                    return Graph::begin(static_cast<CaptureMode>(mode),
                                        cuda_segments(std::move(segments)));
                  })
      .def("end", &Graph::end)
      .def("replay", &Graph::replay, WithoutGil())
      .def("describe", &Graph::describe)
      .def("begin_task_group", &Graph::begin_task_group)
      .def("end_task_group", [](Graph& graph, py::object launch) {
        graph.end_task_group(as_launch(std::move(launch)));
      });

  module.def("_graph_of", [](c10::Stream stream) {
    Graph* graph = backend::graph_of(backend::runtime_stream(stream));
    return graph != nullptr ? graph->shared_from_this() : nullptr;
  });
  module.def("_npu_isCurrentStreamCapturing", [] {
    return any_stream_captures() &&
           capture_of(backend::peek_current_stream(current_device())) != nullptr;
  });
  module.def("_run_at_replay", [](py::object launch) {
    backend::run_at_replay(backend::current_stream(current_device()), "Python function",
                           as_launch(std::move(launch)));
  });
}

}  // namespace

void bind_graphs(py::module_& module) {
  py::class_<HostPool, std::shared_ptr<HostPool>>(module, "_HostPool")
      .def(py::init<int>())
      .def_static("exchange_current", &HostPool::exchange_current);
  bind_graph(module);
  py::class_<ExternalEvent, std::shared_ptr<ExternalEvent>>(module, "_ExternalEvent")
      .def(py::init<>())
      .def("record", &ExternalEvent::record, WithoutGil())
      .def("wait", &ExternalEvent::wait, WithoutGil())
      .def("reset", &ExternalEvent::reset, WithoutGil());
  module.def("_weak_ref_tensor", &backend::weak_ref_tensor);
}

}  // namespace anynpu::python
