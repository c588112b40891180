// `torch.matmul` as an operator that can also sum over the batch, which its gradients need.

#include <algorithm>

#include "torch/npu_ops/core/record.h"

namespace anynpu::backend::matmul {
namespace {

// The factors and their product as matrices: a vector is a row on the left, a column on the right.
struct AsMatrices {
  AsMatrices(const Op& op, In a, In b) {
    op.check_tensor(a, {kFloat32, kFloat16, kBFloat16, kInt32});
    op.check_tensor(b, {a.dtype});
    op.check_rank(a, 1, Shape::kMaxRank);
    op.check_rank(b, 1, Shape::kMaxRank);
    left = a.rank() == 1 ? Shape{1} + a.shape : a.shape;
    right = b.rank() == 1 ? b.shape + Shape{1} : b.shape;
    op.check(left[-1] == right[-2], "the inner axes must agree, got ", a, " and ", b);
    for (int axis = -std::max(left.rank(), right.rank()); axis < -2; ++axis) {
      const Size one = -axis <= left.rank() ? left[axis] : Size(1),
                 other = -axis <= right.rank() ? right[axis] : Size(1);
      op.check(one == other || one == 1 || other == 1, "the batches must broadcast, got ", a,
               " and ", b);
      product = product + Shape{one == 1 ? other : one};
    }
    result = product;
    if (a.rank() > 1 || b.rank() == 1) result = result + Shape{left[-2]};
    if (b.rank() > 1 || a.rank() == 1) result = result + Shape{right[-1]};
    product = product + Shape{left[-2], right[-1]};
  }

  void check_sum(const Op& op, std::string_view what, const Shape& summed) const {
    const Shape matrix = summed.rank() == 1 ? Shape{1} + summed : summed;
    op.check(
        matrix.rank() > 1 && matrix.broadcasts_to(product) && matrix.from(-2) == product.from(-2),
        what, " must be ", product, " but for axes of the batch to sum over, got ", summed);
  }

  Shape left;
  Shape right;
  Shape product;
  Shape result;  // Without the axis that a single vector was given.
};

// A GPU has no product of integers. Doubles hold every sum that does not overflow far.
Tensor summed_product(const Tensor& left, const Tensor& right, const Shape& shape) {
  if (left.is_floating_point()) return left.matmul(right).sum_to_size(plain(shape));
  const auto exact = [](const Tensor& x) { return x.new_empty(x.sizes(), at::kDouble).copy_(x); };
  return summed_product(exact(left), exact(right), shape).to(at::kLong);
}

void batched_product(Op& op, In self, In mat2, Ints output_sizes, Out y) {
  const AsMatrices shapes(op, self, mat2);
  const Shape summed = output_sizes.empty() ? shapes.product : Shape(output_sizes);
  shapes.check_sum(op, "output_sizes", summed);
  Op::result(y, self.dtype, output_sizes.empty() ? shapes.result : summed);
  if (op.traces()) return;
  y = summed_product(self->reshape(plain(shapes.left)), mat2->reshape(plain(shapes.right)), summed);
}

void batched_product_grad(Op& op, In grad, In mat1, In mat2, Sizes size, Out dx) {
  const AsMatrices shapes(op, mat1, mat2);
  op.check_tensor(grad, {mat1.dtype});
  const bool was_summed = grad.shape != shapes.result;
  if (was_summed) shapes.check_sum(op, "the shape of grad", grad.shape);
  const bool of_left = op.name() == "npu_bmm_v2_mat1_backward";
  Op::result(dx, mat1.dtype, Shape(size));
  op.check(dx.shape == (of_left ? mat1 : mat2).shape, "size must be the shape of ",
           of_left ? mat1 : mat2, ", got ", dx.shape);
  if (op.traces()) return;
  const Tensor whole =
      was_summed ? grad->expand(plain(shapes.product)) : grad->reshape(plain(shapes.product));
  dx = of_left ? summed_product(whole, mat2->reshape(plain(shapes.right)).mT(), shapes.left)
               : summed_product(mat1->reshape(plain(shapes.left)).mT(), whole, shapes.right);
}

constexpr const char* kBatchedGradSignature =
    "(Tensor grad, Tensor mat1, Tensor mat2, SymInt[] size) -> Tensor";

const Operator kBatchedLeftGrad({
    .schema = {"npu_bmm_v2_mat1_backward", kBatchedGradSignature},
    .summary = "The gradient of one factor of `npu_bmmV2`, whose shape is `size`.",
    .examples = "half(2, n, 3), half(2, n, 4), half(4, 3), [2, n, 4]",
    .body = batched_product_grad,
});

const Operator kBatchedRightGrad(kBatchedLeftGrad,
                                 {"npu_bmm_v2_mat2_backward", kBatchedGradSignature},
                                 "half(2, n, 3), half(2, n, 4), half(4, 3), [4, 3]");

Tensors batched_product_gradients(const Saved& s) {
  return {kBatchedLeftGrad({s.grad(), s["self"], s["mat2"], s.shape("self")})[0],
          kBatchedRightGrad({s.grad(), s["self"], s["mat2"], s.shape("mat2")})[0]};
}

}  // namespace

const Operator kBatchedProduct({
    .schema = "npu_bmmV2(Tensor self, Tensor mat2, int[] output_sizes) -> Tensor",
    .summary = "`torch.matmul`, summed to `output_sizes` unless that is empty. Two vectors give "
               "the shape `[1, 1]`.",
    .examples = "half(2, n, 4), half(4, 3), [n, 3]",
    .body = batched_product,
    .gradient = {.inputs = "self mat2", .saves = "self mat2", .formula = batched_product_gradients},
    .deprecated = "torch.bmm and torch.view",
});

}  // namespace anynpu::backend::matmul
