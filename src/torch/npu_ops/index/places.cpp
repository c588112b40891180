// Values at the places that indices name.

#include <ATen/ops/arange.h>
#include <ATen/ops/where.h>

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "ops/core/limits.h"
#include "torch/npu_ops/core/indices.h"
#include "torch/npu_ops/core/record.h"

namespace anynpu::backend::index {
namespace {

constexpr DTypes kPlacedValues = {kFloat32, kFloat16, kBFloat16, kInt8, kInt32, kInt64};

int check_axis_of(const Op& op, std::string_view argument, int64_t axis, int rank) {
  op.check_between(argument, axis, -rank, rank - 1);
  return static_cast<int>(axis < 0 ? axis + rank : axis);
}

Tensor places_below(Op& op, In indices, int64_t bound) {
  return checked_indices(op, *indices, {.bound = bound},
                         "indices must stay from 0 to below {bound}, got {value}");
}

DType one_hot_dtype(const Op& op, const at::Scalar& on, const at::Scalar& off) {
  for (const at::Scalar& value : {on, off}) {
    op.check(!value.isComplex() && !(std::abs(value.toDouble()) > FLT_MAX),
             "on_value and off_value must be within the range of float32");
  }
  if (!ops::chip_is(k950)) return kFloat32;
  op.check(on.type() == off.type(), "on_value and off_value must have the same dtype, but got ",
           on.type(), " and ", off.type());
  return on.isFloatingPoint() ? kFloat32 : to_dtype(on.type());
}

void mark_classes(Op& op, In self, int64_t num_classes, int64_t depth, const at::Scalar& on,
                  const at::Scalar& off, Out y) {
  const bool is_950 = ops::chip_is(k950);
  op.check_tensor(self, {kInt32, kInt64, kUInt8, kInt8, kInt16, kFloat32, kFloat16, kBFloat16});
  op.check_between("num_classes, which is an axis,", num_classes, -1, self.rank());
  const int64_t axis = num_classes < 0 ? self.rank() : num_classes;
  op.unsupported("num_classes", axis != self.rank() && !is_950,
                 "before the 950, unless it names the last axis");
  op.check_between("depth", depth, is_950 ? -1 : 0, INT32_MAX);
  Size classes = depth;
  if (depth < 0) {
    op.check(!self.shape.empty(), "depth cannot be inferred from the empty ", self);
    classes =
        op.traces()
            ? op.unknown(self, /*is_size=*/true)
            : Size(std::clamp<int64_t>(op.read(self->max().to(at::kLong)).front(), 0, INT32_MAX) +
                   1);
  }
  Op::result(y, one_hot_dtype(op, on, off),
             self.shape.before(axis) + Shape{classes} + self.shape.from(axis));
  if (op.traces() || y.shape.empty()) return;
  y = self->new_full(plain(y.shape), off, to_scalar_type(y.dtype));
  const Tensor all = at::arange(int64_t{classes}, self->options().dtype(at::kLong));
  y->masked_fill_(self->to(at::kLong).unsqueeze(-1).eq(all).movedim(-1, axis), on);
}

// One index and one value for each line of `shape` along `axis`.
void check_lines(const Op& op, const Shape& shape, int axis, bool keepdim, In indices, In values) {
  op.check(shape[axis] > 0, "axis ", axis, " must not be empty, got shape ", shape);
  const Shape lines =
      keepdim ? shape.with_size(axis, 1) : shape.before(axis) + shape.from(axis + 1);
  op.check_tensor(indices, kIndices, {lines});
  op.check_tensor(values, kPlacedValues, {lines});
}

void put_in_lines(Op& op, const Tensor& target, int axis, In indices, In values) {
  std::vector<int64_t> lines = target.sizes().vec();
  lines[axis] = 1;
  target.scatter_(axis, places_below(op, indices, target.size(axis)).view(lines),
                  values->reshape(lines));
}

void scatter_lines(Op& op, In self, In indices, In updates, int64_t dim, Out y) {
  const int axis = check_axis_of(op, "dim", dim, self.rank());
  check_lines(op, self.shape, axis, /*keepdim=*/false, indices, updates);
  op.check_tensor(updates, {self.dtype});
  Op::result(y, self.dtype, self.shape);
  if (op.traces()) return;
  y = self->clone(c10::MemoryFormat::Contiguous);
  put_in_lines(op, *y, axis, indices, updates);
}

void extreme_grad(Op& op, In grad, int64_t dim, In indices, Sizes sizes, bool keepdim, Out dx) {
  Op::result(dx, grad.dtype, Shape(sizes));
  const int axis = check_axis_of(op, "dim", dim, dx.rank());
  check_lines(op, dx.shape, axis, keepdim, indices, grad);
  if (op.traces()) return;
  dx = grad->new_zeros(plain(dx.shape));
  put_in_lines(op, *dx, axis, indices, grad);
}

void gather_grad(Op& op, In grad, Sizes self_size, int64_t dim, In index, bool sparse, Out dx) {
  op.unsupported("sparse_grad", sparse);
  op.check_tensor(grad, kPlacedValues);
  op.check_tensor(index, kIndices, {grad.shape});
  Op::result(dx, grad.dtype, Shape(self_size));
  op.check_rank(grad, dx.rank());
  const int axis = check_axis_of(op, "dim", dim, dx.rank());
  for (int i = 0; i < dx.rank(); ++i) {
    op.check(i == axis ? dx.shape[i] > 0 || index.shape.empty() : index.shape[i] <= dx.shape[i],
             index, " must fit into self_size, got ", dx.shape);
  }
  if (op.traces()) return;
  dx = grad->new_zeros(plain(dx.shape))
           .scatter_add_(axis, places_below(op, index, dx.shape[axis]), *grad);
}

void fill_ranges(Op& op, In self, In start, In end, In value, int64_t axis, Out y) {
  op.check_tensor(self, {kFloat32, kFloat16, kInt32, kInt8});
  op.check_rank(self, 1, 3);
  op.check_tensor(start, {kInt32});
  op.check_rank(start, 2);
  op.check_tensor(end, {kInt32}, {start.shape});
  op.check_tensor(value, {self.dtype}, {{start.shape[0]}});
  axis = check_axis_of(op, "axis", axis, self.rank());
  const bool by_item = axis > 0 && axis == self.rank() - 1;
  op.check(!by_item || start.shape[1] <= self.shape[0],
           "start must have at most a column for each item of ", self, ", got ", start);
  Op::result(y, self.dtype, self.shape);
  if (op.traces()) return;

  const int64_t length = self.shape[axis];
  const auto bounds = [&](In given) {
    return checked_indices(op, *given, {.bound = length + 1},
                           "start and end must stay from 0 to below {bound}, got {value}")
        .unsqueeze(-1);
  };
  const Tensor low = bounds(start), high = bounds(end), places = at::arange(length, low.options());
  y = self->clone(c10::MemoryFormat::Contiguous);
  Tensor lines = by_item ? y->narrow(0, 0, start.shape[1]) : y->movedim(axis, -1);
  for (int64_t i = 0; i < value.numel(); ++i) {
    Tensor inside = places.ge(low[i]).logical_and_(places.lt(high[i]));
    if (!by_item) inside = inside.any(0);
    if (inside.dim() == 2 && self.rank() == 3) inside = inside.unsqueeze(1);
    lines.copy_(at::where(inside, (*value)[i], lines));
  }
}

constexpr const char* kExtremeGradSignature =
    "(Tensor grad, int dim, Tensor indices, SymInt[] sizes, bool keepdim) -> Tensor";

}  // namespace

const Operator kOneHot({
    .schema = "npu_one_hot(Tensor self, int num_classes=-1, int depth=1, Scalar on_value=1, Scalar "
              "off_value=0) -> Tensor",
    .summary = "`on_value` at each index, along a new axis of size `depth` whose place is "
               "`num_classes`. An index out of range marks nothing. The result is float32; the 950 "
               "takes the dtype of the values, and infers a `depth` of -1.",
    .examples = "data(ints(4, n)), -1, 4",
    .body = mark_classes,
    .deprecated = "",
});

const Operator kScatterLines({
    .schema = "npu_scatter(Tensor self, Tensor indices, Tensor updates, int dim) -> Tensor",
    .summary = "Replaces one element of each line along `dim`. `indices` and `updates` lack that "
               "axis.",
    .examples = "half(n, 4), ints(4, n), half(n), 1",
    .body = scatter_lines,
});

const Operator kMaxGrad({
    .schema = {"npu_max_backward", kExtremeGradSignature},
    .summary = "The gradient of `self`, whose shape is `sizes`.",
    .examples = "half(n), 1, ints(4, n), [n, 4], False",
    .body = extreme_grad,
});

const Operator kMinGrad(kMaxGrad, {"npu_min_backward", kExtremeGradSignature});

const Operator kGatherGrad({
    .schema = "npu_gather_backward(Tensor grad, SymInt[] self_size, int dim, Tensor index, bool "
              "sparse_grad) -> Tensor",
    .summary = "The gradient of the input of `torch.gather`. `sparse_grad` must be False.",
    .examples = "half(n, 1), [n, 4], 1, ints(4, n, 1).long(), False",
    .body = gather_grad,
});

const Operator kMaskedFillRange({
    .schema = "npu_masked_fill_range(Tensor self, Tensor start, Tensor end, Tensor value, int "
              "axis=-1) -> Tensor",
    .summary = "For each `i` in turn, puts `value[i]` in the ranges `start[i, j]:end[i, j]` of "
               "`axis`. If that is the last of several axes, range `j` concerns only `self[j]`.",
    .examples = "half(n, 8), ints(4, 2, n), ints(4, 2, n) + 4, half(2)",
    .body = fill_ranges,
});

}  // namespace anynpu::backend::index
