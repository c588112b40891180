#include <algorithm>
#include <numeric>

#include "torch/npu_ops/core/out_form.h"

namespace anynpu::backend::cast {
namespace {

// The axes from 0 up, checked to be each of `rank` once.
c10::DimVector permutation(const Op& op, Ints perm, size_t rank) {
  c10::DimVector axes(perm.begin(), perm.end()), sorted(rank);
  for (int64_t& axis : axes) axis += axis < 0 ? static_cast<int64_t>(rank) : 0;
  std::iota(sorted.begin(), sorted.end(), 0);
  op.check(std::ranges::is_permutation(axes, sorted), "perm must name each of ", rank,
           " axes once, got ", c10::IntArrayRef(perm.data(), perm.size()));
  return axes;
}

c10::SymDimVector symbolic(const Op& op, Sizes shape) {
  c10::SymDimVector sizes;
  for (const Size size : shape) sizes.push_back(op.sym(size));
  return sizes;
}

Tensor permuted_copy(const Tensor& tensor, c10::IntArrayRef axes) {
  return tensor.permute(axes).clone(c10::MemoryFormat::Contiguous);
}

void transpose(Op& op, In self, Ints perm, Sizes shape, bool transpose_first, Out y) {
  const c10::DimVector axes = permutation(op, perm, transpose_first ? self.rank() : shape.size());
  y = transpose_first ? permuted_copy(*self, axes).view_symint(symbolic(op, shape))
                      : permuted_copy(self->reshape_symint(symbolic(op, shape)), axes);
}

void transpose_grad(Op& op, In grad, Ints perm, Sizes shape, bool transpose_first, Out dx) {
  const c10::DimVector axes = permutation(op, perm, transpose_first ? grad.rank() : shape.size());
  c10::DimVector inverse(axes.size());
  c10::SymDimVector permuted;
  for (size_t i = 0; i < axes.size(); ++i) {
    inverse[axes[i]] = static_cast<int64_t>(i);
    if (!transpose_first) permuted.push_back(op.sym(shape[axes[i]]));
  }
  dx = permuted_copy(transpose_first ? *grad : grad->reshape_symint(permuted), inverse)
           .view_symint(symbolic(op, shape));
}

void permute_axes(Op& op, In self, Ints perm, Out y) {
  const c10::DimVector axes = permutation(op, perm, self.rank());
  Shape shape;
  for (const int64_t axis : axes) shape = shape + Shape{self.shape[axis]};
  Op::result(y, self.dtype, shape);
  if (!op.traces()) y = self->permute(axes);
}

constexpr const char* kPermuteArguments = "(Tensor self, int[] perm, bool require_contiguous=True";

}  // namespace

const Operator kPermute({
    .schema = {"npu_transpose", kPermuteArguments, ") -> Tensor"},
    .summary = "A copy of `self.permute(perm)`.",
    .examples = "half(n, 2, 4), [2, 0, 1]",
    .body = permute_axes,
    .hints = "require_contiguous",
    .deprecated = "torch.permute",
});

const Operator kPermuteOut(out_form(kPermute, {"npu_transpose.out", kPermuteArguments, kIntoOut},
                                    "half(n, 4), [1, 0], out=half(4, n)"));

const Operator kTranspose({
    .schema = "npu_confusion_transpose(Tensor self, int[] perm, int[] shape, bool transpose_first) "
              "-> Tensor",
    .summary = "Permutes and reshapes, in either order. Always a new tensor.",
    .examples = "half(n, 2, 4), [0, 2, 1], [-1, 8], True",
    .body = transpose,
    .form = Form::kComposite,
});

const Operator kTransposeGrad({
    .schema = "npu_confusion_transpose_backward(Tensor grad, int[] perm, SymInt[] shape, bool "
              "transpose_first) -> Tensor",
    .summary = "The gradient of `self`. `shape` is the input's, and the flag is the opposite of "
               "the forward call's.",
    .examples = "half(n, 8), [0, 2, 1], [n, 2, 4], False",
    .body = transpose_grad,
    .form = Form::kComposite,
});

}  // namespace anynpu::backend::cast
