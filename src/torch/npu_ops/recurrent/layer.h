#pragma once

#include <ATen/ops/cat.h>

#include "torch/npu_ops/core/op.h"

// What the LSTM and the GRU share. Each is one layer over [steps, batch, features], in float32.
namespace anynpu::backend::recurrent {

// The shape of the results, whose last axis is `hidden`.
inline Shape check_sequence(const Op& op, In input, Size hidden) {
  op.check_tensor(input, kFloats);
  op.check_rank(input, 3);
  op.check(input.shape[0] > 0 && hidden > 0, "there must be a step and a hidden value, got ", input,
           " and a hidden size of ", hidden);
  return input.shape.with_size(2, hidden);
}

inline void check_first_state(const Op& op, In state, const Shape& steps) {
  op.check_tensor(state, kFloats, {steps.from(1), steps.with_size(0, 1)});
}

// The operators take the options of `torch.nn.LSTM`, and leave these to their caller.
inline void check_one_layer(const Op& op) {
  const Arguments& given = op.arguments();
  constexpr std::string_view kWhen = "here, where one layer runs in one direction, steps first";
  op.no_effect("num_layers", given["num_layers"].toInt() != 1, kWhen);
  op.no_effect("dropout", given["dropout"].toDouble() != 0, kWhen);
  op.no_effect("bidirectional", given["bidirectional"].toBool(), kWhen);
  op.no_effect("batch_first", given["batch_first"].toBool(), kWhen);
}

inline Tensor wide(In tensor) { return tensor.present() ? tensor->to(at::kFloat) : Tensor(); }

// A state of one step as [batch, hidden].
inline Tensor wide_state(In state) { return wide(state).flatten(0, -2); }

// What each step began with, from what each ended with.
inline Tensor states_before(const Tensor& first, const Tensor& after, bool reversed) {
  return reversed ? at::cat({after.slice(0, 1), first.unsqueeze(0)})
                  : at::cat({first.unsqueeze(0), after.slice(0, 0, -1)});
}

// The gradient of a weight, from the inputs and the gradients of all steps.
inline Tensor weight_grad(const Tensor& inputs, const Tensor& grads) {
  return inputs.flatten(0, 1).t().mm(grads.flatten(0, 1));
}

}  // namespace anynpu::backend::recurrent
