#pragma once

#include "torch/npu_ops/core/op.h"

// The matrix product behind every operator that multiplies by a weight.
namespace anynpu::backend::matmul {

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
  bool packs_scale = false;  // `scale` and `offset` lose what pack_scale() drops.

  // Values are packed along the axis that is contiguous in memory.
  bool is_packed_along_k() const;

  // K and N, counting each int4.
  int64_t inputs() const;
  int64_t outputs() const;

  // The inputs that share an antiquant_scale.
  int64_t run() const;

  Layer expert(int64_t index) const;

  // What an input of this dtype is multiplied by: the weight unpacked and, for floats, dequantised.
  at::Tensor matrix(c10::ScalarType input) const;

  // x is [..., K] and token_scale broadcasts to [..., 1]. int32 gives the sums without any scale.
  at::Tensor apply(const at::Tensor& x, DType result, const at::Tensor& token_scale = {}) const;
};

// Checks that a weight of 2 or more axes is one for inputs of `width` values. Returns N.
Size check_weight(Op& op, In weight, Size width);

// A layer whose parameters have a value for each output, as an operator takes it.
struct LayerArguments {
  In weight, bias, scale, antiquant_scale, antiquant_offset;

  // For an input of this dtype and width. Returns N.
  Size check(Op& op, DType input, Size width) const;
  Layer layer() const { return {*weight, *bias, *scale, {}, *antiquant_scale, *antiquant_offset}; }
};

// Whether the order is `other` rather than `usual`.
bool check_order(const Op& op, std::string_view argument, Ints given, c10::IntArrayRef usual,
                 c10::IntArrayRef other);

void limit_inner_axis(Op& op, In matrix);
void limit_bias_dtype(const Op& op, In bias, DType input);

// Ascend computes elementwise in float16, but widens bfloat16.
inline DType working_type(DType dtype) { return dtype == kFloat16 ? kFloat16 : kFloat32; }

enum class Activation : uint8_t { kRelu, kGelu, kTanhGelu, kFastGelu, kSilu };
at::Tensor activate(Activation activation, const at::Tensor& x);

}  // namespace anynpu::backend::matmul
