#pragma once

#include <string_view>

#include "torch/npu_ops/core/op.h"

namespace anynpu::backend::collective {

// One rank's `x1 @ x2 + bias` inside an operator with a collective: of floats, of floats by a
// quantised weight, or of two quantised matrices. It finds its arguments by name.
class LocalProduct {
 public:
  // The operators differ in what they call these three.
  struct Names {
    std::string_view x1, x1_scale, x2_scale;
  };

  // Checks all but the dtype of the result. `x1` may have up to `most_axes` axes.
  LocalProduct(Op& op, const Names& names, int most_axes);

  const Arg& x1() const { return x1_; }
  const Arg& x1_scale() const { return x1_scale_; }
  const Arg& x2_scale() const { return x2_scale_; }
  Size columns() const { return x2_.shape[1]; }
  bool has_quantized_input() const { return !is_float(x1_.dtype); }

  // `argument` names the dtype of the result. Quantised input has `fallback` without it.
  DType check_result(std::string_view argument, DType fallback) const;

  // For [M, K] rows of x1 and their scales.
  Tensor of(const Tensor& rows, const Tensor& scales, DType result) const;

 private:
  void check_floats() const;
  void check_quantized() const;
  // The 950's types. The operator that multiplies them checks their scales.
  bool has_small_floats() const;

  const Op& op_;
  Names names_;
  Arg x1_, x2_, bias_, x1_scale_, x2_scale_, antiquant_scale_, antiquant_offset_;
};

}  // namespace anynpu::backend::collective
