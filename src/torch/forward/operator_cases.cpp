#include "torch/forward/operator_cases.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "runtime/error.h"
#include "torch/forward/values.h"

namespace anynpu::backend {
namespace {

using CaseSchema = const c10::FunctionSchema&;
using CaseArguments = c10::ArrayRef<c10::IValue>;

// None if this overload has no such argument.
c10::IValue argument_named(std::string_view name, CaseSchema schema, CaseArguments arguments) {
  const std::optional<int> position = schema.argumentIndexWithName(name);
  return position ? arguments[*position] : c10::IValue();
}

bool assigns_through_mask(CaseSchema schema, CaseArguments arguments) {
  bool masked = false;
  for_each_tensor(argument_named("indices", schema, arguments),
                  [&](const at::Tensor& index) { masked |= index.element_size() == 1; });
  return masked && argument_named("values", schema, arguments).toTensor().dim() > 0;
}

bool has_rank_8(CaseSchema schema, CaseArguments arguments) {
  const size_t limited = schema.name() == "aten::isin" ? 1 : arguments.size();
  return std::ranges::any_of(arguments.slice(0, limited), [](const c10::IValue& value) {
    return value.isTensor() && value.toTensor().dim() == 8;
  });
}

bool is_not_float32_sum(CaseSchema schema, CaseArguments arguments) {
  return arguments.front().toTensor().scalar_type() != at::kFloat ||
         argument_named("reduce", schema, arguments).toStringView() != "sum" ||
         !argument_named("include_self", schema, arguments).toBool();
}

bool has_fractional_correction(CaseSchema schema, CaseArguments arguments) {
  const c10::IValue correction = argument_named("correction", schema, arguments);
  return correction.isDouble() && std::trunc(correction.toDouble()) != correction.toDouble();
}

bool shrinks_over_50_times(CaseSchema schema, CaseArguments arguments) {
  const c10::IValue sizes = argument_named("output_size", schema, arguments);
  const at::Tensor& image = arguments.front().toTensor();
  if (!sizes.isIntList() || sizes.toListRef().size() != 2 || image.dim() != 4) return false;
  const auto shrinks = [&](int axis) {
    return image.sym_size(2 + axis).maybe_as_int().value_or(0) / 50 > sizes.toIntList().get(axis);
  };
  return shrinks(0) || shrinks(1);
}

bool has_mask_of_another_dtype(CaseSchema schema, CaseArguments arguments) {
  const c10::IValue mask = argument_named("attn_mask", schema, arguments);
  return mask.isTensor() && mask.toTensor().scalar_type() != at::kBool &&
         mask.toTensor().dtype() != arguments.front().toTensor().dtype();
}

constexpr auto kOperatorCases = std::to_array<OperatorCase>({
    {"", "", [](CaseSchema, CaseArguments) { return true; }},
    {"mask-index", " with a mask for an index", &assigns_through_mask},
    {"mask-of-another-dtype", ": Expected attn_mask dtype to be bool or to match query dtype",
     &has_mask_of_another_dtype},
    {"rank-8", " with a tensor of 8 dimensions", &has_rank_8},
    {"not-float32-sum", ", unless it sums float32 with include_self,", &is_not_float32_sum},
    {"fractional-correction", " with a fractional correction", &has_fractional_correction},
    {"scale-above-50", " to less than a fiftieth of the size", &shrinks_over_50_times},
});

}  // namespace

const OperatorCase& find_operator_case(std::string_view name) {
  const auto* found = std::ranges::find(kOperatorCases, name, &OperatorCase::name);
  if (found == kOperatorCases.end()) fail(ErrorCode::kInternal, "no case of a call is ", name);
  return *found;
}

}  // namespace anynpu::backend
