// Products of floats.

#include <ATen/ops/addmm.h>
#include <ATen/ops/bmm.h>
#include <ATen/ops/mm.h>

#include "torch/npu_ops/core/record.h"
#include "torch/npu_ops/matmul/layer.h"
#include "torch/npu_ops/quant/options.h"

namespace anynpu::backend::matmul {
namespace {

void check_linear(const Op& op, In input, In weight) {
  op.check_tensor(input, kFloats);
  op.check_rank(input, 2);
  op.check_rank(weight, 2);
  op.check_tensor(weight, {input.dtype}, {{weight.shape[0], input.shape[1]}});
}

void linear(Op& op, In input, In weight, In bias, Out y) {
  check_linear(op, input, weight);
  op.check_optional(bias, {input.dtype}, {{weight.shape[0]}});
  y = bias.present() ? at::addmm(*bias, *input, weight->t()) : at::mm(*input, weight->t());
}

void linear_grad(Op& op, In grad, In input, In weight, Out dx, Out dweight) {
  check_linear(op, input, weight);
  op.check_tensor(grad, {input.dtype}, {{input.shape[0], weight.shape[0]}});
  dx = at::mm(*grad, *weight);
  dweight = at::mm(grad->t(), *input);
}

void transpose_batchmatmul(Op& op, In input, In weight, Ints perm_x1, Ints perm_x2, Ints perm_y,
                           int64_t factor, Out y) {
  op.check_tensor(input, kFloats);
  op.check_tensor(weight, {input.dtype});
  op.check_rank(input, 3);
  op.check_rank(weight, 3);
  const int batch_axis = check_order(op, "perm_x1", perm_x1, {0, 1, 2}, {1, 0, 2}) ? 1 : 0;
  const int k_axis = check_order(op, "perm_x2", perm_x2, {0, 1, 2}, {0, 2, 1}) ? 2 : 1;
  check_order(op, "perm_y", perm_y, {1, 0, 2}, {1, 0, 2});
  const Size batch = input.shape[batch_axis], m = input.shape[1 - batch_axis],
             n = weight.shape[3 - k_axis];
  op.check(weight.shape[0] == batch && weight.shape[k_axis] == input.shape[2],
           "once permuted, input and weight must be [B, M, K] and [B, K, N], got ", input, " and ",
           weight);
  op.check(factor == 1 || (factor > 0 && batch % factor == 0),
           "batch_split_factor must divide the batch of ", batch, ", got ", factor);
  constexpr Families kChips = kA2 | kA3;
  const Size k = input.shape[2];
  limit_form(op, kChips, k % 16 == 0 && n % 16 == 0, "K and N should be multiples of 16, got ", k,
             " and ", n);
  limit_form(op, kChips,
             op.traces() ||
                 (batch < 65536 && n < 65536 && k * (batch_axis == 1 ? batch : Size(1)) < 65536),
             "B, N and the inner axis of input, which is B * K if it is permuted, should be below "
             "65536, got ",
             input, " and ", weight);
  limit_form(op, kChips, k_axis == 1, "perm_x2 should be [0, 1, 2]");
  Op::result(y, input.dtype,
             factor == 1 ? Shape{m, batch, n} : Shape{factor, m, batch / factor * n});
  if (op.traces()) return;

  y = input->new_empty({m, batch, n});
  Tensor by_batch = y->transpose(0, 1);
  at::bmm_out(by_batch, input->transpose(0, batch_axis), weight->transpose(1, k_axis));
  if (factor != 1) y = y->view({m, factor, batch / factor * n}).transpose(0, 1);
}

}  // namespace

const Operator kLinear({
    .schema = "npu_linear(Tensor input, Tensor weight, Tensor? bias=None) -> Tensor",
    .summary = "`input @ weight.T + bias`, in 2-D.",
    .examples = "half(n, 32), half(16, 32), half(16)",
    .body = linear,
    .form = Form::kComposite,
});

const Operator kLinearGrad({
    .schema = "npu_linear_backward(Tensor grad, Tensor input, Tensor weight) -> (Tensor, Tensor)",
    .summary = "The gradients of `input` and `weight`.",
    .examples = "half(n, 16), half(n, 32), half(16, 32)",
    .body = linear_grad,
    .form = Form::kComposite,
});

const Operator kTransposeBatchMatmul({
    .schema = "npu_transpose_batchmatmul(Tensor input, Tensor weight, *, Tensor? bias=None, "
              "Tensor? scale=None, int[]? perm_x1=None, int[]? perm_x2=None, int[]? perm_y=None, "
              "int? batch_split_factor=1) -> Tensor",
    .summary = "A batched product, with the batch as the result's second axis.",
    .examples = "half(2, n, 32), half(2, 32, 16)",
    .body = transpose_batchmatmul,
    .unsupported = "bias scale",
});

}  // namespace anynpu::backend::matmul
