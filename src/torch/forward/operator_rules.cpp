#include "torch/forward/operator_rules.h"

#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>
#include <array>
#include <utility>

#include "runtime/findings.h"
#include "runtime/rule_table.h"
#include "runtime/rules/breach.h"
#include "runtime/settings.h"
#include "torch/device/formats.h"
#include "torch/device/options.h"
#include "torch/forward/nz_vectors.h"
#include "torch/forward/operator_cases.h"
#include "torch/forward/values.h"

namespace anynpu::backend {
namespace {

using c10::ScalarType;

constexpr DTypeSet kBFloat16Bit = dtype_bit(ScalarType::BFloat16);
constexpr DTypeSet kFloat8Bits =
    dtype_bit(ScalarType::Float8_e5m2) | dtype_bit(ScalarType::Float8_e4m3fn) |
    dtype_bit(ScalarType::Float8_e5m2fnuz) | dtype_bit(ScalarType::Float8_e4m3fnuz);

// The runtime has these numbers too.
static_assert(kBFloat16Bit == 1U << 15U && kFloat8Bits == 0b1111U << 23U &&
              dtype_bit(ScalarType::UInt64) == 1U << 29U);

constexpr auto kOnlyMoveData = std::to_array<std::string_view>(
    {"fill", "zero", "cat", "stack", "index", "index_select", "index_put", "_local_scalar_dense"});

// Operators that the table has under another name: what reaches the forwarder in their place, and
// what a trace shows of them.
constexpr auto kTableNames = std::to_array<std::pair<std::string_view, std::string_view>>({
    {"normal_", "normal_"},
    {"randn", "normal_"},
    {"randn_like", "normal_"},
    {"rand", "uniform"},
    {"rand_like", "uniform"},
    {"zeros", "zero"},
    {"zeros_like", "zero"},
    {"new_zeros", "zero"},
    {"_index_put_impl_", "index_put"},
    {"_convolution", "convolution"},
    {"_native_batch_norm_legit", "native_batch_norm"},
    {"_native_batch_norm_legit_no_training", "native_batch_norm"},
    {"cummax", "_cummax_helper"},
    {"cummin", "_cummin_helper"},
    // Ascend computes what its attention kernel cannot take by matrix products, as CUDA does.
    {"_scaled_dot_product_flash_attention_for_cpu", "bmm"},
});

thread_local int t_own_operators = 0;

std::string_view plain_name(const c10::FunctionSchema& schema) {
  constexpr std::string_view kSpace = "aten::";
  const std::string_view name = schema.name();
  return name.starts_with(kSpace) ? name.substr(kSpace.size()) : name;
}

std::string_view table_name(const c10::FunctionSchema& schema) {
  const std::string_view name = plain_name(schema);
  for (const auto& [ours, tables] : kTableNames) {
    if (ours == name) return tables;
  }
  return name.ends_with('_') && !name.ends_with("__") ? name.substr(0, name.size() - 1) : name;
}

limits::Limits limits_of_overload(const c10::FunctionSchema& schema) {
  const std::string& overload = schema.overload_name();
  return limits::active_limits_of(
      table_name(schema), concat(plain_name(schema), '.', overload.empty() ? "default" : overload));
}

// The table's "first tensor": `self` if that is one, and for a factory the one that it fills.
std::optional<int> first_tensor_of(const c10::FunctionSchema& schema) {
  std::optional<int> first;
  for (int i = 0; std::cmp_less(i, schema.arguments().size()); ++i) {
    const c10::Argument& argument = schema.arguments()[i];
    if (*argument.type() != *c10::TensorType::get() &&
        *argument.type() != *c10::ListType::ofTensors()) {
      continue;
    }
    if (argument.name() == "self") return i;
    if (!first) first = i;
  }
  return first;
}

DTypeSet dtypes_on_device(const c10::IValue& value) {
  DTypeSet dtypes = 0;
  for_each_tensor(value, [&](const at::Tensor& tensor) {
    if (tensor.is_privateuseone()) dtypes |= dtype_bit(tensor.scalar_type());
  });
  return dtypes;
}

void refuse_bfloat16(std::string_view op, DTypeSet supported) {
  const DTypeSet usual = dtype_bit(ScalarType::Float) | dtype_bit(ScalarType::Half);
  const std::string detail =
      limits::not_implemented("Tensor", kBFloat16Bit, supported != 0 ? supported : usual);
  limits::announce(op, {.rule = &rules::kBFloat16, .detail = detail});
}

}  // namespace

OperatorRules::OperatorRules(const c10::FunctionSchema& schema)
    : schema_(schema), limits_(limits_of_overload(schema)) {
  if (schema.argumentIndexWithName("device"))
    factory_dtype_ = schema.argumentIndexWithName("dtype");
  const std::string_view name = table_name(schema);
  if (applies(rules::kBFloat16) && name != "_local_scalar_dense") lacked_dtypes_ |= kBFloat16Bit;
  if (applies(rules::kFloat8) && std::ranges::count(kOnlyMoveData, name) == 0) {
    lacked_dtypes_ |= kFloat8Bits;
  }
  lacked_dtypes_ &= ~limits_.recorded;
  ruled_dtypes_ = lacked_dtypes_;
  for (const limits::ArgumentLimit& limit : limits_.arguments) {
    positions_.push_back(limit.argument.empty() ? first_tensor_of(schema)
                                                : schema.argumentIndexWithName(limit.argument));
    ruled_dtypes_ |= limit.refused() | limit.doubted;
  }
  for (const limits::CaseLimit& limit : limits_.cases) {
    cases_.push_back(&find_operator_case(limit.when));
    ruled_dtypes_ |= limit.dtypes;
  }
}

void OperatorRules::check(c10::ArrayRef<c10::IValue> arguments) const {
  if (t_own_operators > 0) return;
  const DTypeSet first = judged_dtypes(0, arguments);
  DTypeSet lacked = first;
  for (const c10::IValue& value : arguments) lacked |= dtypes_on_device(value);
  lacked &= lacked_dtypes_;
  if ((lacked & kBFloat16Bit) != 0) {
    return refuse_bfloat16(schema_.name(), limits_.arguments.front().supported);
  }
  check_argument(0, first, arguments);
  for (size_t i = 1; i < positions_.size(); ++i) {
    check_argument(i, judged_dtypes(i, arguments), arguments);
  }
  check_cases(first, arguments);
  if ((lacked & ~limits_.arguments.front().refused()) != 0) {
    refuse(rules::kFloat8, concat(schema_.name(), " computes on a float8 tensor"),
           ErrorDomain::kOps, ErrorCode::kType);
  }
}

DTypeSet OperatorRules::judged_dtypes(size_t limit, c10::ArrayRef<c10::IValue> arguments) const {
  if (factory_dtype_ && arguments[*factory_dtype_].isInt()) {
    return dtype_bit(arguments[*factory_dtype_].toScalarType());
  }
  const std::optional<int> position = positions_[limit];
  if (!position) return 0;
  const c10::IValue& value = arguments[*position];
  if (value.isTensor() && value.toTensor().layout() != c10::kStrided && cases_.empty()) return 0;
  return dtypes_on_device(value);
}

std::string OperatorRules::parameter_with(size_t limit, DTypeSet dtype,
                                          c10::ArrayRef<c10::IValue> arguments) const {
  if (factory_dtype_) return "Tensor out";
  const int position = positions_[limit].value_or(0);
  if (!arguments[position].isList()) {
    return concat("Tensor ", schema_.arguments()[position].name());
  }
  const c10::ArrayRef<c10::IValue> list = arguments[position].toListRef();
  const auto* found = std::ranges::find(list, dtype, &dtypes_on_device);
  return concat("tensor ", found - list.begin());
}

void OperatorRules::check_argument(size_t limit, DTypeSet dtypes,
                                   c10::ArrayRef<c10::IValue> arguments) const {
  const limits::ArgumentLimit& known = limits_.arguments[limit];
  DTypeSet met = dtypes & known.refused();
  // The support list is of forward calls. Only a listener wants to hear of a doubt again.
  if (const DTypeSet doubted = dtypes & known.doubted;
      met == 0 && doubted != 0 && torch::autograd::get_current_graph_task_id() < 0 &&
      ((warned_ & doubted) != doubted || current_site() != nullptr)) {
    met = doubted;
    if (current_site() == nullptr) warned_ |= doubted & -doubted;
  }
  if (met == 0) return;
  const DTypeSet dtype = met & -met;
  const std::optional<limits::Breach> breach = limits::find_breach(
      known, parameter_with(limit, dtype, arguments), dtype, jit_compile_is_on());
  if (breach) limits::announce(schema_.name(), *breach);
}

void OperatorRules::check_cases(DTypeSet dtypes, c10::ArrayRef<c10::IValue> arguments) const {
  for (size_t i = 0; i < cases_.size(); ++i) {
    const limits::CaseLimit& limit = limits_.cases[i];
    if ((dtypes & limit.dtypes) == 0 || !cases_[i]->holds(schema_, arguments)) continue;
    const std::string call = concat(schema_.name(), cases_[i]->description);
    if (limit.rule->id == rules::kCpuFallback.id) {
      forbid_fallback_if_asked(schema_.name());
      refuse(*limit.rule, concat(call, " has no kernel and will fall back to run on the CPU"));
    } else if (limit.rule->id == rules::kMissingOperator.id) {
      refuse(*limit.rule, concat(call, ": ", settings().chip.name, " lacks this operator"),
             ErrorDomain::kOps, ErrorCode::kNotSupported);
    } else if (limit.rule->basis == RuleBasis::kKnown) {
      refuse(*limit.rule, call, ErrorDomain::kOps, ErrorCode::kNotSupported);
    } else {
      refuse(*limit.rule, concat(call, " is not on upstream's support list"));
    }
    return;
  }
}

void check_nz_vectors(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> arguments) {
  const std::string& name = schema.name();
  const bool adds = name == "aten::addmm" || name == "aten::addmm_";
  if (t_own_operators > 0 || !(adds || name == "aten::mm" || name == "aten::bmm")) return;
  const at::Tensor &left = arguments[adds ? 1 : 0].toTensor(),
                   &right = arguments[adds ? 2 : 1].toTensor();
  // Only this pair of formats leads to the kernel for weights.
  if (is_fractal_nz(format_of(left)) || !is_fractal_nz(format_of(right)) || right.dim() < 2) return;
  if (right.size(-1) != 1 && right.size(-2) != 1) return;
  refuse(rules::kNzVector,
         concat(name, ": Not support mat2 n = 1 or k = 1 when format is FRACTAL_NZ, mat2: ",
                right.sizes()));
}

void check_cast(ScalarType from, ScalarType to) {
  const std::optional<limits::Breach> breach =
      limits::find_cast_breach(dtype_bit(from), dtype_bit(to));
  if (breach && t_own_operators == 0) limits::announce("aten::copy_", *breach);
}

void check_operator_rules(std::string_view op, DTypeSet dtypes) {
  if ((dtypes & kBFloat16Bit) != 0 && applies(rules::kBFloat16)) refuse_bfloat16(op, 0);
}

void enter_own_operator() { ++t_own_operators; }
void leave_own_operator() { --t_own_operators; }

void forbid_fallback_if_asked(std::string_view op) {
  if (environment("TORCH_NPU_FALLBACK_CPU_DISABLE") != "1") return;
  throw Error(ErrorDomain::kOps, ErrorCode::kNotSupported,
              concat("The operator '", op,
                     "' has no kernel for the npu device, and "
                     "TORCH_NPU_FALLBACK_CPU_DISABLE=1 forbids running it on the CPU."));
}

}  // namespace anynpu::backend
