#include <algorithm>
#include <bit>

#include "runtime/rule_table.h"
#include "runtime/settings.h"
#include "torch/device/formats.h"
#include "torch/npu_ops/cache/rows.h"
#include "torch/npu_ops/latent/prolog.h"

namespace anynpu::backend::latent {
namespace {

constexpr int64_t kScaleBlock = 32;  // Of MX scales.

}  // namespace

Prolog::Prolog(Op& op, Weights weights, Cache cache)
    : op_(op),
      weights_(weights),
      cache_(cache),
      codes_(weights >= Weights::kMxFloat8 ? kFloat8E4M3 : kInt8) {
  const DType input = weights >= Weights::kInt8 ? codes_ : kBFloat16;
  op.check_tensor(x_, {input});
  op.check_rank(x_, 2, 3);
  for (const Arg* each : {&absorbed_, &query_gamma_, &sin_}) op.check_tensor(*each, {kBFloat16});
  op.check_rank(absorbed_, 3);
  op.check_rank(query_gamma_, 1);
  op.check_rank(sin_, x_.rank());
  tokens_ = x_.shape.before(-1);
  heads_ = absorbed_.shape[0];
  head_size_ = absorbed_.shape[1];
  key_rank_ = absorbed_.shape[2];
  query_rank_ = query_gamma_.shape[0];
  rope_size_ = sin_.shape[-1];
  const Size hidden = x_.shape[-1];
  op.check(!absorbed_.shape.empty() && query_rank_ > 0 && hidden > 0 && rope_size_ > 0 &&
               rope_size_ % 2 == 0,
           "only the tokens may be empty, and the rope size must be even, got ", x_, ", ",
           absorbed_, ", ", query_gamma_, " and ", sin_);
  op.check_tensor(key_gamma_, {kBFloat16}, {{key_rank_}});
  for (const Arg* each : {&sin_, &cos_})
    op.check_tensor(*each, {kBFloat16}, {tokens_ + Shape{rope_size_}});

  query_down_ = check_projection("weight_dq", "dequant_scale_w_dq", input, {hidden, query_rank_});
  query_up_ = check_projection("weight_uq_qr", "dequant_scale_w_uq_qr",
                               weights == Weights::kPlain ? kBFloat16 : codes_,
                               {query_rank_, heads_ * (head_size_ + rope_size_)});
  key_down_ = check_projection("weight_dkv_kr", "dequant_scale_w_dkv_kr", input,
                               {hidden, key_rank_ + rope_size_});
  const bool mx = weights == Weights::kMxFloat8;
  check_scale(x_scale_, input != kBFloat16, mx ? kFloat8E8M0 : kFloat32,
              {{tokens_.numel(), mx ? hidden / kScaleBlock : Size(1)}});
  check_scale(smooth_, smooth_.present() && !mx && weights != Weights::kPlain, kFloat32,
              {{1, query_rank_}});
  for (const char* name : {"rmsnorm_epsilon_cq", "rmsnorm_epsilon_ckv"}) {
    const double epsilon = op.arguments()[name].toDouble();
    op.check(epsilon >= 0, name, " must not be negative, got ", epsilon);
  }
  check_caches();
  check_cache_scales();
}

Prolog::Projection Prolog::check_projection(std::string_view weight, std::string_view scale,
                                            DType dtype, const Shape& shape) const {
  Projection projection{op_.tensor(weight), op_.tensor(scale)};
  op_.check_tensor(projection.weight, {dtype}, {shape});
  if (weights_ != Weights::kMxFloat8) {
    check_scale(projection.scale, dtype != kBFloat16, kFloat32, {{1, shape[1]}});
    return projection;
  }
  op_.check(shape[0] % (2 * kScaleBlock) == 0, "with MX scales, the rows of ", weight,
            " must be a multiple of 64, got shape ", shape);
  check_scale(projection.scale, true, kFloat8E8M0, {{shape[1], shape[0] / kScaleBlock}});
  return projection;
}

void Prolog::check_scale(In scale, bool needed, DType dtype, ops::Shapes shapes) const {
  if (needed) return op_.check_tensor(scale, {dtype}, shapes);
  op_.no_effect(scale.name, scale.present(), "in this mode of quantisation");
}

void Prolog::check_caches() {
  const bool paged = cache_mode_.starts_with("PA_"), by_block = cache_mode_.starts_with("PA_BLK");
  op_.unsupported("cache_mode", by_block && x_.rank() == 2, "by block, with packed tokens");
  op_.check(paged || (cache_mode_ == "TND") == (x_.rank() == 2), "cache_mode ", cache_mode_,
            " must be the layout of token_x, got shape ", x_.shape);
  op_.check_rank(latent_cache_, paged ? 4 : x_.rank() + 1);
  const Shape slots = paged ? latent_cache_.shape.before(2) : tokens_;
  block_size_ = slots.rank() == 2 ? slots[1] : Size(1);
  const auto check_cache = [&](In cache, DType dtype, Size width) {
    op_.check_tensor(cache, {dtype}, {slots + Shape{1, width}});
    op_.check(!cache_mode_.ends_with("NZ") || width % cache::tile_of(dtype) == 0,
              "the last axis of a tiled ", cache.name, " must be a multiple of ",
              cache::tile_of(dtype), ", got shape ", cache.shape);
  };
  if (cache_ == Cache::kPerTile) {
    tile_ = op_.arguments()["tile_size"].toInt();
    op_.check(tile_ > 0 && key_rank_ % tile_ == 0, "tile_size must divide the ", key_rank_,
              " values of a key, got ", tile_);
    check_cache(latent_cache_, codes_, key_rank_ + 2 * rope_size_ + 4 * (key_rank_ / tile_));
  } else {
    check_cache(latent_cache_, cache_ == Cache::kPlain ? kBFloat16 : codes_, key_rank_);
    check_cache(rope_cache_, cache_ == Cache::kPerChannel ? codes_ : kBFloat16, rope_size_);
  }

  if (!paged) return op_.no_effect("cache_index", "outside a paged cache");
  op_.check(block_size_ != 0, "the blocks of kv_cache must not be empty");
  op_.check_tensor(
      index_, {kInt64},
      {by_block ? Shape{tokens_[0], (tokens_[1] + block_size_ - 1) / block_size_} : tokens_});
}

void Prolog::check_cache_scales() const {
  if (cache_ == Cache::kPerTensor) {
    op_.check(weights_ >= Weights::kInt8, "a cache with one scale needs a quantised token_x");
    check_scale(latent_scale_, true, kFloat32, {{1}, {1, 1}, {1, key_rank_}});
  } else {
    check_scale(latent_scale_, cache_ == Cache::kPerChannel, kFloat32, {{1, key_rank_}});
  }
  check_scale(rope_scale_, cache_ == Cache::kPerChannel, kFloat32, {{1, rope_size_}});
  check_scale(clip_, clip_.present() && cache_ == Cache::kPerTile, kFloat32, {{1}});
}

void Prolog::declare_query(Out query, Out rope, Out scale) const {
  const bool quantized = cache_ == Cache::kPerTensor;
  Op::result(query, quantized ? codes_ : kBFloat16, tokens_ + Shape{heads_, key_rank_});
  Op::result(rope, kBFloat16, tokens_ + Shape{heads_, rope_size_});
  if (quantized) Op::result(scale, kFloat32, {tokens_.numel(), heads_, 1});
}

void Prolog::declare_compressed_query(Out query, Out scale, bool wanted) const {
  const bool mx = weights_ == Weights::kMxFloat8;
  Op::result(query, query_up_.weight.dtype, wanted ? tokens_ + Shape{query_rank_} : Shape{0});
  Op::result(scale, mx ? kFloat8E8M0 : kFloat32,
             wanted && weights_ != Weights::kPlain
                 ? Shape{tokens_.numel(), mx ? query_rank_ / kScaleBlock : Size(1)}
                 : Shape{0});
}

void Prolog::check_limits(bool is_v2) const {
  const auto limit = [&](bool holds, const auto&... parts) {
    op_.limit(rules::kMlaPrologForm, holds, parts...);
  };
  if (op_.traces()) return limit(true, "");
  const int64_t hidden = x_.shape[-1];
  limit(is_v2 ? hidden == 7168 : hidden == 7680 || (hidden % 1024 == 0 && hidden <= 8192), "got ",
        x_);
  limit(x_.rank() == 2 ? !is_v2 || tokens_[0] <= 1 << 20
                       : tokens_[0] <= 65536 && (!is_v2 || tokens_[1] <= 16),
        "got ", x_);
  limit(query_rank_ == 1536 || (!is_v2 && query_rank_ == 2048), "got ", query_down_.weight);
  limit(heads_ <= 128 && std::has_single_bit(static_cast<uint64_t>(heads_)) && key_rank_ == 512 &&
            (head_size_ == 128 || (!is_v2 && head_size_ == 192)),
        "got ", absorbed_);
  limit(rope_size_ == 64, "got ", sin_);
  limit(!cache_mode_.starts_with("PA_") || (is_v2 ? block_size_ == 16 || block_size_ == 128
                                                  : block_size_ % 16 == 0 && block_size_ <= 1024),
        "got ", latent_cache_);
  for (const Projection* each : {&query_down_, &query_up_, &key_down_})
    limit(is_fractal_nz(format_of(*each->weight)), each->weight.name, " is not in FRACTAL_NZ");
  limit(codes_ == kInt8 || settings().chip.family == k950, "only the 950 takes float8");
  limit(cache_ == Cache::kPlain || (weights_ != Weights::kPlain &&
                                    (cache_ != Cache::kPerChannel || weights_ == Weights::kInt8Up)),
        "weight_quant_mode ", static_cast<int>(weights_), " does not go with kv_cache_quant_mode ",
        static_cast<int>(cache_));
}

}  // namespace anynpu::backend::latent
