// Autocast for npu: ATen's lists for CUDA, less the few operators that Ascend leaves uncast.

#include <ATen/autocast_mode.h>
#include <torch/library.h>

#include <initializer_list>
#include <span>
#include <string_view>

#include "runtime/error.h"

namespace anynpu::backend {
namespace {

constexpr c10::DeviceType kNpu = c10::kPrivateUse1;

using Arguments = std::span<c10::IValue>;
using Policy = void (*)(const c10::FunctionSchema&, Arguments);

void cast_all(Arguments arguments, c10::ScalarType dtype) {
  for (c10::IValue& value : arguments) {
    if (value.isTensor()) {
      value = at::autocast::cached_cast(dtype, value.toTensor(), kNpu);
    } else if (value.isTensorList()) {
      value = at::autocast::cached_cast(dtype, at::TensorList(value.toTensorVector()), kNpu);
    }
  }
}

void to_low_precision(const c10::FunctionSchema& /*schema*/, Arguments arguments) {
  cast_all(arguments, at::autocast::get_autocast_dtype(kNpu));
}

void to_float32(const c10::FunctionSchema& /*schema*/, Arguments arguments) {
  cast_all(arguments, at::kFloat);
}

void to_widest(const c10::FunctionSchema& /*schema*/, Arguments arguments) {
  c10::ScalarType widest = at::autocast::get_autocast_dtype(kNpu);
  for (const c10::IValue& value : arguments) {
    if (value.isTensor()) widest = at::autocast::prioritize(widest, value.toTensor(), kNpu);
  }
  cast_all(arguments, widest);
}

void default_dtype_to_float32(const c10::FunctionSchema& schema, Arguments arguments) {
  c10::IValue& dtype = arguments[schema.argumentIndexWithName("dtype").value()];
  if (dtype.isNone() && at::autocast::is_eligible(arguments[0].toTensor(), kNpu))
    dtype = at::kFloat;
}

void refuse_unsafe_loss(const c10::FunctionSchema& /*schema*/, Arguments /*arguments*/) {
  fail(ErrorCode::kNotSupported,
       "torch.nn.functional.binary_cross_entropy and torch.nn.BCELoss are unsafe to autocast. Use "
       "binary_cross_entropy_with_logits or torch.nn.BCEWithLogitsLoss");
}

template <Policy policy>
void cast_and_call(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::DispatchKey::AutocastPrivateUse1);
  policy(op.schema(), std::span(*stack).last(op.schema().arguments().size()));
  op.callBoxed(stack);
}

bool is_left_uncast(std::string_view name) {
  return name == "rms_norm" || name == "linalg_vecdot" || name == "vdot" ||
         name.find("upsample_") != std::string_view::npos;
}

template <Policy policy>
void register_policy(torch::Library& m, std::initializer_list<const char*> names) {
  for (const char* name : names) {
    if (is_left_uncast(name)) continue;
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<&cast_and_call<policy>>());
  }
}

}  // namespace

#define ANYNPU_OVERLOAD_NAME(op, ...) #op __VA_OPT__("." #__VA_ARGS__),
#define ANYNPU_GIVEN_NAME(function, name, ...) name,

TORCH_LIBRARY_IMPL(aten, AutocastPrivateUse1, m) {
  register_policy<to_low_precision>(m, {AT_FORALL_LOWER_PRECISION_FP(ANYNPU_OVERLOAD_NAME)});
  register_policy<to_float32>(m, {AT_FORALL_FP32(ANYNPU_OVERLOAD_NAME)});
  register_policy<to_float32>(m, {AT_FORALL_DIFFERENT_REDISPATCH_SIGNATURE(ANYNPU_GIVEN_NAME)});
  register_policy<default_dtype_to_float32>(m,
                                            {AT_FORALL_FP32_SET_OPT_DTYPE(ANYNPU_OVERLOAD_NAME)});
  register_policy<to_widest>(m, {AT_FORALL_PROMOTE(ANYNPU_OVERLOAD_NAME)});
  register_policy<refuse_unsafe_loss>(m, {"binary_cross_entropy"});
}

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, m) { m.fallback(torch::CppFunction::makeFallthrough()); }

}  // namespace anynpu::backend
