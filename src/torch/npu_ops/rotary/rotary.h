#pragma once

#include "ops/rotary/rotary.h"
#include "torch/npu_ops/core/op.h"

namespace anynpu::backend::rotary {

// "half" or "interleave".
ops::RotaryMode check_mode(const Op& op, std::string_view name);

// Casts cos and sin to the dtype of x.
ops::Angles angles_for(Op& op, In x, In cos, In sin, ops::RotaryMode mode);

// Moves the even values of the last axis before the odd ones, and rotates by halves. In a trace,
// `x` needs no value.
void deinterleave_and_rotate(Op& op, In x, In cos, In sin, ops::Tensor& y);

}  // namespace anynpu::backend::rotary
