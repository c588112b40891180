// The operators' records, for what Python derives from them.

#include <c10/util/ScopeExit.h>
#include <torch/csrc/utils/pybind.h>

#include "python/bindings.h"
#include "torch/npu_ops/core/binding.h"

namespace anynpu::python {
namespace {

py::dict described(const backend::Operator& op) {
  using namespace py::literals;
  const backend::Record& record = op.record();
  const c10::FunctionSchema& schema = op.binding().schema();
  std::vector<std::string_view> written;
  for (const backend::Binding::Slot& slot : op.binding().slots) {
    if (slot.written) written.push_back(slot.name);
  }
  constexpr std::array kForms{"opaque", "composite", "label"};
  return py::dict(
      "name"_a = schema.name(), "overload"_a = schema.overload_name(), "family"_a = op.family(),
      "summary"_a = record.summary, "examples"_a = split(record.examples, '\n'),
      "form"_a = kForms.at(static_cast<size_t>(record.form)),
      "chips"_a = family_names(record.chips), "writes"_a = written,
      "on_cpu"_a = split(record.on_cpu, ' '), "unsupported"_a = split(record.unsupported, ' '),
      "hints"_a = split(record.hints, ' '), "differentiable"_a = split(record.gradient.inputs, ' '),
      "differentiable_results"_a = split(record.gradient.results, ' '),
      "scheme"_a = record.sharding.scheme, "summed_results"_a = record.sharding.summed_results,
      "seeded_form"_a = record.seeded_form, "format_form"_a = record.format_form,
      "deprecated"_a = record.deprecated);
}

c10::SymInt make_unknown(const at::Tensor& like, bool is_size) {
  const py::gil_scoped_acquire gil;
  return py::module_::import("torch_npu._fake.unknown")
      .attr("unknown")(like, is_size)
      .cast<c10::SymInt>();
}

}  // namespace

void bind_operators(py::module_& m) {
  backend::Op::set_source_of_unknowns(make_unknown);
  m.def("_operators", [] {
    py::list all;
    for (const backend::Operator* op : backend::Operator::all()) all.append(described(*op));
    return all;
  });
  m.def("_limits_met_by", [](const py::function& trace) {
    std::vector<const Rule*> limits;
    ops::Call::collect_limits(&limits);
    const auto stop = c10::make_scope_exit([] { ops::Call::collect_limits(nullptr); });
    trace();
    py::set ids;
    for (const Rule* rule : limits) ids.add(rule->id);
    return ids;
  });
}

}  // namespace anynpu::python
