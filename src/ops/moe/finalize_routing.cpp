#include "ops/moe/finalize_routing.h"

#include "ops/core/limits.h"
#include "ops/moe/checks.h"
#include "ops/moe/steps.h"

namespace anynpu::ops {

using namespace moe;

namespace {

// Returns [tokens, topk]. `scales` decides topk if it is present.
Shape check_slots(const Call& call, const Tensor& expanded_row_idx, const Tensor& scales, Size topk,
                  DType dtype) {
  if (scales.present()) topk = check_matrix(call, scales).width;
  const Shape slots{count_tokens(call, expanded_row_idx.shape[0], topk), topk};
  if (scales.present()) check_weights(call, scales, slots, dtype);
  return slots;
}

// Packed rows may have been cut off.
Slots make_slots(const Call& call, const Tensor& expanded_row_idx, const Shape& slots, Size rows,
                 bool padded) {
  return checked(
      call,
      {.dst = expanded_row_idx.as<int32_t>(), .tokens = slots[0], .topk = slots[1], .rows = rows},
      padded ? rows : max(rows, slots.numel()));
}

void check_bias(const Call& call, const Tensor& bias, const Tensor& expert_idx, const Shape& slots,
                DType dtype, Size width) {
  if (!optional(bias).present()) return;
  const Size experts = check_matrix(call, bias, {dtype}).rows;
  call.check_shape(bias, {experts, width});
  call.check(experts >= slots[1], "bias must have a row for each of at least ", slots[1],
             " experts, got shape ", bias.shape);
  call.check_tensor(expert_idx, {DType::kInt32}, {slots});
}

// A finished token's expert is one beyond the last, and a dropped one's is -1.
ExpertBias make_bias(Call& call, const Tensor& bias, const Tensor& expert_idx) {
  if (!optional(bias).present()) return {};
  check_range(call, expert_idx, -1, bias.shape[0] + 1,
              "an expert index must be from -1 to below {bound}, got {value}");
  return {bias.data, expert_idx.as<int32_t>(), bias.shape[0]};
}

// The topk with which `count` slots give the rows of `tokens`; 1 if that says nothing.
Size implied_topk(const Tensor& tokens, Size count) {
  const bool known = tokens.present() && tokens.rank() == 2 && tokens.shape[0] != 0;
  return known ? max(count / tokens.shape[0], 1) : Size(1);
}

}  // namespace

void moe_finalize_routing(Call& call, const Tensor& expanded_x, const Tensor& x1, const Tensor& x2,
                          const Tensor& bias, const Tensor& scales, const Tensor& expanded_row_idx,
                          const Tensor& expert_idx, Tensor& out) {
  call.check_tensor(x1, kFloats);
  call.check_tensor(bias, kFloats);
  call.check_tensor(scales, kFloats);
  moe_finalize_routing_v2(call, expanded_x, expanded_row_idx, x1, x2, bias, scales, expert_idx, 0,
                          out);
}

void moe_finalize_routing_v2(Call& call, const Tensor& expanded_x, const Tensor& expanded_row_idx,
                             const Tensor& x1, const Tensor& x2, const Tensor& bias,
                             const Tensor& scales, const Tensor& expert_idx, int64_t drop_pad_mode,
                             Tensor& out) {
  const Size count = check_index(call, expanded_row_idx);
  call.check_between("drop_pad_mode", drop_pad_mode, 0, 3);
  const auto [rows, width] = check_expanded(call, expanded_x, drop_pad_mode % 2 == 1);
  const DType dtype = expanded_x.dtype;
  const Tensor weights = optional(scales, count == 0);
  const Shape slots = check_slots(call, expanded_row_idx, weights, implied_topk(out, count), dtype);
  check_bias(call, bias, expert_idx, slots, dtype, width);
  const Shape shape{slots[0], width};
  if (optional(x1).present() || optional(x2).present()) call.check_tensor(x1, {dtype}, {shape});
  if (optional(x2).present()) call.check_tensor(x2, {dtype}, {shape});
  limit_empty(call, expanded_x);
  limit_to_newer_chips(call);

  call.output(out, dtype, shape);
  if (call.traces()) return;

  Combine combine =
      make_combine(make_slots(call, expanded_row_idx, slots, rows, drop_pad_mode % 2 == 1),
                   expanded_x, weights, out);
  combine.slots.choice_major = drop_pad_mode < 2;
  combine.bias = make_bias(call, bias, expert_idx);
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
  const Size width = check_matrix(call, out_grad).width;
  const Size count = check_index(call, expanded_row_idx);
  call.check_between("drop_pad_mode", drop_pad_mode, 0, 1);
  Size rows = active_num > 0 ? min(active_num, count) : count;
  if (drop_pad_mode == 1) {
    call.check_between("expert_num", expert_num, 1, kMaxIndexed);
    call.check_between("expert_capacity", expert_capacity, 1, kMaxIndexed / expert_num);
    rows = expert_num * expert_capacity;
  }
  const Shape shape =
      drop_pad_mode == 1 ? Shape{expert_num, expert_capacity, width} : Shape{rows, width};
  const DType dtype = out_grad.dtype;
  const Tensor weights = optional(scales, count == 0);
  const Shape slots =
      check_slots(call, expanded_row_idx, weights, implied_topk(out_grad, count), dtype);
  call.check_shape(out_grad, {slots[0], width});
  check_bias(call, bias, expert_idx, slots, dtype, width);
  if (weights.present()) call.check_tensor(expanded_x, {dtype}, {shape});
  limit_empty(call, out_grad);

  call.output(expanded_x_grad, dtype, shape);
  if (weights.present()) call.output(scales_grad, weights.dtype, weights.shape);
  if (call.traces()) return;

  const ExpertBias expert_bias = make_bias(call, bias, expert_idx);
  combine_backward(call, make_slots(call, expanded_row_idx, slots, rows, drop_pad_mode == 1),
                   out_grad, expanded_x, weights, expanded_x_grad, scales_grad, expert_bias);
}

}  // namespace anynpu::ops
