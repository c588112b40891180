// Values by their order along an axis.

#include "torch/npu_ops/core/out_form.h"

namespace anynpu::backend::index {
namespace {

void check_ordered(const Op& op, In self, int64_t dim) {
  op.check_tensor(self, {kFloat32, kFloat16, kBFloat16, kInt32, kInt64});
  op.check_rank(self, 1, Shape::kMaxRank);
  op.check_between("dim", dim, -self.rank(), self.rank() - 1);
}

void extreme(Op& op, In self, int64_t dim, bool keepdim, Out values, Out indices) {
  check_ordered(op, self, dim);
  op.check(self.shape[dim] > 0, "axis ", dim, " must not be empty, got ", self);
  std::tie(values, indices) =
      op.name() == "npu_max" ? self->max(dim, keepdim) : self->min(dim, keepdim);
  indices = indices->to(at::kInt);
}

void sorted_values(Op& op, In self, int64_t dim, bool descending, Out y) {
  check_ordered(op, self, dim);
  Op::result(y, self.dtype, self.shape);
  if (!op.traces()) y = std::get<0>(self->sort(dim, descending));
}

constexpr const char* kExtremeSignature =
    "(Tensor self, int dim, bool keepdim=False) -> (Tensor values, Tensor indices)";

}  // namespace

const Operator kMax({
    .schema = {"npu_max.dim", kExtremeSignature},
    .summary = "As `torch.max`, with int32 indices.",
    .examples = "half(n, 4), 1",
    .body = extreme,
    .form = Form::kComposite,
});

const Operator kMin({
    .schema = {"npu_min.dim", kExtremeSignature},
    .summary = "As `torch.min`, with int32 indices.",
    .examples = "half(n, 4), 1",
    .body = extreme,
    .form = Form::kComposite,
    .deprecated = "torch.min",
});

const Operator kSort({
    .schema = "npu_sort_v2(Tensor self, int dim=-1, bool descending=False) -> Tensor",
    .summary = "The values of `torch.sort`.",
    .examples = "half(n, 4)",
    .body = sorted_values,
    .deprecated = "torch.sort",
});

const Operator kSortOut(
    out_form(kSort, {"npu_sort_v2.out(Tensor self, int dim=-1, bool descending=False", kIntoOut},
             "half(n, 4), out=half(n, 4)"));

}  // namespace anynpu::backend::index
