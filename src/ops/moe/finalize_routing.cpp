#include "ops/moe/finalize_routing.h"

#include <algorithm>

#include "ops/moe/checks.h"
#include "ops/moe/steps.h"

namespace anynpu::ops {

using namespace moe;

namespace {

// `scales` decides topk if it is present.
Slots check_slots(const Call& call, const Tensor& expanded_row_idx, const Tensor& scales,
                  int64_t topk, int64_t rows, DType dtype) {
  if (scales.present()) topk = check_matrix(call, "scales", scales).width;
  const int64_t tokens = count_tokens(call, expanded_row_idx.shape[0], topk);
  if (scales.present()) check_weights(call, "scales", scales, {tokens, topk}, dtype);
  return {.dst = expanded_row_idx.as<int32_t>(), .tokens = tokens, .topk = topk, .rows = rows};
}

ExpertBias check_bias(const Call& call, const Tensor& bias, const Tensor& expert_idx,
                      const Slots& slots, DType dtype, int64_t width) {
  if (!optional(bias).present()) return {};
  const int64_t experts = check_matrix(call, "bias", bias, {dtype}).rows;
  call.check_shape("bias", bias, {experts, width});
  call.check(experts >= slots.topk, "bias must have a row for each of at least ", slots.topk,
             " experts, got shape ", bias.shape);
  check_tensor(call, "expert_idx", expert_idx, {DType::kInt32}, {slots.tokens, slots.topk});
  return {bias.data, expert_idx.as<int32_t>(), experts};
}

// The topk with which `count` slots give the rows of `tokens`; 1 if that says nothing.
int64_t implied_topk(const Tensor& tokens, int64_t count) {
  const bool known = tokens.present() && tokens.shape.rank() == 2 && tokens.shape[0] > 0;
  return known ? std::max<int64_t>(count / tokens.shape[0], 1) : 1;
}

}  // namespace

void moe_finalize_routing(Call& call, const Tensor& expanded_x, const Tensor& x1, const Tensor& x2,
                          const Tensor& bias, const Tensor& scales, const Tensor& expanded_row_idx,
                          const Tensor& expert_idx, Tensor& out) {
  call.check_dtype("x1", x1, kFloats);
  call.check_dtype("bias", bias, kFloats);
  call.check_dtype("scales", scales, kFloats);
  moe_finalize_routing_v2(call, expanded_x, expanded_row_idx, x1, x2, bias, scales, expert_idx, 0,
                          out);
}

void moe_finalize_routing_v2(Call& call, const Tensor& expanded_x, const Tensor& expanded_row_idx,
                             const Tensor& x1, const Tensor& x2, const Tensor& bias,
                             const Tensor& scales, const Tensor& expert_idx, int64_t drop_pad_mode,
                             Tensor& out) {
  const int64_t count = check_index(call, "expanded_row_idx", expanded_row_idx);
  check_between(call, "drop_pad_mode", drop_pad_mode, 0, 3);
  const auto [rows, width] = check_expanded(call, "expanded_x", expanded_x, drop_pad_mode % 2 == 1);
  const DType dtype = expanded_x.dtype;
  const Tensor weights = optional(scales, count == 0);
  Slots slots = check_slots(call, expanded_row_idx, weights, implied_topk(out, count), rows, dtype);
  slots.choice_major = drop_pad_mode < 2;
  const ExpertBias expert_bias = check_bias(call, bias, expert_idx, slots, dtype, width);
  const Shape shape{slots.tokens, width};
  if (optional(x1).present() || optional(x2).present())
    check_tensor(call, "x1", x1, {dtype}, shape);
  if (optional(x2).present()) check_tensor(call, "x2", x2, {dtype}, shape);
  limit_empty(call, "expanded_x", expanded_x);

  call.output("out", out, dtype, shape);
  Combine combine = make_combine(slots, expanded_x, weights, out);
  combine.bias = expert_bias;
  combine.residuals[0] = optional(x1).data;
  combine.residuals[1] = optional(x2).data;
  call.launch(combine);
}

void moe_finalize_routing_v2_grad(Call& call, const Tensor& out_grad,
                                  const Tensor& expanded_row_idx, const Tensor& expanded_x,
                                  const Tensor& scales, const Tensor& expert_idx,
                                  const Tensor& bias, int64_t drop_pad_mode, int64_t active_num,
                                  int64_t expert_num, int64_t expert_capacity,
                                  Tensor& expanded_x_grad, Tensor& scales_grad) {
  const int64_t width = check_matrix(call, "out_grad", out_grad).width;
  const int64_t count = check_index(call, "expanded_row_idx", expanded_row_idx);
  check_between(call, "drop_pad_mode", drop_pad_mode, 0, 1);
  int64_t rows = active_num > 0 ? std::min(active_num, count) : count;
  if (drop_pad_mode == 1) {
    check_between(call, "expert_num", expert_num, 1, kMaxIndexed);
    check_between(call, "expert_capacity", expert_capacity, 1, kMaxIndexed / expert_num);
    rows = expert_num * expert_capacity;
  }
  const Shape shape =
      drop_pad_mode == 1 ? Shape{expert_num, expert_capacity, width} : Shape{rows, width};
  const DType dtype = out_grad.dtype;
  const Tensor weights = optional(scales, count == 0);
  const Slots slots =
      check_slots(call, expanded_row_idx, weights, implied_topk(out_grad, count), rows, dtype);
  call.check_shape("out_grad", out_grad, {slots.tokens, width});
  const ExpertBias expert_bias = check_bias(call, bias, expert_idx, slots, dtype, width);
  if (weights.present()) check_tensor(call, "expanded_x", expanded_x, {dtype}, shape);
  limit_empty(call, "out_grad", out_grad);

  call.output("expanded_x_grad", expanded_x_grad, dtype, shape);
  if (weights.present()) call.output("scales_grad", scales_grad, weights.dtype, weights.shape);
  combine_backward(call, slots, out_grad, expanded_x, weights, expanded_x_grad, scales_grad,
                   expert_bias);
}

}  // namespace anynpu::ops
