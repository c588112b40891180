#include "torch/npu_ops/attention/inference.h"
#include "torch/npu_ops/quant/arithmetic.h"

namespace anynpu::backend::attention {
namespace {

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

// It broadcasts to [B, Nkv, S, D], except that S may be too long.
Tensor Inference::parameter_of(const Operand& operand, In given) const {
  if (!given.present()) return {};
  const Tensor values = operand.half ? (*given)[*operand.half] : *given;
  if (operand.per_token)
    return values.reshape({table_.present() ? rows_.count : queries_[0], 1, values.size(-1), 1});
  return values.reshape({1, values.numel() == 1 ? Size(1) : kv_heads_, 1, -1});
}

Tensor Inference::heads_of(const Operand& operand) const {
  Tensor heads = layout_.view(*operand.tensor, kv_heads_);
  if (!operand.scale.present()) return heads;
  const auto parameter = [&](In given) {
    const Tensor values = parameter_of(operand, given);
    return given.present() && operand.per_token ? values.narrow(2, 0, heads.size(2)) : values;
  };
  if (heads.is_floating_point()) heads = heads.to(at::kFloat);
  return dequantize(heads, parameter(operand.scale), parameter(operand.offset), at::kFloat)
      .to(to_scalar_type(dtype_));
}

Pages::Cache Inference::cache_of(const Operand& operand) const {
  Pages::Cache cache{.blocks = *operand.tensor};
  if (operand.tensor.present() && operand.tensor.rank() == 3)
    cache.blocks = cache.blocks.unflatten(2, {kv_heads_, -1}).transpose(1, 2);
  if (!operand.scale.present()) return cache;
  cache.scale = parameter_of(operand, operand.scale);
  cache.offset = parameter_of(operand, operand.offset);
  return cache;
}

void Inference::add_sequences(Problem& problem) const {
  if (layout_.packed()) {
    problem.sequences = packed_sequences(rows_.ranges(), keys_.ranges());
    return;
  }
  const int64_t items = queries_[0], capacity = table_.present() ? 0 : problem.key.size(2);
  const auto all_equal = [](const Lengths& lengths) {
    return std::ranges::adjacent_find(lengths.values, std::not_equal_to()) == lengths.values.end();
  };
  if (!table_.present() && all_equal(rows_) && all_equal(keys_)) {
    if (items > 0) problem.sequences = {{{0, items}, {0, rows_[0]}, {0, keys_[0]}}};
  } else if (table_.present() || problem.key.stride(0) != capacity * problem.key.stride(2)) {
    // Packed sequences need fewer launches, but that does not pay for a copy of the cache.
    for (int64_t i = 0; i < items; ++i)
      problem.sequences.push_back({{i, 1}, {0, rows_[i]}, {0, keys_[i]}});
  } else {
    for (Tensor* heads : {&problem.query, &problem.key, &problem.value})
      *heads = as_one_item(*heads);
    problem.sequences = packed_sequences(rows_.ranges(queries_[2]), keys_.ranges(capacity));
  }
}

Result Inference::attend_unpaged(Problem problem) const {
  problem.key = heads_of(key_);
  const bool shared = value_.tensor->is_same(*key_.tensor) && !value_.scale.present();
  problem.value = shared ? problem.key : heads_of(value_);
  if (query_rope_.present()) problem.key = with_rope(problem.key, heads_of(key_rope_));
  add_sequences(problem);
  return from_one_item(forward(problem), queries_[0], queries_[2]);
}

Statistics Inference::attend_paged(Problem problem, const Tensor& out) const {
  add_sequences(problem);
  const Pages pages{.table = *table_,
                    .key = cache_of(key_),
                    .key_rope = cache_of(key_rope_),
                    .value = cache_of(value_)};
  return attend_to_pages(op_, problem, pages, out, wants_logsumexp_);
}

std::array<Tensor, 2> Inference::run(const Tensor& target) const {
  Problem problem{
      .query = query_heads(), .scale = named_["scale"].toDouble(), .bias = *bias_, .sink = *sink_};
  masking_.apply(op_, scores_, mask_shape_, problem);

  const Layout out_layout(layouts_.substr(layouts_.find('_') + 1));
  Tensor out;
  Result result;
  if (table_.present()) {
    out = target.defined() && !out_scale_.present()
              ? target
              : problem.query.new_empty(plain(out_layout.shape_of(outputs_)));
    result.out = out_layout.view(out, outputs_[1]);
    result.statistics = attend_paged(std::move(problem), result.out);
  } else {
    result = attend_unpaged(std::move(problem));
    out = out_layout.restore(result.out);
  }
  if (out_scale_.present()) {
    out = out_layout.restore(quantize(result.out, Scaling::kMultiply,
                                      for_channels(*out_scale_, result.out),
                                      for_channels(*out_offset_, result.out)));
  }
  if (!wants_logsumexp_) return {out, {}};
  const Tensor logsumexp =
      result.statistics.logsumexp().masked_fill_(result.statistics.sum.eq(kLargest), kInfinity);
  return {out, Layout(layout_.packed() ? "TND" : "BNSD").restore(logsumexp.unsqueeze(-1))};
}

}  // namespace anynpu::backend::attention
