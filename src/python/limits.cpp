#include "runtime/rules/limits.h"

#include <torch/csrc/jit/python/pybind_utils.h>
#include <torch/csrc/utils/pybind.h>

#include "python/bindings.h"
#include "torch/forward/operator_rules.h"

namespace anynpu::python {
namespace {

using namespace pybind11::literals;

py::list claims_as_dicts() {
  py::list claims;
  for (const limits::Claim& claim : limits::claims()) {
    claims.append(py::dict("operators"_a = claim.operators, "argument"_a = claim.argument,
                           "chips"_a = family_names(claim.chips),
                           "strength"_a = limits::name_of(claim.strength),
                           "dtypes"_a = dtype_names(claim.dtypes), "when"_a = claim.when,
                           "source"_a = claim.source, "rule"_a = limits::rule_of(claim).id));
  }
  return claims;
}

py::list sources_as_dicts() {
  py::list sources;
  for (const limits::Source& source : limits::sources()) {
    sources.append(py::dict("id"_a = source.id, "licence"_a = source.licence,
                            "description"_a = source.description, "link"_a = source.link));
  }
  return sources;
}

// By the table alone, whatever the settings are.
py::dict limits_as_dict(std::string_view family, std::string_view overload,
                        const std::string& chip_name) {
  const std::optional<Chip> chip = find_chip(chip_name);
  if (!chip) throw py::value_error("anynpu knows no chip named '" + chip_name + "'");
  const limits::Limits known = limits::limits_of(family, overload, chip->family, nullptr);
  py::dict arguments;
  for (const limits::ArgumentLimit& limit : known.arguments) {
    arguments[py::str(limit.argument)] = py::dict("refused"_a = dtype_names(limit.refused()),
                                                  "doubted"_a = dtype_names(limit.doubted),
                                                  "supported"_a = dtype_names(limit.supported));
  }
  py::dict cases;
  for (const limits::CaseLimit& limit : known.cases) cases[py::str(limit.when)] = limit.rule->id;
  return py::dict("arguments"_a = arguments, "cases"_a = cases,
                  "family"_a = family_names(chip->family));
}

py::dict profile_as_dict(const py::bytes& path) {
  const ChipProfile profile = read_profile(path);
  py::dict operators;
  for (const auto& [name, seen] : profile.operators) {
    operators[py::str(name)] =
        py::dict("accepts"_a = dtype_names(seen.accepted), "refuses"_a = dtype_names(seen.refused),
                 "falls-back"_a = dtype_names(seen.on_cpu));
  }
  return py::dict("chip"_a = profile.chip, "cann"_a = profile.cann, "operators"_a = operators);
}

// An operator that is no kernel of the engine's, and that the table does not know, only moves data.
void check_traced_call(const c10::FunctionSchema& schema, bool is_kernel, const py::args& args,
                       const py::kwargs& kwargs) {
  const backend::OperatorRules rules(schema);
  if (rules.ruled_dtypes() == 0 || !(is_kernel || rules.is_listed())) return;
  const torch::jit::ToIValueAllowNumbersAsTensors numbers(true);
  rules.check(torch::jit::createStackForSchema(schema, args, kwargs, std::nullopt));
}

}  // namespace

void bind_limits(py::module_& module) {
  module.def("_operator_claims", &claims_as_dicts);
  module.def("_operator_sources", &sources_as_dicts);
  module.def("_operator_limits", &limits_as_dict);
  module.def("_read_profile", &profile_as_dict);
  module.def("_check_operator", &check_traced_call);
  module.def("_check_cast", &backend::check_cast);
}

}  // namespace anynpu::python
