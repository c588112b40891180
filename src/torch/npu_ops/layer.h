#pragma once

#include <ATen/core/Tensor.h>

#include <string_view>

#include "torch/npu_ops/composition.h"

// The matrix product behind every operator that multiplies by a weight.
namespace anynpu::backend {

// out = x @ weight, for floats of one dtype.
void multiply_into(at::Tensor out, const at::Tensor& x, const at::Tensor& weight);

// A weight with its parameters, any of which may be undefined. With a 3-D weight, all of them have
// a first axis of experts.
struct Layer {
  at::Tensor weight;  // [K, N]: floats, int8, or int4 packed in int32.
  at::Tensor bias;
  // For integer inputs: y = (x @ weight + int32 bias) * scale * token_scale + offset + float bias.
  at::Tensor scale;
  at::Tensor offset;
  // For float inputs and an integer weight: [N], or [G, N] for runs of `group_size` rows. If that
  // is 0, the G runs are equally long.
  at::Tensor antiquant_scale;
  at::Tensor antiquant_offset;
  int64_t group_size = 0;

  // K and N, counting each int4.
  int64_t inputs() const;
  int64_t outputs() const;

  Layer expert(int64_t index) const;

  // What an input of this dtype is multiplied by: the weight unpacked and, for floats, dequantised.
  at::Tensor matrix(c10::ScalarType input) const;

  // x is [..., K] and token_scale broadcasts to [..., 1]. int32 gives the sums without any scale.
  at::Tensor apply(const at::Tensor& x, c10::ScalarType result,
                   const at::Tensor& token_scale = {}) const;
};

// Checks that the weight is one for inputs of `width` values.
void check_width(const Composition& op, std::string_view argument, const Layer& layer,
                 int64_t width);

// Checks a layer whose parameters have a value per output, for an input of this dtype and width.
// `suffix` ends each argument's name.
void check_layer(const Composition& op, const Layer& layer, c10::ScalarType input, int64_t width,
                 std::string_view scale_name, std::string_view suffix = {});

void limit_inner_axis(const Composition& op, std::string_view argument, const at::Tensor& matrix);
void limit_bias_dtype(const Composition& op, const at::Tensor& bias, c10::ScalarType input);

// Ascend computes elementwise in float16, but widens bfloat16.
inline c10::ScalarType working_type(c10::ScalarType dtype) {
  return dtype == at::kHalf ? at::kHalf : at::kFloat;
}

enum class Activation : uint8_t { kRelu, kGelu, kTanhGelu, kFastGelu, kSilu };
at::Tensor activate(Activation activation, const at::Tensor& x);

}  // namespace anynpu::backend
