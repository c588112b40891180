#include "torch/npu_ops/attention/inference.h"
#include "torch/npu_ops/quant/arithmetic.h"

namespace anynpu::backend::attention {
namespace {

// [B, N, S, D] as [1, N, B * S, D].
Tensor as_one_item(const Tensor& heads) {
  return heads.transpose(1, 2).flatten(0, 1).unsqueeze(0).transpose(1, 2);
}

Tensor for_channels(const Tensor& values, const Tensor& heads) {
  if (!values.defined()) return values;
  return values.numel() == 1 ? values.flatten() : values.reshape({heads.size(1), 1, heads.size(3)});
}

}  // namespace

// The rope part of an 8-bit query comes divided by the query's scale and the key's.
Tensor Inference::query_heads() const {
  const auto view = [&](const Tensor& tensor) { return layout_.view(tensor, queries_[1]); };
  if (!query_rope_.present()) return view(*query_);
  if (!query_scale_.present()) return with_rope(view(*query_), view(*query_rope_));
  const Tensor scale =
      view(query_scale_->reshape(plain(layout_.shape_of(queries_.with_size(3, 1)))));
  const Tensor rope = view(*query_rope_).to(at::kFloat).mul_(key_.scale->flatten());
  return with_rope(view(*query_).to(at::kFloat), rope).mul_(scale).to(to_scalar_type(dtype_));
}

Tensor Inference::heads_of(const Operand& operand, const std::optional<Pages>& pages) const {
  Tensor heads = pages ? pages->gather(operand.tensor->movedim(-2, 1), kv_heads_)
                       : layout_.view(*operand.tensor, kv_heads_);
  if (!operand.scale.present()) return heads;
  const auto parameter = [&](In given) {
    const Tensor values = given.present() && operand.half ? (*given)[*operand.half] : *given;
    if (!given.present() || !operand.per_token) return for_channels(values, heads);
    const Tensor rows = values.reshape({pages ? rows_.count : queries_[0], values.size(-1)});
    return (pages ? pages->gather_positions(rows) : rows.narrow(1, 0, heads.size(2)).unsqueeze(1))
        .unsqueeze(-1);
  };
  if (heads.is_floating_point()) heads = heads.to(at::kFloat);
  return dequantize(heads, parameter(operand.scale), parameter(operand.offset), at::kFloat)
      .to(to_scalar_type(dtype_));
}

void Inference::add_sequences(Problem& problem, const std::optional<Pages>& pages) const {
  if (layout_.packed()) {
    problem.sequences = packed_sequences(rows_.ranges(), pages ? pages->ranges() : keys_.ranges());
    return;
  }
  const int64_t items = queries_[0], capacity = problem.key.size(2);
  const auto all_equal = [](const Lengths& lengths) {
    return std::ranges::adjacent_find(lengths.values, std::not_equal_to()) == lengths.values.end();
  };
  if (!pages && all_equal(rows_) && all_equal(keys_)) {
    if (items > 0) problem.sequences = {{{0, items}, {0, rows_[0]}, {0, keys_[0]}}};
  } else if (!pages && problem.key.stride(0) != capacity * problem.key.stride(2)) {
    // Packed sequences need fewer launches, but that does not pay for a copy of the cache.
    for (int64_t i = 0; i < items; ++i)
      problem.sequences.push_back({{i, 1}, {0, rows_[i]}, {0, keys_[i]}});
  } else {
    for (Tensor* heads : {&problem.query, &problem.key, &problem.value})
      *heads = as_one_item(*heads);
    problem.sequences = packed_sequences(rows_.ranges(queries_[2]),
                                         pages ? pages->ranges() : keys_.ranges(capacity));
  }
}

std::array<Tensor, 2> Inference::run() const {
  std::optional<Pages> pages;
  if (table_.present())
    pages.emplace(op_, *table_, key_.tensor.shape[0], named_.integer("block_size"), keys_);
  Problem problem{.query = query_heads(),
                  .key = heads_of(key_, pages),
                  .scale = named_["scale"].toDouble(),
                  .bias = *bias_,
                  .sink = *sink_};
  const bool shared = value_.tensor->is_same(*key_.tensor) && !value_.scale.present();
  problem.value = shared ? problem.key : heads_of(value_, pages);
  if (query_rope_.present()) problem.key = with_rope(problem.key, heads_of(key_rope_, pages));
  add_sequences(problem, pages);
  masking_.apply(op_, scores_, mask_shape_, problem);

  // Undoes as_one_item().
  const auto by_item = [&](const Tensor& heads) {
    return heads.size(0) == queries_[0]
               ? heads
               : heads[0].unflatten(1, {queries_[0], queries_[2]}).transpose(0, 1);
  };
  const auto [heads, statistics, no_copies] = forward(problem);
  Tensor out = by_item(heads);
  if (out_scale_.present())
    out = quantize(out, Scaling::kMultiply, for_channels(*out_scale_, out),
                   for_channels(*out_offset_, out));
  out = Layout(layouts_.substr(layouts_.find('_') + 1)).restore(out);
  if (!wants_logsumexp_) return {out, {}};
  const Tensor logsumexp =
      statistics.logsumexp().masked_fill_(statistics.sum.eq(kLargest), kInfinity);
  return {out, Layout(layout_.packed() ? "TND" : "BNSD").restore(by_item(logsumexp.unsqueeze(-1)))};
}

}  // namespace anynpu::backend::attention
