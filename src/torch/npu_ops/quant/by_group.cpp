// Quantisers that treat each expert's group of rows apart.

#include "torch/npu_ops/quant/by_group.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/constant_pad_nd.h>

#include <algorithm>

#include "torch/npu_ops/core/indices.h"
#include "torch/npu_ops/core/record.h"
#include "torch/npu_ops/quant/arithmetic.h"
#include "torch/npu_ops/quant/options.h"

namespace anynpu::backend::quant {
namespace {

constexpr DTypes kByteFloats = {kFloat8E4M3, kFloat8E5M2, kHiFloat8};

// Returns the number of groups.
Size check_group_ends(const Op& op, In list, DTypes dtypes) {
  op.check_tensor(list, dtypes, {{list.numel()}});
  op.check(list.numel() != 0, list.name, " must not be empty");
  return list.numel();
}

void group_quant(Op& op, In x, In scale, In group_index, In offset, MaybeInt /*dst_dtype*/, Out y) {
  op.check_tensor(x, kFloats);
  op.check_rank(x, 2);
  op.check_tensor(scale, kFloats, {{check_group_ends(op, group_index, kIndices), x.shape[1]}});
  op.check_optional(offset, kFloats, {{1}, {}});
  limit_dtype(op, kFromA2, offset, {scale.dtype});
  const DType dtype = check_code_dtype(op, "dst_dtype", kInt8, {kInt8, kInt4});
  declare_codes(op, y, x.shape, dtype);
  if (op.traces()) return;

  const int64_t rows = x->size(0);
  const Tensor ends = group_ends(op, group_index, GroupListType::kEnds, rows);
  y = without_spare_rows(
      quantize(*x, Scaling::kMultiply, scale->index_select(0, group_of_rows(ends, rows)), *offset,
               dtype),
      ends);
}

void quant_max(Op& op, In x, In scale, std::string_view /*round_mode*/, int64_t /*dst_dtype*/,
               In group_list, Out y, Out peaks) {
  op.check_tensor(x, kFloats);
  op.check_rank(x, 1, Shape::kMaxRank);
  const Size groups = group_list.present() ? check_group_ends(op, group_list, {kInt64}) : Size(1);
  op.check_tensor(scale, {kFloat32}, {{groups}});
  const DType dtype = check_code_dtype(op, "dst_dtype", kFloat8E5M2, kByteFloats);
  check_byte_rounding(op, dtype);
  declare_codes(op, y, x.shape, dtype);
  Op::result(peaks, x.dtype, {groups});
  if (op.traces()) return;

  const int64_t rows = x->size(0);
  const Tensor matrix = x->reshape({rows, x.shape.from(1).numel()});
  const Tensor row_groups =
      group_list.present()
          ? group_of_rows(group_ends(op, group_list, GroupListType::kEnds, rows), rows)
          : x->new_zeros({rows}, at::kLong);
  y = convert_to_codes(op, matrix.mul(scale->index_select(0, row_groups).unsqueeze(1)), dtype);
  peaks = peaks_of_groups(matrix, row_groups, groups);
}

// Blocks start anew with each group. Those of group g, which begins at row r, begin at
// r / height + g.
Tensor strips_of_rows(const Tensor& ends, int64_t rows, int64_t height) {
  const Tensor groups = group_of_rows(ends, rows).to(at::kLong);
  const Tensor begins = at::constant_pad_nd(ends, {1, 0}).index_select(0, groups);
  const Tensor within = at::arange(rows, groups.options()).sub_(begins).div_(height, "floor");
  return within.add_(begins.div(height, "floor")).add_(groups);
}

void grouped_block_quant(Op& op, In x, In group_list, std::string_view /*round_mode*/,
                         int64_t /*dst_type*/, int64_t height, int64_t width,
                         double /*dst_type_max*/, Out y, Out scale) {
  op.check_tensor(x, kFloats);
  op.check_rank(x, 2, 3);
  limit_dtype(op, kAllFamilies, x, kHalves);
  const Size groups = check_group_ends(op, group_list, {kInt32});
  const DType dtype = check_code_dtype(op, "dst_type", kFloat8E5M2, kByteFloats);
  check_byte_rounding(op, dtype);
  const float target = check_target(op, dtype);
  op.check_between("row_block_size", height, 1, INT32_MAX);
  op.check_between("col_block_size", width, 1, INT32_MAX);
  limit_form(op, kAllFamilies,
             (height == 1 || height == 128 || height == 256 || height == 512) && width % 64 == 0 &&
                 width <= 256,
             "blocks should be 1, 128, 256 or 512 by 64, 128, 192 or 256, got ", height, " x ",
             width);
  const Size rows = x.shape[-2], columns = x.shape[-1], across = (columns + (width - 1)) / width;
  declare_codes(op, y, x.shape, dtype);
  Op::result(scale, kFloat32, x.shape.before(-2) + Shape{(rows / height) + groups, across});
  if (op.traces()) return;

  const Tensor ends = group_ends(op, group_list, GroupListType::kEnds, rows);
  scale = x->new_zeros(plain(scale.shape), at::kFloat);
  if (x.shape.empty()) return;
  const int64_t run = std::min<int64_t>(width, columns);
  const Tensor blocks =
      at::constant_pad_nd(*x, {0, (across * run) - columns}).unflatten(-1, {across, run});
  const Tensor row_peaks = blocks.abs().amax(-1).to(at::kFloat);
  const Tensor strips = strips_of_rows(ends, rows, height);
  scale->scatter_reduce_(-2, strips.unsqueeze(1).expand_as(row_peaks), row_peaks, "amax")
      .div_(scale->new_full({1}, target));
  const Tensor scaled = blocks.div(scale->index_select(-2, strips).unsqueeze(-1));
  y = convert_to_codes(op, scaled.flatten(-2).narrow(-1, 0, int64_t{columns}), dtype);
}

}  // namespace

Tensor peaks_of_groups(const Tensor& matrix, const Tensor& row_groups, int64_t groups) {
  Tensor peaks = matrix.new_zeros({groups}, at::kFloat);
  if (matrix.numel() == 0) return peaks;
  return peaks.scatter_reduce_(0, row_groups.to(at::kLong), matrix.abs().amax(1).to(at::kFloat),
                               "amax");
}

const Operator kGroupQuant({
    .schema = "npu_group_quant(Tensor x, Tensor scale, Tensor group_index, *, Tensor? offset=None, "
              "ScalarType? dst_dtype=None) -> Tensor",
    .summary = "`x * scale + offset` as int8 or packed int4, with a row of `scale` for each of the "
               "cumulative ends in `group_index`.",
    .examples = "half(n, 16), full(2, 16) * 9, tensor([n // 2, n]), offset=full(1)",
    .body = group_quant,
    .chips = kFromA2,
    .base_formats = kAllFamilies,
});

const Operator kQuantMax({
    .schema = "npu_quant_max(Tensor x, Tensor scale, *, str round_mode='rint', int dst_dtype=291, "
              "Tensor? group_list=None) -> (Tensor, Tensor)",
    .summary =
        "`x * scale` as float8 or HiFloat8, and the largest size in `x`; both for each group "
        "of the first axis if `group_list` has their cumulative ends.",
    .examples = "half(n, 16), full(2), group_list=tensor([n // 2, n])",
    .body = quant_max,
    .chips = k950,
    .base_formats = kAllFamilies,
});

const Operator kGroupedBlockQuant({
    .schema = "npu_grouped_dynamic_block_quant(Tensor x, Tensor group_list, *, float "
              "min_scale=0.0, str round_mode='rint', int dst_type=291, int row_block_size=1, int "
              "col_block_size=128, int group_list_type=0, float dst_type_max=0.0) -> (Tensor, "
              "Tensor)",
    .summary = "`npu_dynamic_block_quant`, with blocks that start anew at each cumulative end. The "
               "scales of group `g`, which begins at row `r`, begin at `r // row_block_size + g`.",
    .examples = "half(n, 160), tensor([n // 2, n]).int(), row_block_size=128",
    .body = grouped_block_quant,
    .chips = k950,
    .unsupported = "min_scale group_list_type",
    .base_formats = kAllFamilies,
});

}  // namespace anynpu::backend::quant
