#pragma once

#include <array>

#include "ops/quant/kernels.h"
#include "torch/npu_ops/core/op.h"
#include "torch/npu_ops/quant/arithmetic.h"

namespace anynpu::backend::quant {

// Builds one launch of ops::EncodeRows. The results must have been declared.
class RowEncoder {
 public:
  // For rows of `width` values, and codes of 8 bits or int4.
  RowEncoder(Op& op, In x, int64_t width, DType codes, Scaling scaling);

  void normalize(In gamma, In beta, double epsilon);
  void add_residual(In residual, Out sum);

  // Each adds a result. With `row_scales`, the scaled values are then quantised dynamically.
  void encode(In scale, In offset, Out y, Output* row_scales = nullptr);
  void zeros(Out y);
  // Both are a single 0.
  void leave_out(Out y, Out row_scales);

  void launch();

 private:
  void* allocate(Out out);
  ops::EncodeRows::Result& next_result(Out y);

  Op& op_;
  ops::EncodeRows kernel_;
  std::array<uint8_t*, 2> packed_{};  // Where int4 codes go in the end.
};

}  // namespace anynpu::backend::quant
