// The static quantisers of the ATB library, which write to a tensor that they are given.

#include "ops/norm/rms_norm.h"
#include "torch/npu_ops/core/record.h"
#include "torch/npu_ops/quant/arithmetic.h"

namespace anynpu::backend::quant {
namespace {

void atb_quantize(Op& op, In x, In scale, In zero_point, In y) {
  op.check_tensor(x, kHalves);
  op.check_tensor(scale, {x.dtype});
  op.check(scale.shape.broadcasts_to(x.shape), "scale must broadcast to shape ", x.shape, ", got ",
           scale.shape);
  op.check_tensor(zero_point, {kInt8}, {scale.shape, {0}});
  op.check_tensor(y, {kInt8}, {x.shape});
  if (op.traces()) return;

  const Tensor codes = x->to(at::kFloat).div(*scale).round_();
  y->copy_(convert(zero_point.shape.empty() ? codes : codes.add_(*zero_point), kInt8));
}

void atb_quant_rms_norm(Op& op, In x, In gamma, In beta, In scale, In offset, In y,
                        double epsilon) {
  op.check_tensor(x, kHalves);
  op.check_rank(x, 1, 8);
  const Size width = x.shape[-1];
  for (const Arg* each : {&gamma, &beta}) op.check_tensor(*each, {x.dtype}, {{1, width}, {width}});
  op.check_tensor(scale, {x.dtype}, {{1}});
  op.check_tensor(offset, {kInt8}, {{1}});
  op.check_tensor(y, {kInt8}, {x.shape});
  op.check(epsilon >= 0, "eps must not be negative, got ", epsilon);
  if (op.traces() || x.shape.empty()) return;

  ops::Tensor normalized, rstd;
  ops::rms_norm(op, op.dense("self", x->to(at::kFloat)),
                op.dense("gamma", gamma->flatten().to(at::kFloat)), epsilon, normalized, rstd);
  y->copy_(quantize(op.made(normalized).add_(beta->flatten()), Scaling::kDivide, *scale, *offset));
}

}  // namespace

const Operator kAtbQuantize({
    .schema = "atb::_npu_quantize_per_tensor(Tensor x, Tensor scale, Tensor zero_point, Tensor(a!) "
              "y) -> ()",
    .summary = "Writes `round(x / scale) + zero_point` to `y`. An empty `zero_point` adds nothing.",
    .examples = "half(n, 16), full(16).half() / 8, int8(16), int8(n, 16)",
    .body = atb_quantize,
});

const Operator kAtbQuantRmsNorm({
    .schema = "atb::_npu_quant_rms_norm(Tensor self, Tensor gamma, Tensor beta, Tensor scale, "
              "Tensor offset, Tensor(a!) output, float eps=1e-05) -> ()",
    .summary = "Writes `(rms_norm(self, gamma) + beta) / scale + offset` to `output`.",
    .examples = "half(n, 16), half(1, 16), half(1, 16), full(1).half() / 8, int8(1), int8(n, 16)",
    .body = atb_quant_rms_norm,
});

}  // namespace anynpu::backend::quant
