#include "torch/npu_ops/matmul/coded.h"

#include <algorithm>

#include "torch/npu_ops/quant/arithmetic.h"
#include "torch/npu_ops/quant/options.h"

namespace anynpu::backend::matmul {
namespace {

using ops::kMxBlock;

Size blocks_of(Size length, Size block) { return (length + block - 1) / block; }

// The size of `count` blocks that cover `length`.
Size implied_block(Size length, Size count) {
  constexpr int64_t kUsual = 128;
  if (count == length || count == 0) return 1;
  if (count > 1 && count == blocks_of(length, kUsual)) return kUsual;
  return max(length / count, 1);
}

}  // namespace

DType check_real_dtype(const Op& op, In tensor, std::string_view argument) {
  const MaybeInt number = op.arguments()[argument].toOptional<int64_t>();
  if (!number) return tensor.dtype;
  const DType dtype = dtype_named(*number);
  op.check(dtype != kUndefined, argument, " must be a dtype that Ascend has, got number ", *number);
  const bool reinterprets = is_narrow_float(dtype) || dtype == kFloat8E8M0;
  op.check(!tensor.present() || dtype == tensor.dtype ||
               (reinterprets && ops::size_of(tensor.dtype) == 1),
           argument, " is ", dtype, ", which a ", tensor.dtype, ' ', tensor.name, " cannot hold");
  return dtype;
}

Coded::Coded(Op& op, Side side, In codes, DType dtype)
    : side_(side),
      codes_(codes),
      dtype_(dtype),
      transposed_(op.stride(codes, -2) == 1 &&
                  (op.stride(codes, -1) != 1 || (codes.shape[-2] == 1 && codes.shape[-1] != 1))),
      shape_(codes.shape) {
  op.check_dtype(codes.name, dtype,
                 {kFloat8E4M3, kFloat8E5M2, kHiFloat8, kFloat4E2M1, kFloat4E1M2});
  limit_narrow_float(op, codes.name, dtype);
  if (!ops::is_float4(dtype)) return;
  const int64_t axis = transposed_ ? -2 : -1;
  shape_ = shape_.with_size(axis, shape_[axis] * (2 * ops::size_of(codes.dtype)));
}

Shape Coded::oriented(Size across, Size deep) const {
  return side_ == Side::kLeft ? Shape{across, deep} : Shape{deep, across};
}

void Coded::set_scale(Op& op, In scale, DType dtype, int64_t across, int64_t deep) {
  if (!scale.present()) return;
  scale_ = scale;
  const Shape batch = shape_.before(-2);
  if (dtype == kFloat8E8M0) {
    op.check(across <= 1 && (deep == 0 || deep == kMxBlock),
             "with MX scales, group_sizes must be [1, 1, 32], or have zeros in their place");
    const Shape paired = oriented(breadth(), blocks_of(depth(), 2 * kMxBlock)) + Shape{2};
    const Shape single = oriented(breadth(), blocks_of(depth(), kMxBlock));
    op.check_tensor(scale, {scale.dtype}, {batch + paired, paired, batch + single});
    is_mx_ = true;
    is_paired_ = scale.rank() > shape_.rank() || scale.shape == paired;
    deep_ = kMxBlock;
    return;
  }
  op.check_dtype(scale.name, dtype, {kFloat32, kBFloat16, kInt64});
  is_outer_ = scale.rank() < shape_.rank();
  if (is_outer_) {
    op.check(across <= 1 && deep == 0, "group_sizes is for scales of blocks, got ", scale);
    return op.check_tensor(scale, {dtype},
                           {{1}, {breadth()}, batch + Shape{breadth()}, batch + Shape{1}});
  }
  across_ = across != 0 ? Size(across) : implied_block(breadth(), scale.shape[other_axis()]);
  deep_ = deep != 0 ? Size(deep) : implied_block(depth(), scale.shape[k_axis()]);
  op.check_shape(scale, batch + oriented(blocks_of(breadth(), across_), blocks_of(depth(), deep_)));
}

void Coded::set_grouped_scale(const Op& op, In scale, Size groups) {
  op.check_shape(scale, oriented(breadth(), depth() / (2 * kMxBlock) + groups) + Shape{2});
  op.unsupported(codes_.name, ops::is_float4(dtype_) && transposed_ != (side_ == Side::kLeft),
                 "as float4 that is packed along K, with groups along K");
  scale_ = scale;
  is_mx_ = is_paired_ = true;
  deep_ = kMxBlock;
}

void Coded::limit_layout(Op& op) const {
  if (!has_blocks()) return;
  const auto is_transposed = [&](In tensor, int64_t axis) {
    return op.stride(tensor, axis + 1) == op.stride(tensor, axis) * tensor.shape[axis];
  };
  const auto is_single = [](In tensor, int64_t axis) {
    return tensor.shape[axis] == 1 && tensor.shape[axis + 1] == 1;
  };
  const int64_t axis = is_paired_ ? -3 : -2;
  op.limit(rules::kScaleLayout,
           is_single(codes_, -2) || is_single(scale_, axis) || codes_.shape.empty() ||
               is_transposed(codes_, -2) == is_transposed(scale_, axis),
           "Input ", codes_.name, " tensor and ", scale_.name,
           " tensor's transpose are not same, please check input");
}

// As [..., blocks down, blocks across].
Tensor Coded::block_scales() const {
  if (!is_mx_) return read_scale(*scale_).scale;
  Tensor bytes = as_bytes(*scale_);
  if (!is_paired_) return bytes;
  return side_ == Side::kLeft ? bytes.flatten(-2) : bytes.mT().flatten(-3, -2);
}

Tensor Coded::expand(Op& op, DType dtype, const Tensor& group_ends) const {
  // The kernel goes through memory in order, and its groups are groups of rows.
  const bool turned = group_ends.defined() ? side_ == Side::kLeft : transposed_;
  const auto turn = [&](const Tensor& matrices) { return turned ? matrices.mT() : matrices; };
  const Shape batch = shape_.before(-2);
  const int64_t rows = shape_[turned ? -1 : -2], columns = shape_[turned ? -2 : -1];
  ops::Tensor values;
  op.output(values, dtype, batch + Shape{rows, columns});
  if (values.shape.empty()) return turn(op.made(values));

  const Tensor codes = ops::size_of(codes_.dtype) == 1 ? as_bytes(*codes_) : *codes_;
  ops::Dequantize kernel{.blocks = {batch.numel(), rows, columns, rows, columns, 1, 1},
                         .codec = ops::Codec::of(dtype_),
                         .codes = op.dense(codes_.name, turn(codes)).as<uint8_t>(),
                         .dtype = dtype,
                         .y = values.data};
  if (has_blocks()) {
    const Tensor scales = turn(block_scales());
    const bool deep_rows = turned == (side_ == Side::kLeft);
    kernel.blocks.height = deep_rows ? deep_ : across_;
    kernel.blocks.width = deep_rows ? across_ : deep_;
    kernel.blocks.strips = scales.size(-2);
    kernel.blocks.across = scales.size(-1);
    const ops::Tensor dense = op.dense(
        scale_.name, scales.expand(plain(batch + Shape{scales.size(-2), scales.size(-1)})));
    if (is_mx_) {
      kernel.mx_scales = dense.as<uint8_t>();
    } else {
      kernel.scales = dense.as<float>();
    }
  }
  if (has_blocks() && group_ends.defined()) {
    kernel.blocks.groups = group_ends.numel();
    kernel.blocks.group_ends = op.dense("group_list", group_ends).as<int32_t>();
  }
  op.launch(kernel);
  return turn(op.made(values));
}

Tensor Coded::outer_scale() const {
  return is_outer_ ? read_scale(*scale_).scale.unsqueeze(k_axis()) : Tensor();
}

void check_depths(const Op& op, const Coded& left, const Coded& right) {
  op.check(left.depth() == right.depth(), "the matrices must be [M, K] and [K, N], got ",
           left.shape(), " and ", right.shape(), " values");
}

Tensor multiply_coded(Op& op, const Coded& left, const Coded& right, const Tensor& bias,
                      DType result) {
  const bool one_weight = right.shape().rank() == 2;
  const DType wide = !op.on_host() && one_weight && left.fits_bfloat16() && right.fits_bfloat16()
                         ? kBFloat16
                         : kFloat32;
  const Tensor x = left.expand(op, wide), weight = right.expand(op, wide);
  const std::array outer{right.outer_scale(), left.outer_scale()};
  const bool is_final = !outer[0].defined() && !outer[1].defined() && !bias.defined();
  Tensor y = one_weight ? Layer{weight}.apply(x, is_final && result == wide ? result : kFloat32)
                        : x.matmul(weight);
  for (const Tensor& scale : outer) {
    if (scale.defined()) y.mul_(scale);
  }
  return bias.defined() ? y.add_(bias) : y;
}

std::array<int64_t, 3> check_group_sizes(const Op& op, Ints sizes) {
  if (sizes.empty()) return {};
  op.check(sizes.size() == 3, "group_sizes must hold three sizes, got ", sizes.size());
  for (const int64_t size : sizes) op.check_between("each of group_sizes", size, 0, UINT16_MAX);
  return {sizes[0], sizes[1], sizes[2]};
}

}  // namespace anynpu::backend::matmul
