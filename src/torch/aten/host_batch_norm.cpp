// The steps of SyncBatchNorm. Inputs are [N, C, ...]; statistics are [C], in at least float32.

#include <ATen/OpMathType.h>
#include <ATen/ops/full.h>
#include <ATen/ops/var_mean.h>

#include "torch/aten/host_kernels.h"
#include "torch/aten/wrappers.h"
#include "torch/forward/results.h"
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
  const Tensor weights = counts.to(mean.options()).reshape({-1, 1});
  const Tensor total = weights.sum();
  const Tensor global_mean = mean.mul(weights).sum(0).div_(total);
  const Tensor spread = invstd.pow(-2).sub_(eps).add_(mean.sub(global_mean).square());
  // A rank without samples sends an invstd of 0.
  const Tensor squares = spread.mul(weights).masked_fill_(weights.eq(0), 0).sum(0);
  if (is_given(running_mean)) running_mean->mul_(1 - momentum).add_(global_mean, momentum);
  if (is_given(running_var))
    running_var->mul_(1 - momentum).add_(squares.div(total.sub(1)), momentum);
  return {global_mean, squares.div(total).add_(eps).rsqrt_()};
}

std::tuple<Tensor, Tensor> gather_stats(const Tensor& input, const Tensor& mean,
                                        const Tensor& invstd, const MaybeTensor& running_mean,
                                        const MaybeTensor& running_var, double momentum, double eps,
                                        int64_t count) {
  return gather_stats_with_counts(input, mean, invstd, running_mean, running_var, momentum, eps,
                                  at::full({mean.size(0)}, count, mean.options()));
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

}  // namespace

void register_host_batch_norm(torch::Library& aten) {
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
