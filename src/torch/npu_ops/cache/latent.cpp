// The cache of multi-head latent attention.

#include <ATen/ops/arange.h>

#include "ops/core/limits.h"
#include "ops/norm/rms_norm.h"
#include "runtime/rule_table.h"
#include "runtime/settings.h"
#include "torch/npu_ops/cache/rows.h"
#include "torch/npu_ops/core/copies.h"
#include "torch/npu_ops/core/indices.h"
#include "torch/npu_ops/core/record.h"
#include "torch/npu_ops/quant/options.h"
#include "torch/npu_ops/rotary/rotary.h"

namespace anynpu::backend::cache {
namespace {

void check_latent_index(const Op& op, In index, std::string_view mode, Size items, Size length,
                        Size block_size) {
  if (mode == "Norm") return op.check_tensor(index, {kInt64}, {{items, length}});
  if (!mode.starts_with("PA_BLK"))
    return op.check_tensor(index, {kInt64}, {{items * length}, {items, length}});
  op.check(block_size != 0, "the blocks of k_cache must not be empty");
  op.check_tensor(index, {kInt64}, {{items * ((length + block_size - 1) / block_size)}});
}

// Where each of [items, length] tokens goes.
Tensor latent_slots(Op& op, const Tensor& index, std::string_view mode, int64_t items,
                    int64_t length, int64_t blocks, int64_t block_size) {
  if (mode != "Norm" && !mode.starts_with("PA_BLK")) return index;
  const Tensor safe = checked_indices(
      op, index, {.low = -1, .bound = mode == "Norm" ? block_size : blocks * block_size},
      "index must be -1 or within the cache's {bound} slots, got {value}");
  if (mode == "Norm")
    return slots_in(at::arange(items, index.options()).unsqueeze(1), block_size, safe);
  // The index has the first slot of each block that an item fills.
  const Tensor block =
      safe.view({items, (length + block_size - 1) / block_size, 1}).floor_divide(block_size);
  return slots_in(block, block_size, at::arange(block_size, index.options()))
      .flatten(1)
      .narrow(1, 0, length);
}

void kv_rmsnorm_rope_cache(Op& op, In kv, In gamma, In cos, In sin, In index, In k_cache,
                           In ckv_cache, In k_rope_scale, In c_kv_scale, double epsilon,
                           std::string_view mode, Out new_k_cache, Out new_ckv_cache, Out rope,
                           Out latent) {
  op.check_choice("cache_mode", mode,
                  {"Norm", "PA", "PA_BNSD", "PA_NZ", "PA_BLK_BNSD", "PA_BLK_NZ"});
  const bool tiled = mode.ends_with("NZ"), paged = mode != "Norm",
             quantized = k_rope_scale.present() || c_kv_scale.present();
  const bool is_950 = ops::chip_is(k950);
  op.check(is_950 || k_rope_scale.present() == c_kv_scale.present(),
           "k_rope_scale and c_kv_scale must be given together");
  op.check_tensor(kv, kHalves);
  op.check_tensor(gamma, {kv.dtype});
  op.check(kv.rank() == 4 && kv.shape[1] == 1 && gamma.rank() == 1 && gamma.shape[0] < kv.shape[3],
           "kv must be [B, 1, S, D] with D above the length of gamma, got ", kv, " and ", gamma);
  op.limit(rules::kLatentAttentionShape, kv.shape[3] == 576 && gamma.shape[0] == 512, "got ", kv,
           " and ", gamma);
  op.check_rank(k_cache, 4);
  const Size items = kv.shape[0], length = kv.shape[2], blocks = paged ? k_cache.shape[0] : items;
  const Size block_size = k_cache.shape[paged ? 1 : 2], normalized = gamma.shape[0];
  check_latent_index(op, index, mode, items, length, block_size);
  op.check_rank(cos, 4);
  ops::limit_to_newer_chips(op);
  op.limit(rules::kFusedForm, op.traces() || (cos.shape[0] == items && cos.shape[2] == length),
           "cos should have angles for each token, got ", cos, " and ", kv);
  op.limit(rules::kFusedForm, op.traces() || paged || block_size >= length,
           "the cache is shorter than the sequence, got ", k_cache, " and ", kv);

  // Values that will be quantised are not rounded before that.
  const auto columns = [&](In tensor, Size first, Size width) {
    Arg part{{.dtype = quantized ? kFloat32 : kv.dtype,
              .shape = tensor.shape.with_size(-1, width),
              .name = tensor.name}};
    if (!op.traces()) part.value = tensor->narrow(-1, first, width).to(to_scalar_type(part.dtype));
    return part;
  };
  const auto check_cache = [&](In cache, In scale, Size width, Out values) {
    op.check_optional(scale, {kFloat32}, {{width}, {is_950 ? Size(1) : width}});
    const DType codes = is_950 && cache.dtype == kFloat8E4M3 ? kFloat8E4M3 : kInt8;
    op.check_tensor(
        cache, {scale.present() ? codes : kv.dtype},
        {paged ? Shape{blocks, block_size, 1, width} : Shape{blocks, 1, block_size, width}});
    op.check(!tiled || width % tile_of(cache.dtype) == 0, "the last axis of a tiled ", cache.name,
             " must be a multiple of ", tile_of(cache.dtype), ", got shape ", cache.shape);
    Op::result(values, kv.dtype, kv.shape.with_size(3, width));
  };
  check_cache(k_cache, k_rope_scale, kv.shape[3] - normalized, rope);
  check_cache(ckv_cache, c_kv_scale, normalized, latent);
  ops::Tensor y, rstd, rotated;
  ops::rms_norm(op, op.dense(columns(kv, 0, normalized)), op.dense(columns(gamma, 0, normalized)),
                epsilon, y, rstd);
  rotary::deinterleave_and_rotate(op, columns(kv, normalized, rope.shape[3]), cos, sin, rotated);
  new_k_cache = *k_cache;
  new_ckv_cache = *ckv_cache;
  if (op.traces()) return;

  rope = op.made(rotated);
  latent = op.made(y);
  const auto part = [&](const Tensor& values, In cache, In scale) -> Paged {
    Tensor rows = values.flatten(0, 2);
    if (scale.present()) rows = rows.mul(*scale);
    return {op.describe("kv", convert_to_codes(op, rows, cache.dtype)), cache, block_size,
            tiled ? tile_of(cache.dtype) : 0};
  };
  copy_rows(op, latent_slots(op, *index, mode, items, length, blocks, block_size),
            {part(*rope, k_cache, k_rope_scale), part(*latent, ckv_cache, c_kv_scale)});
}

void kv_rmsnorm_rope_cache_v2(Op& op, In kv, In gamma, In cos, In sin, In index, In k_cache,
                              In ckv_cache, In k_rope_scale, In c_kv_scale, double epsilon,
                              std::string_view mode, MaybeInt k_dtype, MaybeInt ckv_dtype, Out rope,
                              Out latent) {
  op.check_dtype_named("k_cache_dtype", k_dtype, k_cache.dtype, {k_cache.dtype});
  op.check_dtype_named("ckv_cache_dtype", ckv_dtype, ckv_cache.dtype, {ckv_cache.dtype});
  Output unused;
  kv_rmsnorm_rope_cache(op, kv, gamma, cos, sin, index, k_cache, ckv_cache, k_rope_scale,
                        c_kv_scale, epsilon, mode, unused, unused, rope, latent);
}

void kv_rmsnorm_rope_cache_functional(Op& op, In kv, In gamma, In cos, In sin, In index, In k_cache,
                                      In ckv_cache, In k_rope_scale, In c_kv_scale, double epsilon,
                                      std::string_view mode, MaybeInt k_dtype, MaybeInt ckv_dtype,
                                      Out rope, Out latent, Out new_k_cache, Out new_ckv_cache) {
  kv_rmsnorm_rope_cache_v2(op, kv, gamma, cos, sin, index, copy_into(op, k_cache, new_k_cache),
                           copy_into(op, ckv_cache, new_ckv_cache), k_rope_scale, c_kv_scale,
                           epsilon, mode, k_dtype, ckv_dtype, rope, latent);
}

constexpr const char* kLatentOptions =
    ", *, Tensor? k_rope_scale=None, Tensor? c_kv_scale=None, Tensor? k_rope_offset=None, Tensor? "
    "c_kv_offset=None, Tensor? v=None, float epsilon=1e-5, str cache_mode='Norm', bool "
    "is_output_kv=False, int? k_cache_dtype=None, int? ckv_cache_dtype=None)";
constexpr std::string_view kLatentExample =
    "half(1, 1, n, 576), half(512), half(1, 1, n, 64), half(1, 1, n, 64), arange(n)[None], half(1, "
    "1, 16, 64), half(1, 1, 16, 512)";

}  // namespace

const Operator kKvRmsNormRopeCache({
    .schema =
        "npu_kv_rmsnorm_rope_cache(Tensor kv, Tensor gamma, Tensor cos, Tensor sin, Tensor index, "
        "Tensor k_cache, Tensor ckv_cache, *, Tensor? k_rope_scale=None, Tensor? c_kv_scale=None, "
        "Tensor? k_rope_offset=None, Tensor? c_kv_offset=None, Tensor? v=None, float epsilon=1e-5, "
        "str cache_mode='Norm', bool is_output_kv=False) -> (Tensor, Tensor, Tensor, Tensor)",
    .summary =
        "Normalises the start of `kv`, rotates the rest, and writes both to their caches, which "
        "with scales are int8, or on a 950 float8. Returns the caches, then the rotated and the "
        "normalised values.",
    .examples = kLatentExample,
    .body = kv_rmsnorm_rope_cache,
    .writes = "k_cache ckv_cache",
    .unsupported = "k_rope_offset c_kv_offset v",
    .hints = "is_output_kv",
    .base_formats = kAllFamilies,
});

const Operator kKvRmsNormRopeCacheV2({
    .schema =
        {"npu_kv_rmsnorm_rope_cache_v2(Tensor kv, Tensor gamma, Tensor cos, Tensor sin, Tensor "
         "index, Tensor(a!) k_cache, Tensor(b!) ckv_cache",
         kLatentOptions, " -> (Tensor, Tensor)"},
    .summary =
        "`npu_kv_rmsnorm_rope_cache`, which returns only the rotated and the normalised values.",
    .examples = kLatentExample,
    .body = kv_rmsnorm_rope_cache_v2,
    .unsupported = "k_rope_offset c_kv_offset v",
    .hints = "is_output_kv",
    .base_formats = kAllFamilies,
});

const Operator kKvRmsNormRopeCacheFunctional({
    .schema =
        {"npu_kv_rmsnorm_rope_cache_v2_functional(Tensor kv, Tensor gamma, Tensor cos, Tensor "
         "sin, Tensor index, Tensor k_cache, Tensor ckv_cache",
         kLatentOptions, " -> (Tensor, Tensor, Tensor, Tensor)"},
    .summary = "`npu_kv_rmsnorm_rope_cache_v2` on copies of the caches, which it returns last.",
    .examples = kLatentExample,
    .body = kv_rmsnorm_rope_cache_functional,
    .unsupported = "k_rope_offset c_kv_offset v",
    .hints = "is_output_kv",
    .base_formats = kAllFamilies,
});

}  // namespace anynpu::backend::cache
