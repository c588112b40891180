#include "torch/forward/gaps.h"

#include <ATen/core/Reduction.h>
#include <ATen/native/Resize.h>
#include <ATen/ops/_cdist_forward.h>
#include <ATen/ops/_pdist_forward.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <span>

#include "runtime/devices.h"
#include "torch/forward/names.h"
#include "torch/forward/results.h"
#include "torch/forward/values.h"

namespace anynpu::backend {

struct Gap {
  using Arguments = std::span<const c10::IValue>;

  std::string_view op;  // A pattern of names.h.
  DTypeSet on_host = 0;
  DTypeSet on_cuda = 0;
  c10::ScalarType wide = at::kFloat;
  bool (*concerns)(Arguments) = nullptr;  // If only some calls have the gap.
  // For a kernel that exists, and is slow on a CPU without arithmetic in that dtype.
  bool (*pays)(Arguments) = nullptr;
  // Where no wider dtype is exact: gives the result in int64. Empty if an argument is faulty.
  at::Tensor (*compose)(Arguments) = nullptr;
  void (*amend)(std::span<c10::IValue>) = nullptr;  // Changes the widened arguments.
  bool gives_pixels = false;  // Rounded to the nearest uint8, as the CPU's kernel does.
};

namespace {

constexpr DTypeSet kHalves = dtype_bit(at::kHalf) | dtype_bit(at::kBFloat16);
constexpr DTypeSet kWholeNumbers = dtype_bit(at::kByte) | dtype_bit(at::kChar) |
                                   dtype_bit(at::kShort) | dtype_bit(at::kInt) |
                                   dtype_bit(at::kLong);
constexpr DTypeSet kTruth = dtype_bit(at::kBool);

// Casting a factor costs about as much as using it a few times.
template <size_t kLeft>
bool reuses_both_factors(Gap::Arguments arguments) {
  constexpr int64_t kUses = 8;
  const at::Tensor &left = arguments[kLeft].toTensor(), &right = arguments[kLeft + 1].toTensor();
  return left.dim() >= 2 && right.dim() >= 2 && left.size(-2) >= kUses && right.size(-1) >= kUses &&
         left.numel() * right.size(-1) >= 1 << 15;
}

bool always_pays(Gap::Arguments /*arguments*/) { return true; }

bool takes_mean(Gap::Arguments arguments) {
  return arguments.back().toInt() == at::Reduction::Mean;
}

// Its gradient is summed by index_add.
bool repeats_for_autograd(Gap::Arguments arguments) {
  return arguments[1].isTensor() && arguments[0].toTensor().requires_grad();
}

at::Tensor sums_of_products(const at::Tensor& rows, int64_t rank, const at::Tensor& vector) {
  if (rows.dim() != rank || vector.dim() != 1 || rows.size(-1) != vector.size(0)) return {};
  return rows.mul(vector).sum(-1);
}

at::Tensor whole_dot(Gap::Arguments given) {
  return sums_of_products(given[0].toTensor(), 1, given[1].toTensor());
}

at::Tensor whole_addmv(Gap::Arguments given) {
  at::Tensor sums = sums_of_products(given[1].toTensor(), 2, given[2].toTensor());
  if (!sums.defined()) return sums;
  return sums.mul_(given[4].toScalar().toLong())
      .add_(given[0].toTensor(), given[3].toScalar().toLong());
}

// With an infinite p, the gradient goes to the difference that equals the distance. None would
// equal one that was rounded.
void unround_cdist(std::span<c10::IValue> given) {
  const double p = given[3].toDouble();
  if (std::isinf(p)) given[4] = at::_cdist_forward(given[1].toTensor(), given[2].toTensor(), p, {});
}

void unround_pdist(std::span<c10::IValue> given) {
  const double p = given[2].toDouble();
  if (std::isinf(p)) given[3] = at::_pdist_forward(given[1].toTensor().contiguous(), p);
}

constexpr auto kGaps = std::to_array<Gap>({
    {"_cdist_forward", kHalves, kHalves},
    {"_pdist_forward", kHalves, kHalves},
    {.op = "_cdist_backward", .on_host = kHalves, .on_cuda = kHalves, .amend = &unround_cdist},
    {.op = "_pdist_backward", .on_host = kHalves, .on_cuda = kHalves, .amend = &unround_pdist},
    {"inverse", dtype_bit(at::kHalf), dtype_bit(at::kHalf)},
    {"linalg_qr", dtype_bit(at::kHalf), dtype_bit(at::kHalf)},
    {"avg_pool3d*", kHalves},
    {"multilabel_margin_loss_*", kHalves},
    {"rrelu_with_noise*", dtype_bit(at::kHalf)},
    {"trace", kHalves},
    {"angle", 0, kHalves},
    {"histc", 0, kHalves},

    // Kernels of the CPU, and composites, that would round after each step.
    {"grid_sampler_*", kHalves},
    {"native_layer_norm_backward", kHalves},
    {"nll_loss_forward", kHalves},
    {"nll_loss2d_forward", kHalves},
    {"prod", kHalves},
    {"*slow_conv*", kHalves},
    {"upsample_linear1d*", kHalves},
    {"upsample_trilinear3d*", kHalves},
    {"binary_cross_entropy_with_logits", kHalves, kHalves},
    {"soft_margin_loss", kHalves, kHalves},
    {"repeat_interleave", kHalves, kHalves, at::kFloat, &repeats_for_autograd},

    {"l1_loss", dtype_bit(at::kLong), dtype_bit(at::kLong), at::kDouble, &takes_mean},
    {"abs", kTruth, 0, at::kByte},
    {"floor_divide*", kTruth, kTruth, at::kByte},
    {"linspace", kTruth, kTruth},
    {"hardsigmoid*", dtype_bit(at::kInt), dtype_bit(at::kInt)},
    {"logaddexp", kWholeNumbers | kTruth, kWholeNumbers | kTruth},
    {"normal_", kWholeNumbers | kTruth, kWholeNumbers | kTruth},
    {"uniform_", kWholeNumbers, kWholeNumbers, at::kDouble},
    {"max_unpool*", kWholeNumbers, kWholeNumbers, at::kDouble},
    {.op = "upsample_bi*", .on_cuda = dtype_bit(at::kByte), .gives_pixels = true},
    {.op = "_upsample_bi*",
     .on_host = kHalves,
     .on_cuda = dtype_bit(at::kByte),
     .gives_pixels = true},
    {.op = "dot", .on_cuda = kWholeNumbers, .compose = &whole_dot},
    {.op = "addmv*", .on_cuda = kWholeNumbers, .compose = &whole_addmv},

    {.op = "mm", .on_host = kHalves, .pays = &reuses_both_factors<0>},
    {.op = "bmm", .on_host = kHalves, .pays = &reuses_both_factors<0>},
    {.op = "addmm", .on_host = kHalves, .pays = &reuses_both_factors<1>},
    {.op = "baddbmm", .on_host = kHalves, .pays = &reuses_both_factors<1>},
    {.op = "convolution", .on_host = kHalves, .pays = &always_pays},
    {.op = "_convolution", .on_host = kHalves, .pays = &always_pays},
    {.op = "convolution_backward", .on_host = kHalves, .pays = &always_pays},
});

// Those for which PyTorch uses oneDNN's kernels on this CPU.
DTypeSet fast_halves() {
  const auto has = [](const char* query) {
    const auto op = c10::Dispatcher::singleton().findSchema({query, ""});
    torch::jit::Stack stack;
    if (op) op->callBoxedForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd, stack);
    return op && stack.back().toBool();
  };
  static const DTypeSet fast =
      (has("mkldnn::_is_mkldnn_fp16_supported") ? dtype_bit(at::kHalf) : 0) |
      (has("mkldnn::_is_mkldnn_bf16_supported") ? dtype_bit(at::kBFloat16) : 0);
  return fast;
}

bool holds_values(const c10::Argument& argument, const c10::IValue& value) {
  if (!value.isTensor() || !value.toTensor().defined()) return false;
  if (argument.name() == "target") return value.toTensor().is_floating_point();
  return argument.name() != "indices" && argument.name() != "repeats";
}

bool names_dtype(const c10::Argument& argument, const c10::IValue& value) {
  return value.isInt() && argument.name() == "dtype";
}

// Empty if they differ, which is for the kernel to promote or refuse.
std::optional<c10::ScalarType> dtype_of_values(const c10::FunctionSchema& schema,
                                               Gap::Arguments arguments) {
  std::optional<c10::ScalarType> dtype;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const bool is_dtype = names_dtype(schema.arguments()[i], arguments[i]);
    if (!is_dtype && !holds_values(schema.arguments()[i], arguments[i])) continue;
    const c10::ScalarType own =
        is_dtype ? arguments[i].toScalarType() : arguments[i].toTensor().scalar_type();
    if (dtype.value_or(own) != own) return std::nullopt;
    dtype = own;
  }
  return dtype;
}

at::Tensor cast_to(c10::ScalarType dtype, const at::Tensor& tensor) {
  return tensor.to(tensor.options().dtype(dtype));
}

at::Tensor write_to(const at::Tensor& target, const at::Tensor& values) {
  at::native::resize_output(target, values.sizes());
  return target.copy_(values);
}

}  // namespace

OperatorGap::OperatorGap(std::string_view op) {
  const auto* found = std::ranges::find_if(
      kGaps, [op](const Gap& gap) { return is_named_in(std::array{gap.op}, op); });
  if (found == kGaps.end()) return;
  gap_ = found;
  dtypes_ = engine_kind() == EngineKind::kHost ? found->on_host : found->on_cuda;
  if (dtypes_ != 0 && found->pays != nullptr) dtypes_ &= ~fast_halves();
}

std::optional<c10::ScalarType> OperatorGap::dtype_to_widen(const c10::OperatorHandle& op,
                                                           const torch::jit::Stack& stack) const {
  if (dtypes_ == 0) return std::nullopt;
  const Gap::Arguments arguments = std::span(stack).last(op.schema().arguments().size());
  const std::optional<c10::ScalarType> dtype = dtype_of_values(op.schema(), arguments);
  if (!dtype || (dtypes_ & dtype_bit(*dtype)) == 0) return std::nullopt;
  if (gap_->concerns != nullptr && !gap_->concerns(arguments)) return std::nullopt;
  return gap_->pays == nullptr || gap_->pays(arguments) ? dtype : std::nullopt;
}

void OperatorGap::call_composite(const c10::OperatorHandle& op, torch::jit::Stack& stack,
                                 StockCall call) const {
  const std::optional<c10::ScalarType> dtype = dtype_to_widen(op, stack);
  dtype ? call_widened(op, stack, *dtype, gap_->wide, call) : call();
}

bool OperatorGap::fill(const c10::OperatorHandle& op, torch::jit::Stack& stack) const {
  const std::vector<c10::Argument>& parameters = op.schema().arguments();
  const Gap::Arguments arguments = std::span(stack).last(parameters.size());
  const std::optional<c10::ScalarType> dtype = dtype_to_widen(op, stack);
  if (!dtype) return false;

  const OwnSteps steps;
  const c10::impl::ExcludeDispatchKeyGuard below_autograd(
      c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset);
  if (gap_->compose == nullptr) {
    call_widened(op, stack, *dtype, gap_->wide, [&] {
      if (gap_->amend != nullptr) gap_->amend(std::span(stack).last(parameters.size()));
      op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::PrivateUse1), &stack);
      if (gap_->gives_pixels && dtype == at::kByte)
        stack.back().toTensor().round_().clamp_(0, UINT8_MAX);
    });
    return true;
  }
  at::Tensor result = gap_->compose(arguments);
  if (!result.defined()) return false;
  const auto written = std::ranges::find_if(parameters, &c10::Argument::alias_info);
  result = written == parameters.end()
               ? cast_to(*dtype, result)
               : write_to(arguments[written - parameters.begin()].toTensor(), result);
  torch::jit::drop(stack, parameters.size());
  stack.emplace_back(std::move(result));
  return true;
}

void call_widened(const c10::OperatorHandle& op, torch::jit::Stack& stack, c10::ScalarType narrow,
                  c10::ScalarType wide, StockCall call) {
  struct Written {
    at::Tensor original;
    at::Tensor widened;
  };
  c10::SmallVector<Written, 2> written;
  bool widens = false;
  const std::vector<c10::Argument>& parameters = op.schema().arguments();
  for (size_t i = 0; i < parameters.size(); ++i) {
    c10::IValue& value = torch::jit::peek(stack, i, parameters.size());
    if (names_dtype(parameters[i], value) && value.toScalarType() == narrow) value = wide;
    if (!holds_values(parameters[i], value) || value.toTensor().scalar_type() != narrow) continue;
    const at::Tensor original = value.toTensor();
    value = cast_to(wide, original);
    widens = true;
    if (parameters[i].alias_info() != nullptr) written.push_back({original, value.toTensor()});
  }
  call();
  if (!widens) return;
  for (const auto& [original, widened] : written) write_to(original, widened);
  for (c10::IValue& value : std::span(stack).last(op.schema().returns().size())) {
    map_tensors(value, [&](const at::Tensor& result) {
      for (const auto& [original, widened] : written) {
        if (widened.is_same(result)) return original;
      }
      return result.defined() && result.scalar_type() == wide ? cast_to(narrow, result) : result;
    });
  }
}

}  // namespace anynpu::backend
