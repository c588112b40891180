#pragma once

#include "torch/npu_ops/core/op.h"

// Steps of the composite operators that drop values. They draw with PyTorch's operators, so traces
// and graphs know that they are random.
namespace anynpu::backend::sampling {

void check_probability(const Op& op, std::string_view argument, double value);

// A byte for each element, which is 1 if that is kept.
Tensor draw_bytes(const c10::SymInt& count, double keep_prob, const at::TensorOptions& place);
// A bit for each element, padded to 128.
Tensor draw_bits(const c10::SymInt& count, double keep_prob, const at::TensorOptions& place);

// These zero what the mask drops, and scale the rest up. The mask may be longer than needed.
Tensor keep_by_bytes(const Tensor& values, const Tensor& bytes, double keep_prob);
Tensor keep_by_bits(const Tensor& values, const Tensor& bits, double drop_prob);

// The float32 gradient of the scores, from that of their softmax.
Tensor through_softmax(const Tensor& grad, const Tensor& softmax, int64_t axis = -1);

}  // namespace anynpu::backend::sampling
