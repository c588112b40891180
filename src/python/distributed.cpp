#include <pybind11/chrono.h>
#include <torch/csrc/utils/pybind.h>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "python/bindings.h"
#include "torch/distributed/process_group.h"

namespace anynpu::python {
namespace {

using namespace pybind11::literals;
using hccl::GroupOptions;
using hccl::ProcessGroup;
using StorePtr = c10::intrusive_ptr<c10d::Store>;
using OptionsPtr = c10::intrusive_ptr<GroupOptions>;

std::shared_ptr<hccl::Transport> connect(const StorePtr& store, int rank, int size,
                                         const OptionsPtr& options) {
  using Library = std::optional<c10::intrusive_ptr<c10d::Backend>>;
  const py::object made = py::module_::import("torch_npu.distributed._connect")
                              .attr("connect")(store, rank, size, options);
  const auto [gloo, nccl] = made.cast<std::pair<Library, Library>>();
  return hccl::make_transport(gloo.value_or(nullptr), nccl.value_or(nullptr));
}

void bind_options(const py::handle& group) {
  py::class_<GroupOptions, c10d::Backend::Options, OptionsPtr>(group, "Options")
      .def(py::init([] { return c10::make_intrusive<GroupOptions>(); }))
      .def("__copy__",
           [](const GroupOptions& self) { return c10::make_intrusive<GroupOptions>(self); })
      .def("__deepcopy__",
           [](const GroupOptions& self, const py::dict& /*memo*/) {
             return c10::make_intrusive<GroupOptions>(self);
           })
      .def_readonly("_given_op_timeout", &GroupOptions::op_timeout)
      // Ascend's reads 10 s until it is set, and no call is held to that.
      .def_property(
          "op_timeout",
          [](const GroupOptions& self) {
            return self.op_timeout.count() != 0 ? self.op_timeout : std::chrono::seconds(10);
          },
          [](GroupOptions& self, std::chrono::milliseconds timeout) { self.op_timeout = timeout; })
      .def_readwrite("is_high_priority_stream", &GroupOptions::is_high_priority_stream)
      .def_readwrite("group_id", &GroupOptions::group_id)
      .def_readwrite("hccl_config", &GroupOptions::hccl_config);
}

}  // namespace

void bind_distributed(py::module_& module) {
  py::module_::import("torch.distributed");  // Registers the base classes.
  py::module_ m = module.def_submodule("_distributed_c10d");
  m.def("_close_all", &hccl::Communicator::close_all, "finish"_a, WithoutGil());

  py::class_<ProcessGroup, c10d::Backend, c10::intrusive_ptr<ProcessGroup>> group(
      m, "ProcessGroupHCCL");
  bind_options(group);
  group
      .def(py::init([](const StorePtr& store, int rank, int size,
                       const std::optional<OptionsPtr>& given) {
             const OptionsPtr options = given.value_or(c10::make_intrusive<GroupOptions>());
             auto made = c10::make_intrusive<ProcessGroup>(connect(store, rank, size, options),
                                                           store, options);
             const auto name = options->hccl_config.find("group_name");
             if (name != options->hccl_config.end()) {
               made->communicator().set_name(std::get<std::string>(name->second));
             }
             return made;
           }),
           "store"_a.none(false), "rank"_a, "size"_a, "options"_a = py::none())
      .def_property_readonly("options", &ProcessGroup::options)
      .def(
          "get_hccl_comm_name",
          [](const ProcessGroup& self, int64_t /*rank*/, bool init_comm) {
            hccl::Communicator& communicator = self.communicator();
            return init_comm || communicator.is_in_use() ? communicator.name() : std::string();
          },
          "rank"_a, "init_comm"_a = true)
      .def("get_hccl_comm",
           [](const ProcessGroup& self, int64_t /*rank*/) {
             return reinterpret_cast<uintptr_t>(&self.communicator());
           })
      .def("_set_hccl_comm_name",
           [](const ProcessGroup& self, const std::string& name) {
             self.communicator().set_name(name);
           })
      .def("_group_start", &ProcessGroup::startCoalescing, WithoutGil())
      .def(
          "_group_end", [](ProcessGroup& self) { self.endCoalescing(); }, WithoutGil())
      .def("_set_default_timeout", &ProcessGroup::setTimeout, WithoutGil())
      .def_property_readonly(
          "_transport",
          [](const ProcessGroup& self) { return self.communicator().is_nccl() ? "nccl" : "gloo"; })
      .def_property_readonly(
          "_has_failed",
          [](const ProcessGroup& self) { return self.communicator().failure().has_value(); })
      .def("_reconnect", [](const ProcessGroup& self) {
        auto transport = connect(self.store(), self.getRank(), self.getSize(), self.options());
        const py::gil_scoped_release release;
        self.communicator().reconnect(std::move(transport));
      });
}

}  // namespace anynpu::python
