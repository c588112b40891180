#pragma once

#include "torch/npu_ops/matmul/layer.h"

// Products of narrow floats. Neither engine multiplies these, so each side is expanded to floats
// that hold its values exactly, and the sums are float32.
namespace anynpu::backend::matmul {

// What a tensor's elements are: the dtype that the argument of this name gives, or else its own.
DType check_real_dtype(const Op& op, In tensor, std::string_view argument);

// For a tensor that can only be what it seems.
inline void check_own_dtype(const Op& op, In tensor, std::string_view argument) {
  if (tensor.present())
    op.check_dtype(argument, check_real_dtype(op, tensor, argument), {tensor.dtype});
}

// One side of a product: matrices of codes, and their scales.
class Coded {
 public:
  enum class Side : uint8_t { kLeft, kRight };

  // Float4 values are packed along the axis that is contiguous in memory: two in a byte, or eight
  // in a float32.
  Coded(Op& op, Side side, In codes, DType dtype);

  DType dtype() const { return dtype_; }
  const Shape& shape() const { return shape_; }  // Counting each float4.
  Size depth() const { return shape_[k_axis()]; }
  Size breadth() const { return shape_[other_axis()]; }  // M or N.
  bool has_blocks() const { return scale_.present() && !is_outer_; }

  // Takes any of these, with or without the matrices' leading axes:
  // - MX scales, as the quantisers give them, or without their axis of pairs;
  // - one float, or one for each of M or N;
  // - a matrix of floats, for blocks of `across` x `deep`. 0 stands for what the shapes imply.
  void set_scale(Op& op, In scale, DType dtype, int64_t across = 0, int64_t deep = 0);
  // MX scales for blocks that start anew with each of these groups along K.
  void set_grouped_scale(const Op& op, In scale, Size groups);
  // Ascend wants a matrix and its blocks' scales to be transposed alike.
  void limit_layout(Op& op) const;

  // The values, times the scales that vary along K. bfloat16 is exact if fits_bfloat16().
  Tensor expand(Op& op, DType dtype, const Tensor& group_ends = {}) const;
  bool fits_bfloat16() const { return !has_blocks() || is_mx_; }
  // The other scales as float32, which broadcast to the product. May be undefined.
  Tensor outer_scale() const;

 private:
  int64_t k_axis() const { return side_ == Side::kLeft ? -1 : -2; }
  int64_t other_axis() const { return side_ == Side::kLeft ? -2 : -1; }
  Shape oriented(Size across, Size deep) const;
  Tensor block_scales() const;

  Side side_;
  Arg codes_;
  DType dtype_;
  bool transposed_;
  Shape shape_;
  Arg scale_;
  bool is_mx_ = false;
  bool is_paired_ = false;
  bool is_outer_ = false;
  Size across_ = 1;  // A block's size along M or N, and along K.
  Size deep_ = 1;
};

void check_depths(const Op& op, const Coded& left, const Coded& right);

// left @ right + bias, in `result` or else in float32. Leading axes broadcast.
Tensor multiply_coded(Op& op, const Coded& left, const Coded& right, const Tensor& bias = {},
                      DType result = kFloat32);

// The three sizes [M, N, K] of `group_sizes`, or zeros.
std::array<int64_t, 3> check_group_sizes(const Op& op, Ints sizes);

}  // namespace anynpu::backend::matmul
