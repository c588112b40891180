// Rows to indexed places of any tensor.

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>

#include "ops/core/limits.h"
#include "torch/npu_ops/cache/rows.h"
#include "torch/npu_ops/core/indices.h"
#include "torch/npu_ops/core/record.h"

namespace anynpu::backend::cache {
namespace {

// The result is `self` if that is written, and else a copy, which this returns.
Arg target_of(Op& op, In self, bool in_place, Out y) {
  Op::result(y, self.dtype, self.shape);
  if (in_place || !op.traces()) y = in_place ? *self : self->clone(c10::MemoryFormat::Contiguous);
  return y;
}

// Writes `updates` to the slots of the target, whose first `axes` axes number them.
void scatter_rows(Op& op, In target, int64_t axes, const Tensor& slots, In updates) {
  const Tensor rows = updates->reshape({slots.numel(), target.shape.from(axes).numel()});
  copy_rows(op, slots,
            {{op.describe("updates", rows), target, target.shape.before(axes).from(1).numel()}});
}

template <bool kInPlace>
void scatter_nd_update(Op& op, In self, In indices, In updates, Out y) {
  op.check_tensor(indices, kIndices);
  const int64_t axes = indices.rank() > 0 ? int64_t{indices.shape[-1]} : 0;
  op.check(axes >= 1 && axes <= self.rank(),
           "the last axis of indices must address leading axes of self, got ", indices, " and ",
           self);
  op.check_tensor(updates, {self.dtype}, {indices.shape.before(-1) + self.shape.from(axes)});
  if (ops::chip_is(kBeforeA2)) {
    ops::limit_to_dtypes(op, self, {kFloat32, kFloat16, kBool});
  } else {
    ops::limit_to_dtypes(op, self, {kFloat32, kFloat16, kBFloat16, kBool, kInt64, kInt8});
  }
  op.limit(rules::kFusedForm, indices.rank() > 1, "indices should have more than one axis, got ",
           indices);
  const Arg target = target_of(op, self, kInPlace, y);
  if (op.traces()) return;

  const auto along = [&](int64_t axis) {
    return checked_indices(op, indices->select(-1, axis), {.low = -1, .bound = self.shape[axis]},
                           "indices must be -1 or within an axis of size {bound}, got {value}");
  };
  Tensor slots = axes == 1 ? *indices : along(0);
  for (int64_t axis = 1; axis < axes; ++axis)
    slots = slots_in(slots, self.shape[axis], along(axis));
  scatter_rows(op, target, axes, slots, updates);
}

template <bool kInPlace>
void scatter_update(Op& op, In self, In indices, In updates, int64_t axis, Out y) {
  op.check_rank(self, 2, Shape::kMaxRank);
  op.check_rank(updates, self.rank());
  op.check(axis != 0 && axis > -self.rank() && axis < self.rank(),
           "axis must be an axis of self other than the first, got axis ", axis, " and ", self);
  const Size items = updates.shape[0], length = updates.shape[axis];
  op.check_tensor(indices, kIndices, {{items}, {items, 2}});
  op.check_tensor(updates, {self.dtype}, {self.shape.with_size(0, items).with_size(axis, length)});
  op.check(length <= self.shape[axis] && (indices.rank() == 2 || items <= self.shape[0]),
           "updates must fit into self, got ", updates, " and ", self);
  ops::limit_to_dtypes(op, self, {kFloat32, kFloat16, kBFloat16, kInt32, kInt8});
  ops::limit_to_nonempty(op, updates);
  const Arg target = target_of(op, self, kInPlace, y);
  if (op.traces()) return;

  const auto count = [&](int64_t size) {
    return at::arange(size, indices->options().dtype(at::kLong));
  };
  const auto checked = [&](const Tensor& values, Size bound, std::string_view rule) {
    return checked_indices(op, values, {.low = -1, .bound = bound}, rule).view({items, 1, 1});
  };
  const bool pairs = indices.rank() == 2;
  const Tensor item =
      pairs ? checked(indices->select(1, 0), self.shape[0],
                      "indices must name one of the {bound} items of self, got {value}")
            : count(items).view({items, 1, 1});
  const Tensor start = checked(
      pairs ? indices->select(1, 1) : *indices, self.shape[axis] - length + 1,
      "indices must give a start from 0 to below {bound}, so that the updates fit, got {value}");
  const int64_t lines = self.shape.before(axis).from(1).numel();
  const Tensor line = slots_in(item.masked_fill(start < 0, -1), lines, count(lines).unsqueeze(1));
  scatter_rows(op, target, self.shape.before(axis).rank() + 1,
               slots_in(line, self.shape[axis], start + count(length)), updates);
}

}  // namespace

const Operator kScatterNd({
    .schema = "npu_scatter_nd_update(Tensor self, Tensor indices, Tensor updates) -> Tensor",
    .summary = "A copy of `self` with `self[tuple(indices[r])] = updates[r]`. An index of -1 skips "
               "its row.",
    .examples = "half(16, 4), arange(n)[:, None], half(n, 4)\nhalf(16, 3, 4), "
                "torch.stack([arange(n), arange(n) % 3], 1), half(n, 4)",
    .body = scatter_nd_update<false>,
    .base_formats = kAllFamilies,
});

const Operator kScatterNdInPlace({
    .schema =
        "npu_scatter_nd_update_(Tensor(a!) self, Tensor indices, Tensor updates) -> Tensor(a!)",
    .summary = "`npu_scatter_nd_update` in place.",
    .examples = "half(16, 4), arange(n)[:, None], half(n, 4)",
    .body = scatter_nd_update<true>,
    .base_formats = kAllFamilies,
});

const Operator kScatter({
    .schema = "scatter_update(Tensor self, Tensor indices, Tensor updates, int axis) -> Tensor",
    .summary = "A copy of `self` with `updates[b]` in `self[b]` along `axis`, from `indices[b]` "
               "on. 2-D indices are pairs of item and start.",
    .examples = "half(n, 16, 4), arange(n), half(n, 2, 4), 1\nhalf(16, 3, 4), "
                "torch.stack([arange(n), arange(n) % 3], 1), half(n, 3, 2), -1",
    .body = scatter_update<false>,
    .base_formats = k950,
});

const Operator kScatterInPlace({
    .schema =
        "scatter_update_(Tensor(a!) self, Tensor indices, Tensor updates, int axis) -> Tensor(a!)",
    .summary = "`scatter_update` in place.",
    .examples = "half(n, 16, 4), arange(n), half(n, 2, 4), 1",
    .body = scatter_update<true>,
    .base_formats = k950,
});

}  // namespace anynpu::backend::cache
