// The two halves of a batch norm's statistics, between which the ranks exchange their sums.

#include <c10/core/GradMode.h>

#include "torch/device/formats.h"
#include "torch/npu_ops/core/record.h"

namespace anynpu::backend::norm {
namespace {

Size check_channels(const Op& op, In input) {
  op.check_tensor(input, kFloats);
  op.check(input.rank() > 1, "The dim input tensor [self] must more than 1, got ", input);
  return input.shape[1];
}

void channel_sums(Op& op, In input, Out sum, Out square_sum) {
  const Size channels = check_channels(op, input);
  for (Output* each : {&sum, &square_sum}) Op::result(*each, kFloat32, {channels});
  if (op.traces()) return;
  constexpr int64_t kNhwc = 1, kNdhwc = 27;
  const int64_t format = format_of(*input);
  op.unsupported("input", format == kNhwc || format == kNdhwc, "in the formats NHWC and NDHWC");

  const Tensor planes =
      input->to(at::kFloat).reshape({input.shape[0], channels, input.shape.from(2).numel()});
  sum = planes.sum(2).sum(0);
  square_sum = planes.square().sum(2).sum(0);
}

void moments_of_sums(Op& op, In input, In sums, In square_sums, In running_mean, In running_var,
                     double momentum, double eps, In counts, Out mean, Out invstd) {
  const Size channels = check_channels(op, input);
  op.check_tensor(counts, {kFloat32, kFloat16, kBFloat16, kInt32, kInt64}, {{counts.numel()}});
  op.check_tensor(sums, kFloats, {{counts.numel(), channels}});
  op.check_tensor(square_sums, {sums.dtype}, {sums.shape});
  for (const Arg* each : {&running_mean, &running_var}) {
    op.check_optional(*each, kFloats, {{channels}});
  }

  const Tensor count = counts->to(at::kFloat).sum();
  const Tensor first = sums->to(at::kFloat).sum(0).div_(count);
  const Tensor variance = square_sums->to(at::kFloat).sum(0).div_(count).sub_(first.square());
  mean = first.to(sums->scalar_type());
  invstd = variance.add(eps).rsqrt().to(sums->scalar_type());

  const at::NoGradGuard no_grad;
  const auto follow = [&](In running, const Tensor& latest) {
    if (running.present()) running->copy_(running->to(at::kFloat).lerp(latest, momentum));
  };
  follow(running_mean, first);
  follow(running_var, variance);
}

}  // namespace

const Operator kChannelSums({
    .schema = "batch_norm_reduce(Tensor input, float eps) -> (Tensor, Tensor)",
    .summary = "The float32 sums of the values and of their squares, for each channel of "
               "`[N, C, ...]`.",
    .examples = "half(n, 3, 2, 2), 1e-5",
    .body = channel_sums,
    .hints = "eps",
});

const Operator kMomentsOfSums({
    .schema = "batch_norm_gather_stats_update(Tensor input, Tensor mean, Tensor invstd, Tensor? "
              "running_mean, Tensor? running_var, float momentum, float eps, Tensor counts) -> "
              "(Tensor, Tensor)",
    .summary = "The mean and `1 / sqrt(variance + eps)`. Despite their names, `mean` and `invstd` "
               "are the results of `batch_norm_reduce`, a row for each rank. The running "
               "statistics move in place, toward the biased variance.",
    .examples = "half(n, 8, 2), full(2, 8), full(2, 8) + 9, full(8), full(8), 0.1, 1e-5, "
                "tensor([4.0, 5.0])",
    .body = moments_of_sums,
    .form = Form::kComposite,
    .writes = "running_mean running_var",
});

}  // namespace anynpu::backend::norm
