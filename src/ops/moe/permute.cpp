#include "ops/moe/permute.h"

#include <algorithm>

#include "ops/moe/checks.h"
#include "ops/moe/steps.h"

namespace anynpu::ops {

using namespace moe;

namespace {

using Range = std::span<const int64_t>;

// The rows [start, start + rows) of the sorted order.
struct Window {
  int64_t start;
  int64_t rows;
};

void refuse_padded_mode(const Call& call, bool padded_mode) {
  call.check(!padded_mode, "padded_mode must be false, got true");
}

bool has_range(const Call& call, Range range) {
  call.check(range.empty() || range.size() == 2, "range must be (start, end), got ", range.size(),
             " values");
  return !range.empty();
}

void check_ordered(const Call& call, int64_t start, int64_t end) {
  call.check(start >= 0 && start <= end, "range must have 0 <= start <= end, got (", start, ", ",
             end, ")");
}

// The window to read `rows` by: the range, which it must cover, or else all that it has.
Window window_to_read(const Call& call, Range range, int64_t slots, std::string_view argument,
                      int64_t rows) {
  if (!has_range(call, range)) return {0, rows};
  check_ordered(call, range[0], range[1]);
  const int64_t start = std::min(range[0], slots);
  const int64_t needed = std::min(range[1], slots) - start;
  call.check(rows >= needed, argument, " must have at least the range's ", needed, " rows, got ",
             rows);
  return {start, needed};
}

// The unpermute gradient alone counts a negative bound from the end, and clamps both.
Window sliced_window(const Call& call, Range range, int64_t slots) {
  if (!has_range(call, range) || (range[0] == -1 && range[1] == -1)) return {0, slots};
  const auto bound = [&](int64_t value) {
    return std::clamp<int64_t>(value < 0 ? value + slots : value, 0, slots);
  };
  check_ordered(call, bound(range[0]), bound(range[1]));
  return {bound(range[0]), bound(range[1]) - bound(range[0])};
}

Slots make_slots(const Call& call, const Tensor& sorted_indices, int64_t topk, Window window) {
  check_between(call, "topk", topk, 1, kMaxTopk);
  return {.dst = sorted_indices.as<int32_t>(),
          .tokens = count_tokens(call, sorted_indices.shape.numel(), topk),
          .topk = topk,
          .start = window.start,
          .rows = window.rows};
}

// The width of `probs`, or `otherwise` if it is absent.
int64_t topk_of(const Call& call, const Tensor& probs, int64_t slots, int64_t otherwise) {
  if (!probs.present()) return otherwise;
  const Matrix matrix = check_matrix(call, "probs", probs);
  call.check(probs.shape.numel() == slots, "probs must have a value for each of the ", slots,
             " indices, got shape ", probs.shape);
  return matrix.width;
}

// Returns topk.
int64_t check_permute_inputs(const Call& call, const Tensor& tokens, const Tensor& indices,
                             std::initializer_list<DType> dtypes, bool padded_mode) {
  call.check_dtype("tokens", tokens, dtypes);
  call.check_dtype("indices", indices, {DType::kInt32, DType::kInt64});
  refuse_padded_mode(call, padded_mode);
  call.check(tokens.shape.rank() >= 2, "tokens must be [tokens, hidden], got shape ", tokens.shape);
  const int rank = indices.shape.rank();
  call.check((rank == 1 || rank == 2) && indices.shape[0] == tokens.shape[0],
             "indices must be [tokens] or [tokens, topk] for ", tokens.shape[0],
             " tokens, got shape ", indices.shape);
  check_between(call, "the number of indices", indices.shape.numel(), 0, kMaxSorted);
  limit_empty(call, "tokens", tokens);
  return rank == 2 ? indices.shape[1] : 1;
}

// The rows of a permuted tensor of higher rank may keep their shape or be flat.
Shape permuted_shape(const Tensor& tokens, const Tensor& permuted, int64_t rows) {
  std::array<int64_t, Shape::kMaxRank> sizes{rows};
  const auto inner = tokens.shape.sizes().subspan(1);
  if (permuted.shape.rank() != tokens.shape.rank()) return {rows, Shape(inner).numel()};
  std::ranges::copy(inner, sizes.begin() + 1);
  return Shape(std::span(sizes).first(inner.size() + 1));
}

Permute declare_permute(Call& call, const Tensor& tokens, const Tensor& indices, int64_t topk,
                        Window window, Tensor& permuted_tokens, Tensor& sorted_indices) {
  const int64_t slots = indices.shape.numel();
  check_between(call, "topk", topk, 1, kMaxTopk);
  call.output("permuted_tokens", permuted_tokens, tokens.dtype,
              permuted_shape(tokens, permuted_tokens, window.rows));
  call.output("sorted_indices", sorted_indices, DType::kInt32, {slots});
  return {.sort = with_scratch(
              call, {.keys = ints(indices), .count = slots, .dst = sorted_indices.as<int32_t>()}),
          .spread =
              make_spread(make_slots(call, sorted_indices, topk, window), tokens, permuted_tokens)};
}

// The window is cut to the rows that there are.
void unpermute_backward(Call& call, const Tensor& grad, const Tensor& sorted_indices,
                        const Tensor& permuted_tokens, const Tensor& given_probs, bool padded_mode,
                        int64_t topk, Window window, int64_t rows, Tensor& permuted_tokens_grad,
                        Tensor& probs_grad) {
  const int64_t width = check_matrix(call, "tokens_grad", grad).width;
  const int64_t count = check_index(call, "sorted_indices", sorted_indices);
  refuse_padded_mode(call, padded_mode);
  check_between(call, "the number of permuted rows", rows, 0, kMaxIndexed);
  const Tensor probs = optional(given_probs, count == 0);
  window.rows = std::min(window.rows, rows);
  const Slots slots = make_slots(call, sorted_indices, topk_of(call, probs, count, topk), window);
  call.check_shape("tokens_grad", grad, {slots.tokens, width});
  if (probs.present() || optional(permuted_tokens).present()) {
    check_tensor(call, "permuted_tokens", permuted_tokens, {grad.dtype}, {rows, width});
  }

  call.output("permuted_tokens_grad", permuted_tokens_grad, grad.dtype, {rows, width});
  if (probs.present()) call.output("probs_grad", probs_grad, probs.dtype, probs.shape);
  limit_empty(call, "permuted_tokens_grad", permuted_tokens_grad);
  combine_backward(call, slots, grad, permuted_tokens, probs, permuted_tokens_grad, probs_grad);
}

int64_t rows_or(const Tensor& tensor, int64_t otherwise) {
  return tensor.present() && tensor.shape.rank() == 2 ? tensor.shape[0] : otherwise;
}

}  // namespace

void moe_token_permute(Call& call, const Tensor& tokens, const Tensor& indices,
                       int64_t num_out_tokens, bool padded_mode, Tensor& permuted_tokens,
                       Tensor& sorted_indices) {
  const int64_t topk = check_permute_inputs(call, tokens, indices, kFloatsAndInt8, padded_mode);
  const int64_t slots = indices.shape.numel();
  const int64_t rows = num_out_tokens > 0 ? std::min(num_out_tokens, slots)
                                          : std::max<int64_t>(slots + num_out_tokens, 0);
  call.launch(
      declare_permute(call, tokens, indices, topk, {0, rows}, permuted_tokens, sorted_indices));
}

void moe_token_permute_with_ep(Call& call, const Tensor& tokens, const Tensor& indices,
                               const Tensor& probs, Range range, int64_t num_out_tokens,
                               bool padded_mode, Tensor& permuted_tokens, Tensor& sorted_indices,
                               Tensor& permuted_probs) {
  if (!has_range(call, range)) {
    moe_token_permute(call, tokens, indices, num_out_tokens, padded_mode, permuted_tokens,
                      sorted_indices);
    return;
  }
  const int64_t topk = check_permute_inputs(call, tokens, indices, kFloats, padded_mode);
  const int64_t slots = indices.shape.numel();
  check_ordered(call, range[0], range[1]);
  call.check(range[1] <= slots, "range must end within the ", slots, " indices, got ", range[1]);
  const bool everything = range[1] == 0 && rows_or(permuted_tokens, 0) == slots;
  const Window window{range[0], everything ? slots : range[1] - range[0]};
  const bool has_probs = optional(probs, slots == 0, indices.shape.rank()).present();
  if (has_probs) check_tensor(call, "probs", probs, {tokens.dtype}, indices.shape);

  Permute permute =
      declare_permute(call, tokens, indices, topk, window, permuted_tokens, sorted_indices);
  if (has_probs) {
    call.output("permuted_probs", permuted_probs, probs.dtype, {window.rows});
    permute.probs = value_copy(probs, permuted_probs);
  }
  call.launch(permute);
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
                                    int64_t num_topk, Range range, bool padded_mode,
                                    Tensor& tokens_grad, Tensor& probs_grad) {
  const auto [rows, width] = check_matrix(call, "permuted_tokens_grad", permuted_tokens_grad);
  const int64_t count = check_index(call, "sorted_indices", sorted_indices);
  refuse_padded_mode(call, padded_mode);
  const Window window = window_to_read(call, range, count, "permuted_tokens_grad", rows);
  const Slots slots = make_slots(call, sorted_indices, num_topk, window);
  const DType dtype = permuted_tokens_grad.dtype;
  const bool has_probs =
      !range.empty() && optional(permuted_probs_grad, window.rows == 0, 1).present();
  if (has_probs) {
    call.check_dtype("permuted_probs_grad", permuted_probs_grad, {dtype});
    call.check_rank("permuted_probs_grad", permuted_probs_grad, 1);
    window_to_read(call, range, count, "permuted_probs_grad", permuted_probs_grad.shape[0]);
  }
  limit_empty(call, "permuted_tokens_grad", permuted_tokens_grad);

  call.output("tokens_grad", tokens_grad, dtype, {slots.tokens, width});
  Combine combine = make_combine(slots, permuted_tokens_grad, {}, tokens_grad);
  if (has_probs) {
    call.output("probs_grad", probs_grad, dtype, {slots.tokens, num_topk});
    combine.probs = value_copy(permuted_probs_grad, probs_grad);
  }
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
                                 int64_t num_topk, Range range, bool padded_mode,
                                 std::span<const int64_t> /*restore_shape*/, Tensor& tokens) {
  const auto [rows, width] = check_matrix(call, "permuted_tokens", permuted_tokens);
  const int64_t count = check_index(call, "sorted_indices", sorted_indices);
  refuse_padded_mode(call, padded_mode);
  const Window window = window_to_read(call, range, count, "permuted_tokens", rows);
  const Tensor weights = optional(probs, count == 0);
  const int64_t topk = topk_of(call, weights, count, range.empty() ? 1 : num_topk);
  call.check(range.empty() || topk == num_topk, "num_topk must be the width of probs, ", topk,
             ", got ", num_topk);
  const Slots slots = make_slots(call, sorted_indices, topk, window);
  limit_empty(call, "permuted_tokens", permuted_tokens);

  call.output("tokens", tokens, permuted_tokens.dtype, {slots.tokens, width});
  Combine combine = make_combine(slots, permuted_tokens, weights, tokens);
  combine.skip_zero_weights = true;
  call.launch(combine);
}

void moe_token_unpermute_grad(Call& call, const Tensor& permuted_tokens, const Tensor& tokens_grad,
                              const Tensor& sorted_indices, const Tensor& probs, bool padded_mode,
                              std::span<const int64_t> /*restore_shape*/,
                              Tensor& permuted_tokens_grad, Tensor& probs_grad) {
  const int64_t rows = rows_or(optional(permuted_tokens),
                               rows_or(permuted_tokens_grad, rows_or(permuted_tokens, 0)));
  unpermute_backward(call, tokens_grad, sorted_indices, permuted_tokens, probs, padded_mode, 1,
                     {0, rows}, rows, permuted_tokens_grad, probs_grad);
}

void moe_token_unpermute_with_ep_grad(Call& call, const Tensor& tokens_grad,
                                      const Tensor& sorted_indices, const Tensor& permuted_tokens,
                                      const Tensor& probs, bool padded_mode,
                                      std::span<const int64_t> /*restore_shape*/, Range range,
                                      int64_t num_topk, Tensor& permuted_tokens_grad,
                                      Tensor& probs_grad) {
  const Window window =
      sliced_window(call, range, check_index(call, "sorted_indices", sorted_indices));
  const int64_t rows = rows_or(permuted_tokens_grad, rows_or(permuted_tokens, window.rows));
  unpermute_backward(call, tokens_grad, sorted_indices, permuted_tokens, probs, padded_mode,
                     num_topk, window, rows, permuted_tokens_grad, probs_grad);
}

}  // namespace anynpu::ops
