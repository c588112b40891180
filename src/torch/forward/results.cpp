#include "torch/forward/results.h"

#include <torch/library.h>

#include <algorithm>
#include <array>

#include "runtime/findings.h"
#include "runtime/rule_table.h"
#include "runtime/rules/limits.h"
#include "runtime/settings.h"
#include "torch/forward/names.h"
#include "torch/forward/saturation.h"
#include "torch/forward/values.h"

namespace anynpu::backend {
namespace {

thread_local int t_pytorch_results = 0;

// clang-format off
// Copies and factories keep the strides that they are given. The rest are steps of an engine's own,
// whose layout a later step relies on.
constexpr auto kKeepingStrides = std::to_array<std::string_view>({
    "*clone", "*copy", "empty*", "_efficientzerotensor", "_scaled_dot_product*", "_flash_attention*",
    "_efficient_attention*", "*cudnn*", "*miopen*", "*mkldnn*", "*grouped_mm*", "*nested*",
    "*sparse*", "_cslt*", "*int4pack*"});

// Composites that lay their result out like an input.
constexpr auto kCopyingComposites = std::to_array<std::string_view>({
    "_conj_physical", "_unsafe_index_put", "bernoulli", "complex", "constant_pad_nd", "deg2rad",
    "frexp", "index_fill", "index_put", "mvlgamma", "nan_to_num", "ones_like", "polar", "put",
    "rad2deg"});

// Other composites whose stock fake kernels would follow their input.
constexpr auto kEndingContiguous = std::to_array<std::string_view>({
    "_foreach_*", "_convolution", "convolution", "convolution_backward", "index_copy",
    "binary_cross_entropy_with_logits", "celu", "cholesky_solve", "soft_margin_loss", "sort",
    "smooth_l1_loss_backward", "huber_loss_backward", "soft_margin_loss_backward", "stack",
    "_safe_softmax", "_unsafe_index", "floor_divide", 
    "_native_batch_norm_legit_no_training", "_native_batch_norm_legit_functional",
    "max_pool1d", "max_pool2d", "max_pool3d", "scaled_dot_product_attention"});
// clang-format on

bool makes_tensors(const c10::FunctionSchema& schema) {
  return !schema.returns().empty() &&
         std::ranges::none_of(schema.returns(), &c10::Argument::alias_info);
}

// Its results come back from the CPU as they were laid out there.
bool always_falls_back(const c10::OperatorHandle& op) {
  constexpr size_t kSpace = std::string_view("aten::").size();
  const limits::Limits known = limits::limits_of(
      std::string_view(op.schema().name()).substr(kSpace),
      c10::toString(op.operator_name()).substr(kSpace), settings().chip.family, nullptr);
  return std::ranges::any_of(known.cases, [](const limits::CaseLimit& limit) {
    return limit.when.empty() && limit.rule == &rules::kCpuFallback;
  });
}

bool is_permuted(const at::Tensor& tensor) {
  int64_t inner = 0;
  for (int64_t axis = tensor.dim() - 1; axis >= 0; --axis) {
    const int64_t stride = tensor.strides()[axis];
    if (stride == 0 || tensor.sizes()[axis] == 1) continue;
    if (stride < inner) return true;
    inner = stride;
  }
  return false;
}

bool is_strided(const at::Tensor& tensor) {
  return tensor.defined() && !tensor.is_nested() && tensor.layout() == c10::kStrided &&
         tensor.is_privateuseone() && !tensor.is_contiguous_or_false();
}

void end_contiguous(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  op.callBoxedForDispatchKey(c10::DispatchKey::CompositeExplicitAutograd, *stack);
  const std::span<c10::IValue> results = std::span(*stack).last(op.schema().returns().size());
  const auto is_by_rows = [](const c10::IValue& one) { return !is_strided(one.toTensor()); };
  if (!PyTorchResults::active() && !std::ranges::all_of(results, is_by_rows)) {
    ResultForm(op).finish(results);
  }
}

}  // namespace

PyTorchResults::PyTorchResults() { ++t_pytorch_results; }
PyTorchResults::~PyTorchResults() { --t_pytorch_results; }
bool PyTorchResults::active() { return t_pytorch_results > 0; }

bool gives_contiguous(const c10::OperatorHandle& op) {
  using enum c10::DispatchKey;
  const std::string_view name = op.schema().name();
  if (!name.starts_with("aten::") || !makes_tensors(op.schema()) ||
      !applies(rules::kContiguousResults)) {
    return false;
  }
  if (name != "aten::index_copy" && is_named_in(kKeepingStrides, name)) return false;
  if (always_falls_back(op)) return false;
  return op.hasKernelForDispatchKey(CPU) || op.hasKernelForDispatchKey(CUDA) ||
         (op.hasTag(at::Tag::pointwise) &&
          !op.hasKernelForDispatchKey(CompositeImplicitAutograd)) ||
         is_named_in(kCopyingComposites, name) || is_named_in(kEndingContiguous, name);
}

ResultForm::ResultForm(const c10::OperatorHandle& op)
    : contiguous(gives_contiguous(op)),
      elementwise(op.hasTag(at::Tag::pointwise) && applies(rules::kContiguousResults)),
      saturated(saturates() && can_overflow(op)) {}

void ResultForm::finish(std::span<c10::IValue> results) const {
  for (c10::IValue& result : results) {
    if (saturated) for_each_tensor(result, saturate);
    if (!contiguous || (result.isTensor() && !is_strided(result.toTensor()))) continue;
    const OwnSteps steps;
    map_tensors(result, [&](const at::Tensor& tensor) {
      return is_strided(tensor) ? tensor.clone(c10::MemoryFormat::Contiguous) : tensor;
    });
  }
}

void OperandOrder::see(const at::Tensor& operand) {
  if (operand.dim() == 0) return;
  if (first_count_ < 0) {
    first_count_ = operand.numel();
    led_by_rows_ = operand.is_contiguous();
  }
  led_by_rows_ &= operand.numel() <= first_count_;
  permuted_ |= !operand.is_contiguous() && is_permuted(operand);
}

void register_contiguous_composites(torch::Library& aten) {
  using enum c10::DispatchKey;
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    if (!is_named_in(kCopyingComposites, name.name)) continue;
    const std::optional<c10::OperatorHandle> op = dispatcher.findSchema(name);
    if (op && makes_tensors(op->schema()) &&
        op->hasKernelForDispatchKey(CompositeExplicitAutograd) &&
        !op->hasKernelForDispatchKey(PrivateUse1)) {
      aten.impl(c10::toString(name).c_str(),
                torch::dispatch(PrivateUse1,
                                torch::CppFunction::makeFromBoxedFunction<&end_contiguous>()));
    }
  }
}

}  // namespace anynpu::backend
