#pragma once

#include <array>
#include <optional>
#include <vector>

#include "torch/npu_ops/matmul/coded.h"
#include "torch/npu_ops/matmul/grouped.h"

namespace anynpu::backend::matmul {

// A grouped product of one x, with one result, whose weights are quantised:
//
//   x               weights         result
//   narrow floats   narrow floats   (x * x_scale) @ (weight * scale) + bias
//   16-bit floats   narrow floats   x @ (weight * scale) + bias
//   int8 or int4    the same        (x @ (weight * scale)) * x_scale
//   int8            int4            ((x - 8) @ (weight * scale) + bias) * x_scale
//
// It is brought to a GroupedProduct of floats or of int8.
class ScaledGroups {
 public:
  struct Given {
    Arg x;
    std::vector<Arg> weights;  // One with an axis of groups, or one for each group.
    Arg x_scale;
    std::vector<Arg> scales;  // One for each weight.
    std::vector<Arg> biases;  // Likewise, or none.
    Arg group_list;
    GroupListType list_type = GroupListType::kEnds;
    bool along_k = false;
    // The arguments that may give the dtypes of x, the weights, x_scale and the scales.
    std::array<std::string_view, 4> dtype_names;
  };

  // Checks them.
  ScaledGroups(Op& op, Given given);

  const Shape& shape() const { return shape_; }
  bool has_integers() const { return coded_weights_.empty(); }
  // In `result`, or else in float32. Rows beyond the last group are zeros.
  Tensor multiply(Op& op, DType result = kFloat32) const;

 private:
  Size check_integers(Op& op, size_t index);
  Size check_codes(Op& op, size_t index, DType dtype);
  void check_x(Op& op);
  void set_scale(Op& op, Coded& side, In scale, DType dtype) const;
  void add_integers(GroupedProduct& product) const;
  void add_codes(Op& op, GroupedProduct& product, const Tensor& ends, DType result) const;
  // Undefined unless our own kernel takes the float8 values as they are.
  Tensor multiply_float8(Op& op, DType result) const;

  Given given_;
  Size groups_;
  Shape shape_;
  std::optional<Coded> coded_x_;
  std::vector<Coded> coded_weights_;
  bool x_scale_by_group_ = false;
};

}  // namespace anynpu::backend::matmul
