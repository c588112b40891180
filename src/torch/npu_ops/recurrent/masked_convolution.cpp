// A causal convolution of each channel on its own, for training.

#include "runtime/rule_table.h"
#include "torch/npu_ops/core/record.h"

namespace anynpu::backend::recurrent {
namespace {

void check_masked_convolution(const Op& op, In input, In weight, In mask) {
  op.check_tensor(input, kHalves);
  op.check_rank(input, 3);
  op.check_rank(weight, 2);
  op.check_tensor(weight, {input.dtype}, {{weight.shape[0], input.shape[2]}});
  op.check_optional(mask, {kBool}, {{input.shape[1], input.shape[0]}});
  op.limit(rules::kFusedForm, op.traces() || weight.shape[0] == 3, "it takes 3 taps, got ", weight);
}

Tensor without_masked(const Tensor& values, In mask) {
  return mask.present() ? values.masked_fill(mask->t().logical_not().unsqueeze(2), 0) : values;
}

void masked_convolution(Op& op, In input, In weight, In mask, Out y) {
  check_masked_convolution(op, input, weight, mask);
  Op::result(y, input.dtype, input.shape);
  if (op.traces()) return;

  const int64_t length = input.shape[0], taps = weight.shape[0];
  const Tensor weights = weight->to(at::kFloat), sums = weights.new_zeros(input->sizes());
  for (int64_t delay = std::min(taps, length) - 1; delay >= 0; --delay)
    sums.slice(0, delay).addcmul_(input->slice(0, 0, length - delay), weights[taps - 1 - delay]);
  y = without_masked(sums, mask);
}

void masked_convolution_grad(Op& op, In grad, In input, In weight, In mask, Out dinput,
                             Out dweight) {
  check_masked_convolution(op, input, weight, mask);
  op.check_tensor(grad, {input.dtype}, {input.shape});
  Op::result(dinput, input.dtype, input.shape);
  Op::result(dweight, input.dtype, weight.shape);
  if (op.traces()) return;

  const int64_t length = input.shape[0], taps = weight.shape[0];
  const Tensor dy = without_masked(grad->to(at::kFloat), mask);
  dinput = dy.new_zeros(input->sizes());
  dweight = dy.new_zeros(weight->sizes());
  for (int64_t delay = 0; delay < std::min(taps, length); ++delay) {
    const Tensor later = dy.slice(0, delay);
    const int64_t tap = taps - 1 - delay;
    dinput->slice(0, 0, length - delay).addcmul_(later, weight->select(0, tap));
    dweight->select(0, tap).copy_(
        later.mul(input->slice(0, 0, length - delay)).sum(at::IntArrayRef{0, 1}));
  }
}

}  // namespace

const Operator kMaskedConvolutionGrad({
    .schema = "npu_masked_causal_conv1d_backward(Tensor grad_output, Tensor input, Tensor weight, "
              "*, Tensor? mask=None) -> (Tensor, Tensor)",
    .summary = "The gradients of `input` and `weight`.",
    .examples = "half(n, 2, 8), half(n, 2, 8), half(3, 8), mask=half(2, n) > 0",
    .body = masked_convolution_grad,
    .chips = k950,
    .base_formats = kAllFamilies,
});

const Operator kMaskedConvolution({
    .schema = "npu_masked_causal_conv1d(Tensor input, Tensor weight, *, Tensor? mask=None) -> "
              "Tensor",
    .summary = "The causal convolution of each channel of [S, B, H]. Its result is zero where "
               "`mask`, which is [B, S], is false.",
    .examples = "half(n, 2, 8).to(torch.float16), half(3, 8), mask=half(2, n) > 0",
    .body = masked_convolution,
    .chips = k950,
    .gradient = {.inputs = "input weight",
                 .saves = "input weight mask",
                 .formula = [](const Saved& s) -> Tensors {
                   return kMaskedConvolutionGrad({s.grad(), s["input"], s["weight"], s["mask"]});
                 }},
    .base_formats = kAllFamilies,
});

}  // namespace anynpu::backend::recurrent
