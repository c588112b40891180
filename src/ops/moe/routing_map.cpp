#include "ops/moe/routing_map.h"

#include "ops/moe/checks.h"
#include "ops/moe/map_routing.h"
#include "ops/moe/steps.h"
#include "runtime/rule_table.h"

namespace anynpu::ops {

using namespace moe;

namespace {

using Order = MapRouting::Order;

// `experts` is 0 where the call does not tell.
void check_layout(const Call& call, const MapLayout& layout, bool padded) {
  call.check_between("the number of tokens", layout.tokens, 0, kMaxSorted);
  call.check_between("the number of experts", layout.experts, 0, kMaxSorted);
  call.check_between("the number of permuted rows", layout.rows, 0, kMaxSorted);
  if (!padded) {
    call.check(layout.topk() * layout.tokens == layout.rows, "each of the ", layout.tokens,
               " tokens must have as many rows as the others, got ", layout.rows, " rows");
    call.check_between("topk", layout.topk(), 0, kMaxTopk);
    call.limit(rules::kFusedForm, call.traces() || layout.topk() < kMaxTopk,
               "topk should be below ", kMaxTopk);
  } else if (layout.experts != 0) {
    call.check(layout.capacity() * layout.experts == layout.rows, "each of the ", layout.experts,
               " experts must have as many rows as the others, got ", layout.rows, " rows");
    call.check_between("the capacity of an expert", layout.capacity(), 0, layout.tokens);
  }
}

void check_map(const Call& call, const Tensor& routing_map, const MapLayout& layout) {
  call.check_tensor(routing_map, {DType::kBool, DType::kInt8}, {layout.dense()});
}

// The number of tokens to restore: that of `probs`, or else that of `restore_shape`.
Size count_restored(const Call& call, const Tensor& probs, std::span<const int64_t> restore_shape,
                    Size width) {
  if (optional(probs).present()) return check_matrix(call, probs).rows;
  if (restore_shape.empty())
    call.fail(ErrorCode::kPointer, "restore_shape is required without probs, got none");
  const Shape shape(restore_shape);
  call.check(shape.rank() == 2 && shape[1] == width, "restore_shape must be [tokens, ", width,
             "], got ", shape);
  return shape[0];
}

// The dense probs, if given, and with them the number of experts.
Tensor check_probs(const Call& call, const Tensor& probs, DType row_dtype, MapLayout& layout) {
  const Tensor given = optional(probs, layout.tokens == 0);
  if (!given.present()) return {};
  layout.experts = check_matrix(call, given).width;
  check_weights(call, given, layout.dense(), row_dtype);
  call.check(layout.experts > 0, "probs must have a column for each expert, got shape ",
             given.shape);
  return given;
}

}  // namespace

void moe_token_permute_with_routing_map(Call& call, const Tensor& tokens, const Tensor& routing_map,
                                        const Tensor& probs, Size num_out_tokens, bool drop_and_pad,
                                        Tensor& permuted_tokens, Tensor& permuted_probs,
                                        Tensor& sorted_indices) {
  const auto [count, width] = check_matrix(call, tokens);
  MapLayout layout{count, check_matrix(call, routing_map, {DType::kBool, DType::kInt8}).width, 0};
  check_map(call, routing_map, layout);
  call.check_between("num_out_tokens", num_out_tokens, 0, routing_map.numel());
  if (num_out_tokens != 0)
    layout.rows = num_out_tokens - num_out_tokens % (drop_and_pad ? layout.experts : count);
  check_layout(call, layout, drop_and_pad);
  if (drop_and_pad)
    call.check_between("the size of a padded routing_map", routing_map.numel(), 0, kMaxIndexed);
  const bool has_probs = optional(probs, count == 0).present();
  if (has_probs) check_weights(call, probs, layout.dense(), tokens.dtype);
  limit_empty(call, tokens);

  call.output(permuted_tokens, tokens.dtype, {layout.rows, width});
  if (has_probs) call.output(permuted_probs, probs.dtype, {layout.rows});
  call.output(sorted_indices, DType::kInt32, {layout.rows});
  if (call.traces()) return;
  if (layout.rows == 0) {
    if (!drop_and_pad)
      MapRouting::dropless(call, layout, sorted_indices).find_cells(call, routing_map);
    return;
  }

  const MapRouting routing =
      drop_and_pad ? MapRouting::choose_padded(call, layout, routing_map, sorted_indices)
                   : MapRouting::choose_dropless(call, layout, routing_map, sorted_indices);
  call.launch(make_spread(routing.slots, tokens, permuted_tokens));
  if (has_probs) routing.gather(call, probs, permuted_probs, Order::kRows);
}

void moe_token_permute_with_routing_map_grad(Call& call, const Tensor& permuted_tokens_grad,
                                             const Tensor& permuted_probs_grad,
                                             const Tensor& sorted_indices,
                                             const Tensor& routing_map, Size num_experts,
                                             Size num_tokens, bool drop_and_pad,
                                             Tensor& tokens_grad, Tensor& probs_grad) {
  const auto [rows, width] = check_matrix(call, permuted_tokens_grad);
  const DType dtype = permuted_tokens_grad.dtype;
  call.check_tensor(sorted_indices, {DType::kInt32}, {{rows}});
  call.check_between("num_experts", num_experts, 1, kMaxSorted);
  const MapLayout layout{num_tokens, num_experts, rows};
  check_layout(call, layout, drop_and_pad);
  const bool has_probs = optional(permuted_probs_grad, rows == 0, 1).present();
  if (has_probs) {
    check_weights(call, permuted_probs_grad, {rows}, dtype);
    check_map(call, routing_map, layout);
  }
  limit_empty(call, permuted_tokens_grad);

  call.output(tokens_grad, dtype, {num_tokens, width});
  if (has_probs) call.output(probs_grad, permuted_probs_grad.dtype, layout.dense());
  if (call.traces()) return;

  MapRouting routing = drop_and_pad ? MapRouting::padded(call, layout, sorted_indices)
                                    : MapRouting::dropless(call, layout, sorted_indices);
  call.launch(make_combine(routing.slots, permuted_tokens_grad, {}, tokens_grad));
  if (!has_probs) return;
  routing.find_cells(call, routing_map);
  routing.scatter(call, permuted_probs_grad, probs_grad, Order::kRows);
}

void moe_token_unpermute_with_routing_map(Call& call, const Tensor& permuted_tokens,
                                          const Tensor& sorted_indices, const Tensor& routing_map,
                                          const Tensor& probs, bool drop_and_pad,
                                          std::span<const int64_t> restore_shape, Tensor& tokens,
                                          Tensor& out_index, Tensor& permute_token_id,
                                          Tensor& permuted_probs) {
  const auto [rows, width] = check_matrix(call, permuted_tokens);
  call.check_tensor(sorted_indices, {DType::kInt32}, {{rows}});
  MapLayout layout{count_restored(call, probs, restore_shape, width), 0, rows};
  const Tensor dense = check_probs(call, probs, permuted_tokens.dtype, layout);
  check_layout(call, layout, drop_and_pad);
  if (dense.present() && !drop_and_pad) check_map(call, routing_map, layout);
  limit_empty(call, permuted_tokens);

  call.output(tokens, permuted_tokens.dtype, {layout.tokens, width});
  if (dense.present()) call.output(permuted_probs, dense.dtype, {rows});
  if (drop_and_pad) {
    call.output(out_index, DType::kInt32, {rows});
    call.output(permute_token_id, DType::kInt32, {rows});
  }
  if (call.traces()) return;

  MapRouting routing =
      drop_and_pad ? MapRouting::padded(call, layout, sorted_indices, out_index, permute_token_id)
                   : MapRouting::dropless(call, layout, sorted_indices);
  Tensor weights;
  if (dense.present()) {
    routing.find_cells(call, routing_map);
    weights = drop_and_pad ? scratch_tensor(call, dense.dtype, rows) : permuted_probs;
    routing.gather(call, dense, weights, Order::kSlots);
    if (drop_and_pad) routing.gather(call, dense, permuted_probs, Order::kRows);
  }
  Combine combine = make_combine(routing.slots, permuted_tokens, weights, tokens);
  combine.skip_zero_weights = !drop_and_pad;
  call.launch(combine);
}

// The shapes of the tensors say all that `restore_shape` could.
void moe_token_unpermute_with_routing_map_grad(
    Call& call, const Tensor& tokens_grad, const Tensor& out_index, const Tensor& permute_token_id,
    const Tensor& routing_map, const Tensor& permuted_tokens, const Tensor& probs,
    bool drop_and_pad, std::span<const int64_t> /*restore_shape*/, Tensor& permuted_tokens_grad,
    Tensor& probs_grad) {
  const auto [count, width] = check_matrix(call, tokens_grad);
  MapLayout layout{count, 0, check_index(call, out_index)};
  call.check_tensor(permute_token_id, {DType::kInt32}, {{layout.rows}});
  const Tensor dense = check_probs(call, probs, tokens_grad.dtype, layout);
  check_layout(call, layout, drop_and_pad);
  if (dense.present()) {
    call.check_tensor(permuted_tokens, {tokens_grad.dtype}, {{layout.rows, width}});
    if (!drop_and_pad) {
      check_map(call, routing_map, layout);
      call.check_between("topk", layout.topk(), 0, layout.experts);
    }
  }
  limit_empty(call, out_index);

  call.output(permuted_tokens_grad, tokens_grad.dtype, {layout.rows, width});
  if (dense.present()) call.output(probs_grad, dense.dtype, layout.dense());
  if (call.traces()) return;

  MapRouting routing = drop_and_pad
                           ? MapRouting::padded_pairs(call, layout, out_index, permute_token_id)
                           : MapRouting::dropless(call, layout, out_index);
  if (!dense.present()) {
    call.launch(make_spread(routing.slots, tokens_grad, permuted_tokens_grad));
    return;
  }
  const Tensor weights = scratch_tensor(call, dense.dtype, layout.rows);
  const Tensor dots = scratch_tensor(call, dense.dtype, layout.rows);
  routing.find_cells(call, routing_map);
  routing.gather(call, dense, weights, Order::kSlots);
  combine_backward(call, routing.slots, tokens_grad, permuted_tokens, weights, permuted_tokens_grad,
                   dots);
  routing.scatter(call, dots, probs_grad, Order::kSlots);
}

}  // namespace anynpu::ops
