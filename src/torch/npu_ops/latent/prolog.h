#pragma once

#include <string_view>

#include "torch/npu_ops/core/op.h"

namespace anynpu::backend::latent {

// All that multi-head latent attention does before it attends: the projections, norms and
// rotations that give the absorbed queries, and the writes to the caches. The constructor is its
// plan, and reads the arguments by name.
class Prolog {
 public:
  // These are the values of weight_quant_mode and kv_cache_quant_mode.
  enum class Weights : uint8_t { kPlain, kInt8Up, kInt8, kMxFloat8, kFloat8 };
  enum class Cache : uint8_t { kPlain, kPerTensor, kPerChannel, kPerTile };

  // Values and, if they are 8-bit codes, the scales of their rows.
  struct Scaled {
    Tensor values, scales;
  };
  struct Results {
    Scaled query, compressed_query;
    Tensor query_rope;
  };

  Prolog(Op& op, Weights weights, Cache cache);

  // The scale is declared only if the values have one.
  void declare_query(Out query, Out rope, Out scale) const;
  void declare_compressed_query(Out query, Out scale, bool wanted) const;
  // Makes run() write to these in place of the caches.
  void redirect(const Tensor& latent_cache, const Tensor& rope_cache) {
    latent_cache_.value = latent_cache;
    rope_cache_.value = rope_cache;
  }
  Results run() const;

  void check_limits(bool is_v2) const;

 private:
  struct Projection {
    Arg weight, scale;  // The weight is [K, N].
  };

  Projection check_projection(std::string_view weight, std::string_view scale, DType dtype,
                              const Shape& shape) const;
  void check_scale(In scale, bool needed, DType dtype, ops::Shapes shapes) const;
  void check_caches();
  void check_cache_scales() const;

  Tensor project(const Scaled& x, const Projection& by) const;
  Tensor normalize(const Tensor& x, In gamma, std::string_view epsilon,
                   std::string_view factor) const;
  Tensor rotate(const Tensor& heads) const;
  Scaled compress(const Tensor& normalized) const;
  Tensor slots() const;
  Tensor packed_rows(const Tensor& latent, const Tensor& rope) const;
  void store(const Tensor& latent, const Tensor& rope) const;

  Op& op_;
  Weights weights_;
  Cache cache_;
  DType codes_;  // The dtype of whatever is quantised.
  std::string_view cache_mode_ = op_.arguments()["cache_mode"].toStringView();
  Arg x_ = op_.tensor("token_x"), x_scale_ = op_.tensor("dequant_scale_x");
  Arg absorbed_ = op_.tensor("weight_uk"), smooth_ = op_.tensor("smooth_scales_cq");
  Arg query_gamma_ = op_.tensor("rmsnorm_gamma_cq"), key_gamma_ = op_.tensor("rmsnorm_gamma_ckv");
  Arg sin_ = op_.tensor("rope_sin"), cos_ = op_.tensor("rope_cos");
  Arg latent_cache_ = op_.tensor("kv_cache"), rope_cache_ = op_.tensor("kr_cache");
  Arg latent_scale_ = op_.tensor("quant_scale_ckv"), rope_scale_ = op_.tensor("quant_scale_ckr");
  Arg index_ = op_.tensor("cache_index"), clip_ = op_.tensor("k_nope_clip_alpha");
  Projection query_down_, query_up_, key_down_;
  Shape tokens_;  // [T] or [B, S]
  Size heads_, head_size_, rope_size_, query_rank_, key_rank_, block_size_;
  int64_t tile_ = 0;
};

}  // namespace anynpu::backend::latent
