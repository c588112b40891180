#include <ATen/ops/arange.h>
#include <ATen/ops/bmm.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/mm.h>

#include <limits>

#include "ops/norm/rms_norm.h"
#include "ops/quant/block_quant.h"
#include "torch/npu_ops/cache/rows.h"
#include "torch/npu_ops/core/indices.h"
#include "torch/npu_ops/latent/prolog.h"
#include "torch/npu_ops/matmul/layer.h"
#include "torch/npu_ops/quant/options.h"
#include "torch/npu_ops/rotary/rotary.h"

namespace anynpu::backend::latent {
namespace {

// What a row of zeros, whose scale is 0, can be divided by.
Tensor as_divisor(const Tensor& scales) {
  return scales.clamp_min(std::numeric_limits<float>::min());
}

// Along the last axis, which the scales keep.
Prolog::Scaled with_row_scales(Op& op, const Tensor& values, DType dtype) {
  const Tensor scales = values.abs().amax(-1, /*keepdim=*/true).div_(ops::Codec::of(dtype).largest);
  return {convert_to_codes(op, values.div(as_divisor(scales)), dtype), scales};
}

// [rows, K] in float32, from codes and [rows, K / 32] powers of two.
Tensor mx_values(const Tensor& codes, const Tensor& scales) {
  return codes.to(at::kFloat)
      .unflatten(1, {scales.size(1), -1})
      .mul_(scales.to(at::kFloat).unsqueeze(2))
      .flatten(1);
}

}  // namespace

Tensor Prolog::project(const Scaled& x, const Projection& by) const {
  if (!by.scale.present()) return at::mm(x.values, *by.weight).to(at::kFloat);
  if (weights_ == Weights::kMxFloat8)
    return at::mm(mx_values(x.values, x.scales), mx_values(by.weight->t(), *by.scale).t());
  if (codes_ == kInt8) {
    return matmul::Layer{.weight = *by.weight, .scale = by.scale->flatten()}.apply(
        x.values, kFloat32, x.scales);
  }
  return at::mm(x.values.to(at::kFloat), by.weight->to(at::kFloat)).mul_(x.scales).mul_(*by.scale);
}

Tensor Prolog::normalize(const Tensor& x, In gamma, std::string_view epsilon,
                         std::string_view factor) const {
  const Arguments& given = op_.arguments();
  const Tensor gains = gamma->to(at::kFloat).mul_(given[factor].toOptional<double>().value_or(1));
  ops::Tensor y, rstd;
  ops::rms_norm(op_, op_.dense("x", x), op_.dense(gamma.name, gains), given[epsilon].toDouble(), y,
                rstd);
  return op_.made(y);
}

Tensor Prolog::rotate(const Tensor& heads) const {
  const auto for_heads = [&](In angles) {
    return op_.describe(angles.name, angles->reshape({1, tokens_.numel(), 1, rope_size_}));
  };
  ops::Tensor y;
  rotary::deinterleave_and_rotate(op_, op_.describe("the rope part", heads.unsqueeze(0)),
                                  for_heads(cos_), for_heads(sin_), y);
  return op_.made(y).squeeze(0);
}

Prolog::Scaled Prolog::compress(const Tensor& normalized) const {
  if (weights_ == Weights::kPlain) return {normalized.to(at::kBFloat16), {}};
  if (weights_ != Weights::kMxFloat8)
    return with_row_scales(op_, smooth_.present() ? normalized.mul(*smooth_) : normalized, codes_);
  ops::Tensor codes, scales;
  ops::quantize_mx(op_, op_.dense("the query", normalized.to(at::kBFloat16)), 1, ops::kMxBlock,
                   mx_format_of(codes_), codes, scales);
  return {op_.made(codes), op_.made(scales).flatten(1).view(to_scalar_type(kFloat8E8M0))};
}

Tensor Prolog::slots() const {
  if (!index_.present())
    return at::arange(int64_t{tokens_.numel()}, x_->options().dtype(at::kLong));
  if (!cache_mode_.starts_with("PA_BLK")) return *index_;
  const Tensor blocks =
      checked_indices(op_, *index_, {.low = -1, .bound = latent_cache_.shape[0]},
                      "cache_index must be -1 or within the cache's {bound} blocks, got {value}");
  return cache::slots_in(blocks.unsqueeze(2), block_size_,
                         at::arange(int64_t{block_size_}, blocks.options()))
      .flatten(1)
      .narrow(1, 0, tokens_[1]);
}

// Rows that hold the codes, the rope part and the scales.
Tensor Prolog::packed_rows(const Tensor& latent, const Tensor& rope) const {
  if (clip_.present()) {
    checked_indices(op_, clip_->ne(1).to(at::kInt), {.bound = 1},
                    "k_nope_clip_alpha is not supported unless it is 1");
  }
  const auto [codes, scales] = with_row_scales(op_, latent.unflatten(1, {-1, tile_}), codes_);
  const auto bytes = [](const Tensor& values) {
    return values.flatten(1).contiguous().view(at::kByte);
  };
  return at::cat({bytes(codes), bytes(rope.to(at::kBFloat16)), bytes(scales)}, 1)
      .view(to_scalar_type(codes_));
}

void Prolog::store(const Tensor& latent, const Tensor& rope) const {
  const auto part = [&](const Tensor& rows, In into) -> cache::Paged {
    return {op_.describe("the keys", rows), into, block_size_,
            cache_mode_.ends_with("NZ") ? cache::tile_of(into.dtype) : 0};
  };
  if (cache_ == Cache::kPerTile)
    return cache::copy_rows(op_, slots(), {part(packed_rows(latent, rope), latent_cache_)});
  const auto stored = [&](const Tensor& values, In scale) {
    if (!scale.present()) return values.to(at::kBFloat16);
    return convert_to_codes(
        op_, values.mul(cache_ == Cache::kPerTensor ? scale->flatten()[0] : *scale), codes_);
  };
  cache::copy_rows(op_, slots(),
                   {part(stored(latent, latent_scale_), latent_cache_),
                    part(stored(rope, rope_scale_), rope_cache_)});
}

Prolog::Results Prolog::run() const {
  if (tokens_.empty()) return {};
  const Scaled x{x_->flatten(0, -2), *x_scale_};
  const Tensor key = project(x, key_down_);
  store(normalize(key.narrow(1, 0, key_rank_), key_gamma_, "rmsnorm_epsilon_ckv", "kc_scale"),
        rotate(key.narrow(1, key_rank_, rope_size_).unsqueeze(1)).squeeze(1));

  const Scaled compressed = compress(
      normalize(project(x, query_down_), query_gamma_, "rmsnorm_epsilon_cq", "qc_qr_scale"));
  const Tensor heads = project(compressed, query_up_).unflatten(1, {heads_, -1});
  const Tensor rope = rotate(heads.narrow(2, head_size_, rope_size_));
  const Tensor query =
      at::bmm(heads.narrow(2, 0, head_size_).transpose(0, 1).to(at::kBFloat16), *absorbed_)
          .transpose(0, 1);
  if (cache_ != Cache::kPerTensor) return {{query, {}}, compressed, rope};

  // Attention multiplies the whole score by both scales, the rope's share included.
  const Scaled codes = with_row_scales(op_, query.to(at::kFloat), codes_);
  const Tensor rounded = rope.to(at::kBFloat16).to(at::kFloat);
  return {codes, compressed,
          rounded.mul_(latent_scale_->flatten()[0]).div_(as_divisor(codes.scales))};
}

}  // namespace anynpu::backend::latent
