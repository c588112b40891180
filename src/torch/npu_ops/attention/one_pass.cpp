// Hands a problem to our own kernels. The forward one gives the true maximum with the output.

#include <ATen/Context.h>
#include <ATen/ops/empty_permuted.h>

#include <array>
#include <cmath>
#include <functional>

#include "ops/attention/backward.h"
#include "runtime/trace.h"
#include "torch/device/streams.h"
#include "torch/npu_ops/attention/dropout_mask.h"
#include "torch/npu_ops/attention/kernel_heads.h"
#include "torch/npu_ops/attention/tile.h"
#include "torch/trace/accesses.h"

namespace anynpu::backend::attention::one_pass {
namespace {

using ops::AttentionForward;

constexpr std::string_view kOperator = "attention";

Stream& stream_of(const Problem& problem) { return current_stream(problem.query.device().index()); }

int32_t narrowed(int64_t value) { return static_cast<int32_t>(value); }

bool has_terms(const Problem& problem) {
  return problem.hidden.defined() || problem.bias.defined() || problem.dropout;
}

AttentionForward::Heads heads_of(TorchCall& call, const Tensor& tensor) {
  return describe_heads(tensor, call.address_of(tensor));
}

Tensor aligned(const Tensor& heads) { return prepared(heads, aligned_head_size(heads.size(3))); }

// Heads for a kernel to write, with their axes in the order of `like`, so that giving them the
// caller's layout copies nothing. `written` counts the tokens that the kernel reaches.
Tensor new_heads(const Tensor& like, int64_t size, int64_t written) {
  std::array<int64_t, 4> order{0, 1, 2, 3};
  std::ranges::stable_sort(std::span(order).first(3), std::greater(),
                           [&](int64_t axis) { return like.stride(axis); });
  Tensor heads = at::empty_permuted(
      {like.size(0), like.size(1), like.size(2), aligned_head_size(size)}, order, like.options());
  if (written < like.size(0) * like.size(2)) heads.zero_();
  return heads;
}

Tensor unpadded(const Tensor& heads, int64_t size) {
  return heads.size(3) == size ? heads : heads.narrow(3, 0, size);
}

int64_t tokens_in(std::span<const Tile> tiles, Range Sequence::* side) {
  int64_t tokens = 0;
  for (const Tile& tile : tiles) tokens += tile.items.size * (tile.*side).size;
  return tokens;
}

AttentionForward kernel_for(TorchCall& call, const Problem& problem, const Tensor& out,
                            const Statistics& statistics) {
  return {.dtype = to_dtype(out.scalar_type()),
          .items = narrowed(out.size(0)),
          .query = heads_of(call, aligned(problem.query)),
          .key = heads_of(call, aligned(problem.key)),
          .value = heads_of(call, aligned(problem.value)),
          .out = heads_of(call, out),
          .scale = static_cast<float>(problem.scale),
          .max = call.dense("softmax_max", statistics.max).as<float>(),
          .sum = call.dense("softmax_sum", statistics.sum).as<float>(),
          .bias_scale = static_cast<float>(problem.bias_scale),
          .kept_scale = problem.dropout ? static_cast<float>(1 / problem.dropout.keep_prob) : 0,
          .kept = bits_of(call, problem.dropout)};
}

AttentionForward::Segment segment_of(const Tile& tile, int64_t heads) {
  return {.first_item = narrowed(tile.items.begin),
          .items = narrowed(tile.items.size),
          .first_row = narrowed(tile.rows.begin),
          .rows = narrowed(tile.rows.size),
          .first_key = narrowed(tile.keys.begin),
          .keys = narrowed(tile.keys.size),
          .low = narrowed(std::max(tile.band.low, -tile.rows.size)),
          .high = narrowed(std::min(tile.band.high, tile.keys.size)),
          .first_bit = tile.corner_bit(heads),
          .bit_rows = narrowed(tile.whole.rows.size),
          .bit_keys = narrowed(tile.whole.keys.size)};
}

// The tile's corner in a tensor with a value for each score, or null.
void* corner_of(TorchCall& call, const Tile& tile, const Tensor& scores,
                std::array<int64_t, 4>& strides) {
  if (!scores.defined()) return nullptr;
  const Tensor part = tile.scores_of(scores);
  for (int axis = 0; axis < 4; ++axis)
    strides.at(axis) = part.size(axis) == 1 ? 0 : part.stride(axis);
  return call.address_of(part);
}

// Gives the kernel its segments, and calls `launch(tile)` with the first of each batch.
void for_each_batch(TorchCall& call, AttentionForward& kernel, const Problem& problem,
                    std::span<const Tile> tiles, c10::function_ref<void(const Tile&)> launch) {
  std::vector<Tile> sorted(tiles.begin(), tiles.end());
  std::ranges::sort(sorted, std::greater(), [](const Tile& tile) { return tile.keys.size; });
  const int64_t most =
      problem.hidden.defined() || problem.bias.defined() ? 1 : AttentionForward::kMaxSegments;
  for (std::span rest(sorted); !rest.empty(); rest = rest.subspan(kernel.segment_count)) {
    kernel.segment_count = narrowed(std::min(std::ssize(rest), most));
    for (int32_t i = 0; i < kernel.segment_count; ++i) {
      kernel.segments.at(i) = segment_of(rest[i], kernel.query.heads);
    }
    kernel.hidden = static_cast<const uint8_t*>(
        corner_of(call, rest[0], problem.hidden, kernel.hidden_strides));
    kernel.bias = corner_of(call, rest[0], problem.bias, kernel.bias_strides);
    launch(rest[0]);
  }
}

}  // namespace

bool takes(const Problem& problem, std::span<const Tile> tiles) {
  const Tensor &query = problem.query, &value = problem.value;
  const auto scale = static_cast<float>(problem.scale);
  const int64_t size = std::max(query.size(3), value.size(3));
  if (tiles.empty() || !(scale > 0 && std::isfinite(2 * scale)) || query.numel() == 0 ||
      value.numel() == 0 ||
      std::max({query.numel() / query.size(3), value.size(2), size}) >
          AttentionForward::kMaxExtent) {
    return false;
  }
  const ops::Instructions instructions = ops::instructions_of(stream_of(problem));
  if (instructions == ops::Instructions::kHost) return !problem.bias.defined() && !problem.dropout;
  return instructions >= ops::Instructions::kHopper && query.element_size() == 2 &&
         (!problem.bias.defined() || problem.bias.dtype() == query.dtype()) &&
         size <= (has_terms(problem) ? AttentionForward::kMaxGpuSizeWithTerms
                                     : AttentionForward::kMaxGpuSize);
}

Result forward(const Problem& problem, std::span<const Tile> tiles) {
  const Tensor& query = problem.query;
  const int64_t rows = tokens_in(tiles, &Sequence::rows);
  const Tensor out = new_heads(query, problem.value.size(3), rows);
  at::DimVector sizes(query.sizes().slice(0, 3));
  if (problem.wants_copies) sizes.push_back(AttentionForward::kCopies);
  const Statistics statistics{query.new_empty(sizes, at::kFloat),
                              query.new_empty(sizes, at::kFloat)};
  if (rows < query.size(0) * query.size(2)) {
    statistics.max.fill_(-kLargest);
    statistics.sum.fill_(kLargest);
  }

  TorchCall call(kOperator, query);
  AttentionForward kernel = kernel_for(call, problem, out, statistics);
  if (trace::active())
    trace_launch(kOperator, call.stream(), {}, {out, statistics.max, statistics.sum});
  kernel.with_copies = problem.wants_copies;
  if (!call.on_host()) kernel.counter = call.scratch<int32_t>(1);
  for_each_batch(call, kernel, problem, tiles, [&](const Tile&) { call.launch(kernel); });

  Result result{unpadded(out, problem.value.size(3)), statistics};
  if (problem.wants_copies) {
    result.copies = std::exchange(result.statistics,
                                  {statistics.max.select(3, 0), statistics.sum.select(3, 0)});
  }
  return result;
}

void forward_by_table(const Problem& problem, std::span<const Tile> tiles, const int32_t* table,
                      const Reporter& report_block, const Result& result) {
  TorchCall call(kOperator, problem.query);
  AttentionForward kernel = kernel_for(call, problem, result.out, result.statistics);
  kernel.table = table;
  kernel.blocks = narrowed(problem.key.size(0));
  kernel.report_block = report_block;
  kernel.counter = call.scratch<int32_t>(1);
  for_each_batch(call, kernel, problem, tiles, [&](const Tile&) { call.launch(kernel); });
}

bool takes_backward(const Problem& problem, std::span<const Tile> tiles) {
  const bool may_vary = problem.bias.defined() && problem.wants_bias_grad;
  return has_terms(problem) && stream_of(problem).as_host() == nullptr && takes(problem, tiles) &&
         !(may_vary && at::globalContext().deterministicAlgorithms());
}

Gradients backward(const Problem& problem, std::span<const Tile> tiles, const Tensor& out,
                   const Statistics& statistics, const Tensor& grad) {
  const auto grad_of = [&](const Tensor& heads, Range Sequence::* side) {
    return new_heads(heads, heads.size(3), tokens_in(tiles, side));
  };
  Gradients grads{grad_of(problem.query, &Sequence::rows), grad_of(problem.key, &Sequence::keys),
                  grad_of(problem.value, &Sequence::keys)};
  if (problem.bias.defined() && problem.wants_bias_grad) {
    grads.bias = problem.bias.new_zeros(problem.bias.sizes(), at::kFloat);
  }

  TorchCall call(kOperator, grad);
  ops::AttentionBackward kernel{.forward = kernel_for(call, problem, aligned(out), statistics),
                                .out_grad = heads_of(call, aligned(grad)),
                                .query_grad = heads_of(call, grads.query),
                                .key_grad = heads_of(call, grads.key),
                                .value_grad = heads_of(call, grads.value),
                                .delta = call.scratch<float>(statistics.max.numel())};
  if (trace::active())
    trace_launch(kOperator, call.stream(), {}, {grads.query, grads.key, grads.value});
  for_each_batch(call, kernel.forward, problem, tiles, [&](const Tile& tile) {
    kernel.bias_grad =
        static_cast<float*>(corner_of(call, tile, grads.bias, kernel.bias_grad_strides));
    ops::launch_on_gpu(kernel, kOperator, call.stream());
  });
  return {unpadded(grads.query, problem.query.size(3)), unpadded(grads.key, problem.key.size(3)),
          unpadded(grads.value, problem.value.size(3)),
          grads.bias.defined() ? grads.bias.to(grad.scalar_type()) : Tensor()};
}

}  // namespace anynpu::backend::attention::one_pass
