// Rows to indexed places of any tensor.

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>

#include "ops/core/limits.h"
#include "torch/npu_ops/cache/rows.h"
#include "torch/npu_ops/core/copies.h"
#include "torch/npu_ops/core/indices.h"
#include "torch/npu_ops/core/record.h"
#include "torch/npu_ops/quant/arithmetic.h"
#include "torch/npu_ops/quant/options.h"

namespace anynpu::backend::cache {
namespace {

// The result is `self` if that is written, and else a copy, which this returns.
Arg target_of(Op& op, In self, bool in_place, Out y) {
  if (!in_place) return copy_into(op, self, y);
  y = *self;
  return self;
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

// All but the dtypes of `self` and `updates`.
void check_update(const Op& op, In self, In indices, In updates, int64_t axis) {
  op.check_rank(self, 2, Shape::kMaxRank);
  op.check_rank(updates, self.rank());
  op.check(axis != 0 && axis > -self.rank() && axis < self.rank(),
           "axis must be an axis of self other than the first, got axis ", axis, " and ", self);
  const Size items = updates.shape[0], length = updates.shape[axis];
  op.check_tensor(indices, kIndices, {{items}, {items, 2}});
  op.check_shape(updates, self.shape.with_size(0, items).with_size(axis, length));
  op.check(length <= self.shape[axis] && (indices.rank() == 2 || items <= self.shape[0]),
           "updates must fit into self, got ", updates, " and ", self);
  ops::limit_to_nonempty(op, updates);
}

// A start of -1 skips its item.
void write_update(Op& op, In self, const Tensor& indices, In updates, int64_t axis) {
  const Size items = updates.shape[0], length = updates.shape[axis];
  const auto count = [&](int64_t size) {
    return at::arange(size, indices.options().dtype(at::kLong));
  };
  const auto checked = [&](const Tensor& values, Size bound, std::string_view rule) {
    return checked_indices(op, values, {.low = -1, .bound = bound}, rule).view({items, 1, 1});
  };
  const bool pairs = indices.dim() == 2;
  const Tensor item =
      pairs ? checked(indices.select(1, 0), self.shape[0],
                      "indices must name one of the {bound} items of self, got {value}")
            : count(items).view({items, 1, 1});
  const Tensor start = checked(
      pairs ? indices.select(1, 1) : indices, self.shape[axis] - length + 1,
      "indices must give a start from 0 to below {bound}, so that the updates fit, got {value}");
  const int64_t lines = self.shape.before(axis).from(1).numel();
  const Tensor line = slots_in(item.masked_fill(start < 0, -1), lines, count(lines).unsqueeze(1));
  scatter_rows(op, self, self.shape.before(axis).rank() + 1,
               slots_in(line, self.shape[axis], start + count(length)), updates);
}

template <bool kInPlace>
void scatter_update(Op& op, In self, In indices, In updates, int64_t axis, Out y) {
  op.check_tensor(updates, {self.dtype});
  check_update(op, self, indices, updates, axis);
  ops::limit_to_dtypes(op, self, {kFloat32, kFloat16, kBFloat16, kInt32, kInt8});
  const Arg target = target_of(op, self, kInPlace, y);
  if (!op.traces()) write_update(op, target, *indices, updates, axis);
}

template <bool kInPlace>
void quant_scatter(Op& op, In self, In indices, In updates, In scales, In zero_points, int64_t axis,
                   int64_t quant_axis, std::string_view reduce, MaybeInt /*dst_type*/,
                   std::string_view rounding, Out y) {
  const DType codes = check_code_dtype(op, "dst_type", kInt8, kByteCodes);
  op.check_tensor(self, {ops::holder_of(codes)});
  op.check_tensor(updates, kHalves);
  check_update(op, self, indices, updates, axis);
  const int64_t last = self.rank() - 1;
  op.check(axis != -1 && axis != last && (quant_axis == -1 || quant_axis == last),
           "quant_axis must be the last axis, and axis another, got ", quant_axis, " and ", axis);
  op.check_tensor(scales, {kFloat32, kBFloat16});
  op.check_optional(zero_points, {kInt32, kBFloat16});
  const Size width = self.shape[-1];
  for (const Arg* each : {&scales, &zero_points}) {
    op.check(!each->present() || each->numel() == width, each->name, " must have ", width,
             " values, got shape ", each->shape);
  }
  op.check_choice("reduce", reduce, {"update"});
  op.check_choice("round_mode", rounding, {codes == kHiFloat8 ? "round" : "rint"});
  op.limit(rules::kFusedForm, op.traces() || width % 32 == 0,
           "the last axis should be a multiple of 32 bytes, got ", self);
  const Arg target = target_of(op, self, kInPlace, y);
  if (op.traces()) return;

  const Tensor values = rescale(*updates, Scaling::kDivide, scales->flatten(),
                                zero_points.present() ? zero_points->flatten() : Tensor());
  write_update(op, target, *indices, op.describe("updates", convert_to_codes(op, values, codes)),
               axis);
}

void scatter_list_in_place(Op& op, InList all, In indices, In updates, In mask,
                           std::string_view reduce, int64_t axis) {
  op.check(!all.empty(), "self must hold at least one tensor");
  const Arg& first = all[0];
  op.check_rank(first, 1, 7);
  op.check_between("axis", axis, -first.rank(), -1);
  const int64_t count = std::ssize(all);
  const auto batch_of = [](In tensor, Size items) {
    return Arg{{.dtype = tensor.dtype, .shape = Shape{items} + tensor.shape, .name = tensor.name}};
  };
  for (const Arg& one : all) op.check_tensor(one, {first.dtype}, {first.shape});
  op.check_tensor(indices, kIndices, {{count}});
  op.check_tensor(updates, {first.dtype});
  check_update(op, batch_of(first, count), indices, updates, axis);
  op.check_optional(mask, {kUInt8}, {{count}});
  op.check_choice("reduce", reduce, {"update"});
  if (op.traces()) return;

  const Tensor starts = mask.present() ? indices->masked_fill(mask->eq(0), -1) : *indices;
  for (int64_t i = 0; i < count; ++i) {
    write_update(op, op.describe("self", all[i]->unsqueeze(0)), starts.narrow(0, i, 1),
                 op.describe("updates", updates->narrow(0, i, 1)), axis);
  }
}

void scatter_list(Op& op, InList all, In indices, In updates, In mask, std::string_view reduce,
                  int64_t axis, OutList results) {
  std::vector<Arg> copies;
  results.resize(all.size());
  copies.reserve(all.size());
  for (size_t i = 0; i < all.size(); ++i) copies.push_back(copy_into(op, all[i], results[i]));
  scatter_list_in_place(op, copies, indices, updates, mask, reduce, axis);
}

constexpr const char* kQuantScatterArguments =
    "Tensor indices, Tensor updates, Tensor quant_scales, Tensor? quant_zero_points=None, int "
    "axis=-2, int quant_axis=-1, str reduce='update', int? dst_type=None, str? round_mode='rint')";
constexpr std::string_view kQuantScatterExample =
    "int8(n, 16, 32), arange(n), half(n, 2, 32), full(32) / 8";
constexpr const char* kScatterListArguments =
    "Tensor indices, Tensor updates, Tensor? mask=None, str reduce='update', int axis=-2)";
constexpr std::string_view kScatterListExample =
    "[half(n, 8, 4), half(n, 8, 4)], arange(2), half(2, n, 1, 4)";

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

const Operator kQuantScatter({
    .schema = {"npu_quant_scatter(Tensor self, ", kQuantScatterArguments, " -> Tensor"},
    .summary = "`scatter_update` of the codes of `updates / quant_scales + quant_zero_points`.",
    .examples = kQuantScatterExample,
    .body = quant_scatter<false>,
    .base_formats = kAllFamilies,
});

const Operator kQuantScatterInPlace({
    .schema = {"npu_quant_scatter_(Tensor(a!) self, ", kQuantScatterArguments, " -> Tensor(a!)"},
    .summary = "`npu_quant_scatter` in place.",
    .examples = kQuantScatterExample,
    .body = quant_scatter<true>,
    .base_formats = kAllFamilies,
});

const Operator kScatterList({
    .schema = {"npu_scatter_list(Tensor[] self, ", kScatterListArguments, " -> Tensor[]"},
    .summary = "Copies of `self`, with `updates[i]` in `self[i]` along the negative `axis`, from "
               "`indices[i]` on, unless `mask[i]` is 0.",
    .examples = kScatterListExample,
    .body = scatter_list,
    .base_formats = kAllFamilies,
});

const Operator kScatterListInPlace({
    .schema = {"npu_scatter_list_(Tensor(a!)[] self, ", kScatterListArguments, " -> ()"},
    .summary = "`npu_scatter_list` in place.",
    .examples = kScatterListExample,
    .body = scatter_list_in_place,
    .base_formats = kAllFamilies,
});

}  // namespace anynpu::backend::cache
