#include "ops/moe/permute.h"

#include "ops/moe/checks.h"
#include "ops/moe/steps.h"

namespace anynpu::ops {

using namespace moe;

namespace {

// The rows [start, start + rows) of the sorted order.
struct Window {
  Size start;
  Size rows;
};

void refuse_padded_mode(const Call& call, bool padded_mode) {
  call.check(!padded_mode, "padded_mode must be false, got true");
}

bool has_range(const Call& call, Sizes range) {
  call.check(range.empty() || range.size() == 2, "range must be (start, end), got ", range.size(),
             " values");
  return !range.empty();
}

void check_ordered(const Call& call, Size start, Size end) {
  call.check(start >= 0 && start <= end, "range must have 0 <= start <= end, got (", start, ", ",
             end, ")");
}

// The window to read `rows` by: the range, which it must cover, or else all that it has.
Window window_to_read(const Call& call, Sizes range, Size slots, const Tensor& tensor) {
  const Size rows = tensor.shape[0];
  if (!has_range(call, range)) return {0, rows};
  check_ordered(call, range[0], range[1]);
  const Size start = min(range[0], slots);
  const Size needed = min(range[1], slots) - start;
  call.check(rows >= needed, tensor.name, " must have at least the range's ", needed, " rows, got ",
             rows);
  return {start, needed};
}

// The unpermute gradient alone counts a negative bound from the end, and clamps both.
Window sliced_window(const Call& call, Sizes range, Size slots) {
  if (!has_range(call, range) || (range[0] == -1 && range[1] == -1)) return {0, slots};
  const auto bound = [&](Size value) {
    return min(max(value < 0 ? value + slots : value, 0), slots);
  };
  check_ordered(call, bound(range[0]), bound(range[1]));
  return {bound(range[0]), bound(range[1]) - bound(range[0])};
}

Size check_tokens(const Call& call, const Tensor& sorted_indices, Size topk) {
  call.check_between("topk", topk, 1, kMaxTopk);
  return count_tokens(call, sorted_indices.numel(), topk);
}

Slots make_slots(const Tensor& sorted_indices, Size topk, Window window) {
  return {.dst = sorted_indices.as<int32_t>(),
          .tokens = sorted_indices.numel() / topk,
          .topk = topk,
          .start = window.start,
          .rows = window.rows};
}

// The caller's indices may name a row beyond the window, which was cut off or is another rank's.
Slots given_slots(const Call& call, const Tensor& sorted_indices, Size topk, Window window) {
  return checked(call, make_slots(sorted_indices, topk, window),
                 max(sorted_indices.numel(), window.rows));
}

// The width of `probs`, or `otherwise` if it is absent.
Size topk_of(const Call& call, const Tensor& probs, Size slots, Size otherwise) {
  if (!probs.present()) return otherwise;
  const Matrix matrix = check_matrix(call, probs);
  call.check(probs.numel() == slots, "probs must have a value for each of the ", slots,
             " indices, got shape ", probs.shape);
  return matrix.width;
}

// Returns topk.
Size check_permute_inputs(const Call& call, const Tensor& tokens, const Tensor& indices,
                          DTypes dtypes, bool padded_mode) {
  call.check_tensor(tokens, dtypes);
  call.check_tensor(indices, kIndices);
  refuse_padded_mode(call, padded_mode);
  call.check(tokens.rank() >= 2, "tokens must be [tokens, hidden], got shape ", tokens.shape);
  const int rank = indices.rank();
  call.check((rank == 1 || rank == 2) && indices.shape[0] == tokens.shape[0],
             "indices must be [tokens] or [tokens, topk] for ", tokens.shape[0],
             " tokens, got shape ", indices.shape);
  call.check_between("the number of indices", indices.numel(), 0, kMaxSorted);
  limit_empty(call, tokens);
  const Size topk = rank == 2 ? indices.shape[1] : Size(1);
  call.check_between("topk", topk, 1, kMaxTopk);
  return topk;
}

// `probs` may be absent. The rows of tokens of higher rank keep their shape if `permuted_tokens`
// arrives with that rank, and are flat otherwise.
void permute(Call& call, const Tensor& tokens, const Tensor& indices, const Tensor& probs,
             Size topk, Window window, Tensor& permuted_tokens, Tensor& sorted_indices,
             Tensor& permuted_probs) {
  const Shape row = tokens.shape.from(1);
  call.output(
      permuted_tokens, tokens.dtype,
      Shape{window.rows} + (permuted_tokens.rank() == tokens.rank() ? row : Shape{row.numel()}));
  call.output(sorted_indices, DType::kInt32, {indices.numel()});
  if (probs.present()) call.output(permuted_probs, probs.dtype, {window.rows});
  if (call.traces()) return;

  call.launch(Permute{
      .sort = with_scratch(
          call,
          {.keys = ints(indices), .count = indices.numel(), .dst = sorted_indices.as<int32_t>()}),
      .spread = make_spread(make_slots(sorted_indices, topk, window), tokens, permuted_tokens),
      .probs = probs.present() ? value_copy(probs, permuted_probs) : ValueCopy{}});
}

// The window is cut to the rows that there are.
void unpermute_backward(Call& call, const Tensor& grad, const Tensor& sorted_indices,
                        const Tensor& permuted_tokens, const Tensor& given_probs, bool padded_mode,
                        Size topk, Window window, Size rows, Tensor& permuted_tokens_grad,
                        Tensor& probs_grad) {
  const Size width = check_matrix(call, grad).width;
  const Size count = check_index(call, sorted_indices);
  refuse_padded_mode(call, padded_mode);
  call.check_between("the number of permuted rows", rows, 0, kMaxIndexed);
  const Tensor probs = optional(given_probs, count == 0);
  window.rows = min(window.rows, rows);
  topk = topk_of(call, probs, count, topk);
  call.check_shape(grad, {check_tokens(call, sorted_indices, topk), width});
  if (probs.present() || optional(permuted_tokens).present()) {
    call.check_tensor(permuted_tokens, {grad.dtype}, {{rows, width}});
  }

  call.output(permuted_tokens_grad, grad.dtype, {rows, width});
  if (probs.present()) call.output(probs_grad, probs.dtype, probs.shape);
  limit_empty(call, permuted_tokens_grad);
  if (call.traces()) return;
  combine_backward(call, given_slots(call, sorted_indices, topk, window), grad, permuted_tokens,
                   probs, permuted_tokens_grad, probs_grad);
}

Size rows_or(const Tensor& tensor, Size otherwise) {
  return tensor.present() && tensor.rank() == 2 ? tensor.shape[0] : otherwise;
}

}  // namespace

void moe_token_permute(Call& call, const Tensor& tokens, const Tensor& indices, Size num_out_tokens,
                       bool padded_mode, Tensor& permuted_tokens, Tensor& sorted_indices) {
  const Size topk = check_permute_inputs(call, tokens, indices, kFloatsAndInt8, padded_mode);
  const Size slots = indices.numel();
  const Size rows =
      num_out_tokens > 0 ? min(num_out_tokens, slots) : max(slots + num_out_tokens, 0);
  Tensor no_probs;
  permute(call, tokens, indices, {}, topk, {0, rows}, permuted_tokens, sorted_indices, no_probs);
}

void moe_token_permute_with_ep(Call& call, const Tensor& tokens, const Tensor& indices,
                               const Tensor& probs, Sizes range, Size num_out_tokens,
                               bool padded_mode, Tensor& permuted_tokens, Tensor& sorted_indices,
                               Tensor& permuted_probs) {
  if (!has_range(call, range)) {
    moe_token_permute(call, tokens, indices, num_out_tokens, padded_mode, permuted_tokens,
                      sorted_indices);
    return;
  }
  const Size topk = check_permute_inputs(call, tokens, indices, kFloats, padded_mode);
  const Size slots = indices.numel();
  check_ordered(call, range[0], range[1]);
  call.check(range[1] <= slots, "range must end within the ", slots, " indices, got ", range[1]);
  const bool everything =
      permuted_tokens.present() && range[1] == 0 && rows_or(permuted_tokens, 0) == slots;
  const Window window{range[0], everything ? slots : range[1] - range[0]};
  const Tensor moved = optional(probs, slots == 0, indices.rank());
  call.check_optional(moved, {tokens.dtype}, {indices.shape});
  permute(call, tokens, indices, moved, topk, window, permuted_tokens, sorted_indices,
          permuted_probs);
}

void moe_token_permute_grad(Call& call, const Tensor& permuted_tokens_grad,
                            const Tensor& sorted_indices, int64_t num_topk, bool padded_mode,
                            Tensor& tokens_grad) {
  Tensor unused;
  moe_token_permute_with_ep_grad(call, permuted_tokens_grad, sorted_indices, {}, num_topk, {},
                                 padded_mode, tokens_grad, unused);
}

void moe_token_permute_with_ep_grad(Call& call, const Tensor& permuted_tokens_grad,
                                    const Tensor& sorted_indices, const Tensor& permuted_probs_grad,
                                    int64_t num_topk, Sizes range, bool padded_mode,
                                    Tensor& tokens_grad, Tensor& probs_grad) {
  const Size width = check_matrix(call, permuted_tokens_grad).width;
  const Size count = check_index(call, sorted_indices);
  refuse_padded_mode(call, padded_mode);
  const Window window = window_to_read(call, range, count, permuted_tokens_grad);
  const Size tokens = check_tokens(call, sorted_indices, num_topk);
  const DType dtype = permuted_tokens_grad.dtype;
  const bool has_probs =
      !range.empty() && optional(permuted_probs_grad, window.rows == 0, 1).present();
  if (has_probs) {
    call.check_tensor(permuted_probs_grad, {dtype});
    call.check_rank(permuted_probs_grad, 1);
    window_to_read(call, range, count, permuted_probs_grad);
  }
  limit_empty(call, permuted_tokens_grad);

  call.output(tokens_grad, dtype, {tokens, width});
  if (has_probs) call.output(probs_grad, dtype, {tokens, num_topk});
  if (call.traces()) return;

  Combine combine = make_combine(given_slots(call, sorted_indices, num_topk, window),
                                 permuted_tokens_grad, {}, tokens_grad);
  if (has_probs) combine.probs = value_copy(permuted_probs_grad, probs_grad);
  call.launch(combine);
}

void moe_token_unpermute(Call& call, const Tensor& permuted_tokens, const Tensor& sorted_indices,
                         const Tensor& probs, bool padded_mode,
                         std::span<const int64_t> restore_shape, Tensor& tokens) {
  moe_token_unpermute_with_ep(call, permuted_tokens, sorted_indices, probs, 1, {}, padded_mode,
                              restore_shape, tokens);
}

// `restore_shape` belongs to padded_mode. torch_npu passes a dummy, so it cannot be checked.
void moe_token_unpermute_with_ep(Call& call, const Tensor& permuted_tokens,
                                 const Tensor& sorted_indices, const Tensor& probs,
                                 int64_t num_topk, Sizes range, bool padded_mode,
                                 std::span<const int64_t> /*restore_shape*/, Tensor& tokens) {
  const Size width = check_matrix(call, permuted_tokens).width;
  const Size count = check_index(call, sorted_indices);
  refuse_padded_mode(call, padded_mode);
  const Window window = window_to_read(call, range, count, permuted_tokens);
  const Tensor weights = optional(probs, count == 0);
  const Size topk = topk_of(call, weights, count, range.empty() ? 1 : num_topk);
  call.check(range.empty() || topk == num_topk, "num_topk must be the width of probs, ", topk,
             ", got ", num_topk);
  const Size restored = check_tokens(call, sorted_indices, topk);
  limit_empty(call, permuted_tokens);

  call.output(tokens, permuted_tokens.dtype, {restored, width});
  if (call.traces()) return;

  Combine combine = make_combine(given_slots(call, sorted_indices, topk, window), permuted_tokens,
                                 weights, tokens);
  combine.skip_zero_weights = true;
  call.launch(combine);
}

void moe_token_unpermute_grad(Call& call, const Tensor& permuted_tokens, const Tensor& tokens_grad,
                              const Tensor& sorted_indices, const Tensor& probs, bool padded_mode,
                              std::span<const int64_t> /*restore_shape*/,
                              Tensor& permuted_tokens_grad, Tensor& probs_grad) {
  const Size rows = rows_or(optional(permuted_tokens),
                            rows_or(permuted_tokens_grad, rows_or(permuted_tokens, 0)));
  unpermute_backward(call, tokens_grad, sorted_indices, permuted_tokens, probs, padded_mode, 1,
                     {0, rows}, rows, permuted_tokens_grad, probs_grad);
}

void moe_token_unpermute_with_ep_grad(Call& call, const Tensor& tokens_grad,
                                      const Tensor& sorted_indices, const Tensor& permuted_tokens,
                                      const Tensor& probs, bool padded_mode,
                                      std::span<const int64_t> /*restore_shape*/, Sizes range,
                                      int64_t num_topk, Tensor& permuted_tokens_grad,
                                      Tensor& probs_grad) {
  const Window window = sliced_window(call, range, check_index(call, sorted_indices));
  const Size rows = rows_or(permuted_tokens_grad, rows_or(permuted_tokens, window.rows));
  unpermute_backward(call, tokens_grad, sorted_indices, permuted_tokens, probs, padded_mode,
                     num_topk, window, rows, permuted_tokens_grad, probs_grad);
}

}  // namespace anynpu::ops
