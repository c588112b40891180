#include "torch/npu_ops/attention/core.h"

#include <ATen/ops/bmm.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/zeros_like.h>

#include "ops/attention/dropout.h"
#include "runtime/capture.h"
#include "runtime/devices.h"
#include "torch/npu_ops/attention/dropout_mask.h"
#include "torch/npu_ops/attention/tile.h"
#include "torch/npu_ops/core/torch_call.h"

namespace anynpu::backend::attention {
namespace {

// With fewer rows, FlashAttention is faster: it spreads a row's keys over the GPU.
constexpr int64_t kMinOnePassRows = 512;

// In elements.
int64_t head_alignment() { return engine_kind() == EngineKind::kHost ? 1 : 8; }

// The part of these rows of the tile that the band touches.
std::optional<Tile> visible_part(Tile tile, Range rows) {
  const int64_t row = std::max(rows.begin, -tile.band.high);
  const int64_t row_end = std::min(rows.end(), tile.keys.size - tile.band.low);
  const int64_t key = std::max<int64_t>(0, row + tile.band.low);
  const int64_t key_end = std::min(tile.keys.size, row_end + tile.band.high);
  if (row >= row_end || key >= key_end || tile.items.size == 0) return std::nullopt;

  tile.rows = {tile.rows.begin + row, row_end - row};
  tile.keys = {tile.keys.begin + key, key_end - key};
  tile.band = tile.band.shifted(row - key);
  tile.first_row += row;
  tile.first_key += key;
  return tile;
}

// Splits the tiles by item and by row, until their scores take a bounded amount of memory.
std::vector<Tile> blocks_of(const std::vector<Tile>& tiles, int64_t heads) {
  const int64_t budget = engine_kind() == EngineKind::kHost ? 1 << 21 : 1 << 25;
  std::vector<Tile> blocks;
  for (const Tile& tile : tiles) {
    const int64_t rows = std::max<int64_t>(budget / (heads * tile.keys.size), 16);
    const int64_t items = std::max<int64_t>(rows / tile.rows.size, 1);
    for (int64_t item = 0; item < tile.items.size; item += items) {
      Tile some = tile;
      some.items = {tile.items.begin + item, std::min(items, tile.items.size - item)};
      some.first_sequence += item;
      for (int64_t row = 0; row < tile.rows.size; row += rows) {
        blocks.push_back(*visible_part(some, {row, std::min(rows, tile.rows.size - row)}));
      }
    }
  }
  return blocks;
}

at::Tensor as_float(const at::Tensor& tensor) {
  return tensor.to(at::kFloat, /*non_blocking=*/false, /*copy=*/false, at::MemoryFormat::Contiguous)
      .contiguous();
}

// Attention in float32 from plain operators, one block of scores at a time. It takes any problem.
class Blockwise {
 public:
  explicit Blockwise(const Problem& problem)
      : problem_(problem), key_(as_float(problem.key)), kv_heads_(key_.size(1)) {}

  // [items, N, rows, keys], with -inf where a key is hidden.
  at::Tensor scores(const Tile& block) const {
    at::Tensor scores = times(as_float(block.rows_of(problem_.query)), block.keys_of(key_).mT());
    scores.mul_(problem_.scale);
    if (problem_.bias.defined()) scores.add_(block.scores_of(problem_.bias), problem_.bias_scale);
    block.hide(scores, problem_.hidden);
    return scores;
  }

  void forward(const std::vector<Tile>& blocks, const Result& result) const {
    const at::Tensor value = as_float(problem_.value);
    for (const Tile& block : blocks) {
      const at::Tensor weights = scores(block);
      const at::Tensor max = weights.amax(-1, /*keepdim=*/true).clamp_min_(-kLargest);
      const at::Tensor sum = weights.sub_(max).exp_().sum(-1, /*keepdim=*/true);
      sum.masked_fill_(sum.eq(0), kLargest);
      if (problem_.dropout) weights.mul_(dropout_factors(block));
      block.rows_of(result.out).copy_(times(weights, block.keys_of(value)).div_(sum));
      block.rows_of(result.statistics.max).copy_(max.squeeze(-1));
      block.rows_of(result.statistics.sum).copy_(sum.squeeze(-1));
    }
  }

  // `delta` is the sum of grad * out over each row.
  Gradients backward(const std::vector<Tile>& blocks, const Statistics& statistics,
                     const at::Tensor& grad, const at::Tensor& delta) const {
    const at::Tensor value = as_float(problem_.value);
    Gradients grads{at::zeros_like(problem_.query), at::zeros_like(key_), at::zeros_like(value)};
    if (problem_.bias.defined() && problem_.wants_bias_grad)
      grads.bias = at::zeros_like(problem_.bias, at::kFloat);

    for (const Tile& block : blocks) {
      const auto column = [&](const at::Tensor& rows) { return block.rows_of(rows).unsqueeze(-1); };
      const at::Tensor weights =
          scores(block).sub_(column(statistics.max)).exp_().div_(column(statistics.sum));
      const at::Tensor dy = as_float(block.rows_of(grad));
      const at::Tensor score_grad = times(dy, block.keys_of(value).mT());
      at::Tensor kept = weights;
      if (problem_.dropout) {
        kept = dropout_factors(block);
        score_grad.mul_(kept);
        kept.mul_(weights);
      }
      score_grad.sub_(column(delta)).mul_(weights);

      const at::Tensor query = as_float(block.rows_of(problem_.query));
      block.rows_of(grads.query).copy_(times(score_grad, block.keys_of(key_)).mul_(problem_.scale));
      block.keys_of(grads.key).add_(summed_over_rows(score_grad, query), problem_.scale);
      block.keys_of(grads.value).add_(summed_over_rows(kept, dy));
      if (grads.bias.defined()) {
        const at::Tensor part = block.scores_of(grads.bias);
        part.add_(score_grad.sum_to_size(part.sizes()), problem_.bias_scale);
      }
    }
    const c10::ScalarType dtype = problem_.query.scalar_type();
    return {grads.query, grads.key.to(dtype), grads.value.to(dtype),
            grads.bias.defined() ? grads.bias.to(dtype) : at::Tensor()};
  }

 private:
  // The query heads that share a KV head become more rows, so keys are never repeated.
  at::Tensor grouped(const at::Tensor& rows) const {
    return rows.reshape({rows.size(0) * kv_heads_, -1, rows.size(3)});
  }

  // [items, N, rows, X] by [items, Nkv, X, Y].
  at::Tensor times(const at::Tensor& rows, const at::Tensor& matrices) const {
    return at::bmm(grouped(rows), matrices.flatten(0, 1))
        .view({rows.size(0), rows.size(1), rows.size(2), -1});
  }

  // [items, N, rows, keys] and [items, N, rows, D] give [items, Nkv, keys, D].
  at::Tensor summed_over_rows(const at::Tensor& scores, const at::Tensor& rows) const {
    return at::bmm(grouped(scores).mT(), grouped(rows)).unflatten(0, {-1, kv_heads_});
  }

  at::Tensor dropout_factors(const Tile& block) const {
    const int64_t heads = problem_.query.size(1);
    const int64_t row_step = block.whole.keys.size;
    TorchCall call("npu_fusion_attention", problem_.query);
    ops::Tensor factors;
    ops::dropout_factors(call, bits_of(call, problem_.dropout), block.corner_bit(heads),
                         {block.whole.rows.size * row_step, row_step},
                         {block.items.size * heads, block.rows.size, block.keys.size},
                         static_cast<float>(1 / problem_.dropout.keep_prob), factors);
    return call.made(factors).unflatten(0, {-1, heads});
  }

  const Problem& problem_;
  at::Tensor key_;
  int64_t kv_heads_;
};

Result without_keys(const Problem& problem) {
  const at::Tensor& query = problem.query;
  const c10::IntArrayRef rows = query.sizes().slice(0, 3);
  const auto filled = [&](double value) { return query.new_full(rows, value, at::kFloat); };
  // Most layouts have the heads inside the tokens.
  return {
      .out = query.new_zeros({rows[0], rows[2], rows[1], problem.value.size(3)}).transpose(1, 2),
      .statistics = {filled(-kLargest), filled(kLargest)}};
}

bool covers(const Tile& tile, Range tokens, const at::Tensor& tensor) {
  return tile.items.size == tensor.size(0) && tokens.size == tensor.size(2);
}

// Calls launch(span, tiles) for each kernel launch.
template <class Launch>
void for_each_launch(const fused::Plan& plan, const std::vector<Tile>& tiles,
                     const Launch& launch) {
  if (plan.packed) return launch(*plan.packed, std::span(tiles));
  for (const Tile& tile : tiles) launch(tile, std::span(&tile, 1));
}

Result fused_forward(const Problem& problem, const std::vector<Tile>& tiles,
                     const fused::Plan& plan) {
  Result result;
  for_each_launch(plan, tiles, [&](const Tile& span, std::span<const Tile> parts) {
    const Result part = fused::forward(plan.kernel, problem, span, parts);
    if (covers(span, span.rows, problem.query)) {
      result = part;
      return;
    }
    if (!result.out.defined()) result = without_keys(problem);
    span.rows_of(result.out).copy_(part.out);
    span.rows_of(result.statistics.max).copy_(part.statistics.max);
    span.rows_of(result.statistics.sum).copy_(part.statistics.sum);
  });
  return result;
}

Gradients fused_backward(const Problem& problem, const std::vector<Tile>& tiles,
                         const fused::Plan& plan, const fused::Output& output,
                         const at::Tensor& grad) {
  Gradients grads;
  for_each_launch(plan, tiles, [&](const Tile& span, std::span<const Tile> parts) {
    const Gradients part = fused::backward(
        plan.kernel, problem, span, parts,
        {span.rows_of(output.out), span.rows_of(output.logsumexp)}, span.rows_of(grad));
    if (covers(span, span.rows, problem.query) && covers(span, span.keys, problem.key)) {
      grads = part;
      return;
    }
    if (!grads.query.defined()) {
      grads = {at::zeros_like(problem.query), at::zeros_like(problem.key),
               at::zeros_like(problem.value)};
    }
    span.rows_of(grads.query).copy_(part.query);
    span.keys_of(grads.key).copy_(part.key);
    span.keys_of(grads.value).copy_(part.value);
  });
  return grads;
}

Result forward_without_sink(const Problem& problem) {
  const std::vector<Tile> tiles = tiles_of(problem);
  const bool in_one_pass = one_pass::takes(problem, tiles);
  const auto is_long = [](const Tile& tile) { return tile.rows.size >= kMinOnePassRows; };
  const bool long_on_gpu =
      engine_kind() == EngineKind::kCuda && std::ranges::any_of(tiles, is_long);
  if (in_one_pass && (problem.needs_true_max || long_on_gpu)) {
    return one_pass::forward(problem, tiles);
  }
  if (const auto plan = fused::plan(problem, tiles, /*for_backward=*/false)) {
    return fused_forward(problem, tiles, *plan);
  }
  if (in_one_pass) return one_pass::forward(problem, tiles);

  Result result = without_keys(problem);
  Blockwise(problem).forward(blocks_of(tiles, problem.query.size(1)), result);
  return result;
}

at::Tensor sink_of(const Problem& problem) { return problem.sink.to(at::kFloat).view({-1, 1}); }

}  // namespace

void add_sink(const Problem& problem, Result& result) {
  const at::Tensor sink = sink_of(problem);
  const at::Tensor max = result.statistics.max.maximum(sink);
  const at::Tensor keys = result.statistics.max.sub(max).exp_().mul_(result.statistics.sum);
  const at::Tensor sum = sink.sub(max).exp_().add_(keys);
  result.out.mul_(keys.div_(sum).unsqueeze(-1));
  result.statistics = {max, sum};
  result.copies = {};
}

at::Tensor Tile::scores_of(at::Tensor tensor) const {
  if (tensor.size(0) > 1) tensor = tensor.narrow(0, first_sequence, items.size);
  if (tensor.size(2) > 1) tensor = tensor.narrow(2, first_row, rows.size);
  return tensor.narrow(3, first_key, keys.size);
}

void Tile::hide(const at::Tensor& scores, const at::Tensor& hidden) const {
  if (hidden.defined()) scores.masked_fill_(scores_of(hidden), -kInfinity);
  const auto all = [&] { return scores.new_ones({rows.size, keys.size}, at::kBool); };
  if (cut_above()) scores.masked_fill_(all().triu_(band.high + 1), -kInfinity);
  if (cut_below()) scores.masked_fill_(all().tril_(band.low - 1), -kInfinity);
}

std::vector<Tile> tiles_of(const Problem& problem) {
  std::vector<Tile> tiles;
  Tile tile;
  for (const Sequence& sequence : problem.sequences) {
    static_cast<Sequence&>(tile) = tile.whole = sequence;
    const auto [items, rows, keys] = sequence;
    tile.band = problem.band.shifted(problem.band_ends_at_last_key ? keys.size - rows.size : 0);
    if (const auto part = visible_part(tile, {0, rows.size})) tiles.push_back(*part);
    tile.first_sequence += items.size;
    tile.first_bit += items.size * problem.query.size(1) * rows.size * keys.size;
  }
  return tiles;
}

int64_t aligned_head_size(int64_t size) {
  return (size + head_alignment() - 1) / head_alignment() * head_alignment();
}

at::Tensor prepared(const at::Tensor& heads, int64_t size) {
  if (heads.size(3) != size) {
    return at::constant_pad_nd(heads, {0, size - heads.size(3)}).contiguous();
  }
  const int64_t alignment = head_alignment();
  const auto address = reinterpret_cast<intptr_t>(heads.const_data_ptr());
  const bool fit = heads.stride(3) == 1 && address / heads.element_size() % alignment == 0 &&
                   std::ranges::all_of(heads.strides().slice(0, 3), [&](int64_t stride) {
                     return stride > 0 && stride % alignment == 0;
                   });
  return fit ? heads : heads.clone(at::MemoryFormat::Contiguous);
}

Result forward(const Problem& problem) {
  Result result = forward_without_sink(problem);
  if (problem.sink.defined()) add_sink(problem, result);
  return result;
}

Gradients backward(const Problem& problem, const at::Tensor& out, const Statistics& statistics,
                   const at::Tensor& grad) {
  const std::vector<Tile> tiles = tiles_of(problem);
  const auto delta = [&] { return grad.to(at::kFloat).mul(out).sum(-1); };
  Gradients grads;
  if (one_pass::takes_backward(problem, tiles)) {
    grads = one_pass::backward(problem, tiles, out, statistics, grad);
  } else if (const auto plan = fused::plan(problem, tiles, /*for_backward=*/true)) {
    grads = fused_backward(problem, tiles, *plan, {out, statistics.logsumexp()}, grad);
  } else {
    grads = Blockwise(problem).backward(blocks_of(tiles, problem.query.size(1)), statistics, grad,
                                        delta());
  }
  if (problem.sink.defined()) {
    const at::Tensor share = sink_of(problem).sub(statistics.max).exp_().div_(statistics.sum);
    grads.sink = share.mul_(delta()).sum(c10::IntArrayRef{0, 2}).neg_();
  }
  return grads;
}

at::Tensor upload(c10::IntArrayRef values, c10::ScalarType dtype, const at::Tensor& like) {
  const at::Tensor host = at::from_blob(const_cast<int64_t*>(values.data()),
                                        {static_cast<int64_t>(values.size())}, at::kLong);
  // CUDA may wait for the stream to upload pageable memory. A capture pins its own copy.
  const bool pinned = engine_kind() == EngineKind::kCuda && !any_stream_captures();
  return at::empty(host.sizes(), at::dtype(dtype).pinned_memory(pinned))
      .copy_(host)
      .to(like.device(), /*non_blocking=*/true);
}

}  // namespace anynpu::backend::attention
