// The steps of SyncBatchNorm, which the CPU lacks, and the 16-bit calls that PyTorch's kernels
// spoil or refuse. Inputs are [N, C, ...]; statistics are [C], in at least float32.

#include <ATen/Context.h>
#include <ATen/OpMathType.h>
#include <ATen/ops/cudnn_batch_norm_backward.h>
#include <ATen/ops/full.h>
#include <ATen/ops/var_mean.h>

#include "runtime/devices.h"
#include "torch/aten/host_kernels.h"
#include "torch/aten/wrappers.h"
#include "torch/forward/results.h"
#include "torch/forward/values.h"
#include "torch/maybe_tensor.h"

namespace anynpu::backend {
namespace {

using at::Tensor;

Tensor widened(const Tensor& tensor) {
  return tensor.to(tensor.options().dtype(at::toOpMathType(tensor.scalar_type())));
}

std::vector<int64_t> all_but_channels(const Tensor& input) {
  TORCH_CHECK(input.dim() >= 2, "batch norm needs a channel axis, got shape ", input.sizes());
  std::vector<int64_t> axes{0};
  for (int64_t axis = 2; axis < input.dim(); ++axis) axes.push_back(axis);
  return axes;
}

Tensor per_channel(const Tensor& values, const Tensor& input) {
  std::vector<int64_t> shape(all_but_channels(input).size(), 1);
  shape[0] = input.size(1);
  return values.reshape(shape);
}

Tensor centred(const Tensor& input, const Tensor& mean) {
  return widened(input).sub(per_channel(mean, input));
}

Tensor gain(const Tensor& invstd, const MaybeTensor& weight) {
  return is_given(weight) ? invstd.mul(*weight) : invstd;
}

std::tuple<Tensor, Tensor> stats(const Tensor& input, double eps) {
  const auto [variance, mean] =
      at::var_mean(widened(input), all_but_channels(input), /*unbiased=*/false);
  return {mean, variance.add(eps).rsqrt_()};
}

Tensor normalize(const Tensor& input, const MaybeTensor& weight, const MaybeTensor& bias,
                 const Tensor& mean, const Tensor& invstd, double /*eps*/) {
  const Tensor out = centred(input, mean).mul_(per_channel(gain(invstd, weight), input));
  if (is_given(bias)) out.add_(per_channel(*bias, input));
  return out.to(input.options());
}

Tensor& normalize_out(const Tensor& input, const MaybeTensor& weight, const MaybeTensor& bias,
                      const Tensor& mean, const Tensor& invstd, double eps, Tensor& out) {
  return write_out("batch_norm_elemt", out, normalize(input, weight, bias, mean, invstd, eps));
}

// mean and invstd have a row for each rank.
std::tuple<Tensor, Tensor> gather_stats_with_counts(const Tensor& /*input*/, const Tensor& mean,
                                                    const Tensor& invstd,
                                                    const MaybeTensor& running_mean,
                                                    const MaybeTensor& running_var, double momentum,
                                                    double eps, const Tensor& counts) {
  const Tensor weights = counts.to(widened(mean).options()).reshape({-1, 1});
  const Tensor total = weights.sum();
  const Tensor global_mean = mean.mul(weights).sum(0).div_(total);
  const Tensor spread = widened(invstd).pow(-2).sub_(eps).add_(mean.sub(global_mean).square());
  // A rank without samples sends an invstd of 0.
  const Tensor squares = spread.mul(weights).masked_fill_(weights.eq(0), 0).sum(0);
  if (is_given(running_mean)) running_mean->mul_(1 - momentum).add_(global_mean, momentum);
  if (is_given(running_var))
    running_var->mul_(1 - momentum).add_(squares.div(total.sub(1)), momentum);
  return {global_mean.to(mean.options()), squares.div(total).add_(eps).rsqrt_().to(mean.options())};
}

std::tuple<Tensor, Tensor> gather_stats(const Tensor& input, const Tensor& mean,
                                        const Tensor& invstd, const MaybeTensor& running_mean,
                                        const MaybeTensor& running_var, double momentum, double eps,
                                        int64_t count) {
  return gather_stats_with_counts(input, mean, invstd, running_mean, running_var, momentum, eps,
                                  at::full({mean.size(0)}, count, widened(mean).options()));
}

std::tuple<Tensor, Tensor, Tensor, Tensor> backward_reduce(const Tensor& grad, const Tensor& input,
                                                           const Tensor& mean, const Tensor& invstd,
                                                           const MaybeTensor& weight,
                                                           bool for_input, bool for_weight,
                                                           bool for_bias) {
  const std::vector<int64_t> axes = all_but_channels(input);
  const Tensor sum_dy = widened(grad).sum(axes);
  const Tensor sum_dy_xmu = centred(input, mean).mul_(grad).sum(axes);
  const at::TensorOptions parameter = is_given(weight) ? weight->options() : sum_dy.options();
  return {for_input ? sum_dy : Tensor(), for_input ? sum_dy_xmu : Tensor(),
          for_weight ? sum_dy_xmu.mul(invstd).to(parameter) : Tensor(),
          for_bias ? sum_dy.to(parameter, /*non_blocking=*/false, /*copy=*/true) : Tensor()};
}

Tensor backward_element(const Tensor& grad, const Tensor& input, const Tensor& mean,
                        const Tensor& invstd, const MaybeTensor& weight, const Tensor& sum_dy,
                        const Tensor& sum_dy_xmu, const Tensor& counts) {
  const Tensor total = counts.sum();
  const Tensor slope = sum_dy_xmu.div(total).mul_(invstd.square());
  return widened(grad)
      .sub(per_channel(sum_dy.div(total), input))
      .sub_(centred(input, mean).mul_(per_channel(slope, input)))
      .mul_(per_channel(gain(invstd, weight), input))
      .to(input.options());
}

// Outside training the CPU returns no statistics, and accelerators return the running ones.
void with_running_stats(const c10::OperatorHandle& op, torch::jit::Stack& stack, StockCall call) {
  if (find_argument(op, stack, "training")->toBool()) return call();
  const MaybeTensor mean = find_argument(op, stack, "running_mean")->toOptional<Tensor>();
  const MaybeTensor variance = find_argument(op, stack, "running_var")->toOptional<Tensor>();
  const double eps = find_argument(op, stack, "eps")->toDouble();
  call();
  if (!is_given(mean) || !is_given(variance)) return;
  const OwnSteps steps;
  results_on(op, stack)[1] = mean->clone();
  results_on(op, stack)[2] = variance->add(eps).rsqrt_();
}

// CUDA's kernels, and the CPU's for views, round the sums of a gradient to its dtype, so float16
// overflows on large planes. Of the results, those from `first_parameter` on have the weight's
// dtype.
void sum_in_float32(const c10::OperatorHandle& op, torch::jit::Stack& stack, StockCall call,
                    size_t first_parameter) {
  const MaybeTensor weight = find_argument(op, stack, "weight")->toOptional<Tensor>();
  for (c10::IValue& value : std::span(stack).last(op.schema().arguments().size())) {
    map_tensors(value, [](const Tensor& one) { return one.defined() ? widened(one) : one; });
  }
  call();
  for (c10::IValue& value : results_on(op, stack).subspan(first_parameter)) {
    map_tensors(value, [&](const Tensor& one) {
      return one.defined() && is_given(weight) ? one.to(weight->scalar_type()) : one;
    });
  }
}

bool has_float16_input(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  return find_argument(op, stack, "input")->toTensor().scalar_type() == at::kHalf &&
         find_argument(op, stack, "grad_out")->toTensor().scalar_type() == at::kHalf;
}

void reduce_without_overflow(const c10::OperatorHandle& op, torch::jit::Stack& stack,
                             StockCall call) {
  if (!has_float16_input(op, stack)) return call();
  const OwnSteps steps;
  sum_in_float32(op, stack, call, /*first_parameter=*/2);
}

bool fits_cudnn(const Tensor& input) {
  constexpr int64_t kMaxBatch = 880801;
  return at::globalContext().userEnabledCuDNN() && at::Context::hasCuDNN() && input.dim() >= 2 &&
         input.dim() <= 5 && input.is_contiguous() && input.size(0) <= kMaxBatch &&
         input.numel() > 0 && input.numel() < INT32_MAX;
}

// On a GPU, cuDNN, which native PyTorch would call, sums in float32 without copying.
void backward_without_overflow(const c10::OperatorHandle& op, torch::jit::Stack& stack,
                               StockCall call) {
  const auto given = [&](std::string_view name) {
    return find_argument(op, stack, name)->toOptional<Tensor>().value_or(Tensor());
  };
  const bool trains = find_argument(op, stack, "train")->toBool();
  const auto wanted = find_argument(op, stack, "output_mask")->to<std::array<bool, 3>>();
  if (!has_float16_input(op, stack) || !(trains || wanted[1] || wanted[2])) return call();
  const Tensor input = given("input"), weight = given("weight"), mean = given("save_mean");
  const Tensor invstd = given("save_invstd"), grad = given("grad_out");
  const bool on_host = engine_kind() == EngineKind::kHost;
  if (on_host && input.is_contiguous() && grad.is_contiguous()) return call();

  const OwnSteps steps;
  if (on_host || !trains || !fits_cudnn(input) || !mean.defined() || !invstd.defined()) {
    sum_in_float32(op, stack, call, /*first_parameter=*/1);
    map_tensors(results_on(op, stack)[0],
                [](const Tensor& one) { return one.defined() ? one.to(at::kHalf) : one; });
    return;
  }
  const Tensor gains =
      weight.defined() ? widened(weight).contiguous() : input.new_ones({input.size(1)}, at::kFloat);
  const auto [dx, dweight, dbias] = at::cudnn_batch_norm_backward(
      input, grad.contiguous(), gains, {}, {}, widened(mean), widened(invstd),
      find_argument(op, stack, "eps")->toDouble(), input.new_empty({0}, at::kByte));
  const c10::ScalarType parameter = (weight.defined() ? weight : gains).scalar_type();
  torch::jit::drop(stack, op.schema().arguments().size());
  torch::jit::push(stack, wanted[0] ? dx : Tensor(), wanted[1] ? dweight.to(parameter) : Tensor(),
                   wanted[2] ? dbias.to(parameter) : Tensor());
}

void gather_16_bit_stats(const c10::OperatorHandle& op, torch::jit::Stack& stack, StockCall call) {
  const std::span<c10::IValue> given = std::span(stack).last(op.schema().arguments().size());
  if (!c10::isReducedFloatingType(given[1].toTensor().scalar_type())) return call();
  const Tensor means = given[1].toTensor();
  const Tensor counts = given[7].isTensor()
                            ? given[7].toTensor()
                            : at::full({means.size(0)}, given[7].toInt(), widened(means).options());
  const auto [mean, invstd] = gather_stats_with_counts(
      given[0].toTensor(), means, given[2].toTensor(), given[3].toOptional<Tensor>(),
      given[4].toOptional<Tensor>(), given[5].toDouble(), given[6].toDouble(), counts);
  torch::jit::drop(stack, given.size());
  torch::jit::push(stack, mean, invstd);
}

}  // namespace

void register_batch_norm(torch::Library& aten) {
  wrap_forwarders(aten, {"native_batch_norm_backward"}, &backward_without_overflow);
  if (engine_kind() == EngineKind::kCuda) {
    wrap_forwarders(aten, {"batch_norm_backward_reduce"}, &reduce_without_overflow);
    wrap_forwarders(aten, {"batch_norm_gather_stats", "batch_norm_gather_stats_with_counts"},
                    &gather_16_bit_stats);
    return;
  }
  wrap_forwarders(aten, {"native_batch_norm"}, &with_running_stats);
  register_on_npu(aten, "batch_norm_stats", &stats);
  register_on_npu(aten, "batch_norm_elemt", &normalize);
  register_on_npu(aten, "batch_norm_elemt.out", &normalize_out);
  register_on_npu(aten, "batch_norm_gather_stats", &gather_stats);
  register_on_npu(aten, "batch_norm_gather_stats_with_counts", &gather_stats_with_counts);
  register_on_npu(aten, "batch_norm_backward_reduce", &backward_reduce);
  register_on_npu(aten, "batch_norm_backward_elemt", &backward_element);
}

}  // namespace anynpu::backend
