// Sinkhorn's iteration, which makes the mixture of the residual streams doubly stochastic.

#include "torch/npu_ops/core/record.h"

namespace anynpu::backend::mixing {
namespace {

// A row of what is kept for the gradient has room for this many values. The first step is the
// softmax; after it, odd steps normalise the columns and even ones the rows.
constexpr int64_t kKeptRow = 8;

int64_t axis_of_step(int64_t step) { return step % 2 == 0 ? 2 : 1; }

// Returns [T, n, n].
Shape check_matrices(const Op& op, In x) {
  op.check_tensor(x, {kFloat32});
  op.check_rank(x, 3, 4);
  const Size size = x.shape[-1];
  op.check((size == 4 || size == 6 || size == 8) && x.shape[-2] == size && !x.shape.empty(), x.name,
           " must hold square matrices of size 4, 6 or 8, got shape ", x.shape);
  return {x.shape.before(-2).numel(), size, size};
}

// [steps, T, n, n] and [steps, T, n].
Tensor kept_matrices(In flat, const Shape& shape) {
  return flat->reshape({-1, shape[0], shape[1], kKeptRow}).narrow(3, 0, shape[1]);
}
Tensor kept_sums(In flat, const Shape& shape) {
  return flat->reshape({-1, shape[0], kKeptRow}).narrow(2, 0, shape[1]);
}

void sinkhorn(Op& op, In x, double epsilon, int64_t iterations, int64_t keeps, Out y, Out matrices,
              Out sums) {
  const Shape shape = check_matrices(op, x);
  op.check_between("num_iters", iterations, 1, 100);
  op.check_between("out_flag", keeps, 0, 1);
  Op::result(y, kFloat32, x.shape);
  if (keeps == 1) {
    Op::result(sums, kFloat32, {2 * iterations * shape[0] * kKeptRow});
    Op::result(matrices, kFloat32, {sums.shape[0] * shape[1]});
  }
  if (op.traces()) return;

  y = x->flatten(0, -3).softmax(2);
  if (keeps == 1) {
    for (Output* each : {&matrices, &sums}) *each = x->new_zeros(plain(each->shape));
    kept_matrices(matrices, shape)[0].copy_(*y);
  }
  y->add_(epsilon);
  for (int64_t step = 1; step < 2 * iterations; ++step) {
    const Tensor sum = y->sum(axis_of_step(step)).add_(epsilon);
    y->div_(sum.unsqueeze(axis_of_step(step)));
    if (keeps == 0) continue;
    kept_matrices(matrices, shape)[step].copy_(*y);
    kept_sums(sums, shape)[step].copy_(sum);
  }
}

void sinkhorn_grad(Op& op, In grad, In matrices, In sums, Out dx) {
  const Shape shape = check_matrices(op, grad);
  const Size each_iteration = 2 * shape[0] * kKeptRow;
  op.check_tensor(sums, {kFloat32}, {{sums.numel()}});
  op.check(sums.numel() > 0 && sums.numel() % each_iteration == 0, "sum must have ", each_iteration,
           " values for each iteration, got shape ", sums.shape);
  op.check_tensor(matrices, {kFloat32}, {{sums.numel() * shape[1]}});
  Op::result(dx, kFloat32, grad.shape);
  if (op.traces()) return;

  const Tensor results = kept_matrices(matrices, shape), divisors = kept_sums(sums, shape);
  dx = grad->flatten(0, -3);
  for (int64_t step = results.size(0) - 1; step >= 0; --step) {
    const int64_t axis = axis_of_step(step);
    dx = dx->sub(dx->mul(results[step]).sum(axis, /*keepdim=*/true));
    dx = step > 0 ? dx->div_(divisors[step].unsqueeze(axis)) : dx->mul_(results[0]);
  }
}

}  // namespace

const Operator kSinkhornGrad({
    .schema = "npu_mhc_sinkhorn_backward(Tensor grad_y, Tensor norm, Tensor sum) -> Tensor",
    .summary = "The gradient of `x`, from what `npu_mhc_sinkhorn` kept.",
    .examples = "full(n, 4, 4), full(n * 64), full(n * 16)",
    .body = sinkhorn_grad,
    .chips = k950,
    .base_formats = kAllFamilies,
});

const Operator kSinkhorn({
    .schema = "npu_mhc_sinkhorn(Tensor x, *, float eps=1e-6, SymInt num_iters=20, int out_flag=0) "
              "-> (Tensor, Tensor, Tensor)",
    .summary =
        "A softmax of the rows, after which the columns and the rows are normalised in turn. "
        "With `out_flag=1`, which the gradient needs, it also returns each step and its "
        "sums, in an order that is not Ascend's.",
    .examples = "full(n, 4, 4), num_iters=2, out_flag=1",
    .body = sinkhorn,
    .chips = k950,
    .gradient = {.inputs = "x",
                 .saves = "1 2",
                 .formula = [](const Saved& s) -> Tensors {
                   if (s.given("out_flag"))
                     return kSinkhornGrad({s.grad(), s.result(1), s.result(2)});
                   throw Error(ErrorDomain::kOps, ErrorCode::kNotSupported,
                               "npu_mhc_sinkhorn has no gradient without out_flag=1");
                 }},
    .base_formats = kAllFamilies,
});

}  // namespace anynpu::backend::mixing
