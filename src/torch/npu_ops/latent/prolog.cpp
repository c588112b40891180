// The records of MLA's prologues.

#include "torch/npu_ops/latent/prolog.h"

#include "runtime/settings.h"
#include "torch/npu_ops/core/copies.h"
#include "torch/npu_ops/core/record.h"

namespace anynpu::backend::latent {
namespace {

using Weights = Prolog::Weights;
using Cache = Prolog::Cache;

// This version takes its modes from the dtypes.
void prolog_v2(Op& op, Out query, Out rope, Out latent_cache, Out rope_cache, Out scale) {
  op.check_choice("cache_mode", op.arguments()["cache_mode"].toStringView(), {"PA_BSND", "PA_NZ"});
  const auto is_int8 = [&](std::string_view name) { return op.tensor(name).dtype == kInt8; };
  Weights weights = is_int8("weight_uq_qr") ? Weights::kInt8Up : Weights::kPlain;
  Cache cache = Cache::kPerChannel;
  if (is_int8("token_x")) {
    weights = Weights::kInt8;
    cache = Cache::kPerTensor;
  }
  const Prolog prolog(op, weights, is_int8("kv_cache") ? cache : Cache::kPlain);
  prolog.check_limits(/*is_v2=*/true);
  prolog.declare_query(query, rope, scale);
  const bool has_scale = scale.present();
  if (!has_scale) Op::result(scale, kFloat32, {1});
  latent_cache = op.arguments().tensor("kv_cache");
  rope_cache = op.arguments().tensor("kr_cache");
  if (op.traces()) return;

  const Prolog::Results results = prolog.run();
  query = results.query.values;
  rope = results.query_rope;
  scale = has_scale ? results.query.scales : latent_cache->new_zeros({1}, at::kFloat);
}

void prolog_v1(Op& op, Out query, Out rope, Out latent_cache, Out rope_cache) {
  op.check_tensor(op.tensor("token_x"), {kBFloat16});
  Output unused;
  prolog_v2(op, query, rope, latent_cache, rope_cache, unused);
}

Prolog plan_v3(Op& op) {
  const Arguments& given = op.arguments();
  op.check_choice("cache_mode", given["cache_mode"].toStringView(),
                  {"PA_BSND", "PA_NZ", "PA_BLK_BSND", "PA_BLK_NZ", "BSND", "TND"});
  const int64_t weight_mode = given["weight_quant_mode"].toInt(),
                cache_mode = given["kv_cache_quant_mode"].toInt();
  op.unsupported("weight_quant_mode", weight_mode == 5, "as 5, for HiFloat8");
  op.check_between("weight_quant_mode", weight_mode, 0, 4);
  op.check_between("kv_cache_quant_mode", cache_mode, 0, 3);
  const auto weights = static_cast<Weights>(weight_mode);
  const auto cache = static_cast<Cache>(cache_mode);
  op.check(weights != Weights::kMxFloat8 || settings().chip.family == k950,
           "When weight_quant_mode is 3, not support on this soc version");
  const auto follows_cache = [&](std::string_view name, bool set) {
    op.check(given[name].toInt() == (set ? 1 : 0), name, " must be ", set ? 1 : 0,
             " with kv_cache_quant_mode ", cache_mode, ", got ", given[name].toInt());
  };
  follows_cache("query_quant_mode", cache == Cache::kPerTensor);
  follows_cache("ckvkr_repo_mode", cache == Cache::kPerTile);
  follows_cache("quant_scale_repo_mode", cache == Cache::kPerTile);

  return {op, weights, cache};
}

void run_v3(const Op& op, const Prolog& prolog, Out query, Out rope, Out scale, Out compressed,
            Out compressed_scale) {
  prolog.check_limits(/*is_v2=*/false);
  prolog.declare_query(query, rope, scale);
  Op::or_empty(scale, kFloat32);
  const bool wants_compressed = op.arguments().given("query_norm_flag");
  prolog.declare_compressed_query(compressed, compressed_scale, wants_compressed);
  if (op.traces()) return;

  const Prolog::Results results = prolog.run();
  query = results.query.values;
  rope = results.query_rope;
  scale = results.query.scales;
  if (!wants_compressed) return;
  compressed = results.compressed_query.values;
  compressed_scale = results.compressed_query.scales;
}

void prolog_v3(Op& op, Out query, Out rope, Out scale, Out compressed, Out compressed_scale) {
  run_v3(op, plan_v3(op), query, rope, scale, compressed, compressed_scale);
}

void prolog_v3_functional(Op& op, Out query, Out rope, Out scale, Out compressed,
                          Out compressed_scale, Out latent_cache, Out rope_cache) {
  Prolog prolog = plan_v3(op);
  copy_into(op, op.tensor("kv_cache"), latent_cache);
  copy_into(op, op.tensor("kr_cache"), rope_cache);
  prolog.redirect(*latent_cache, *rope_cache);
  run_v3(op, prolog, query, rope, scale, compressed, compressed_scale);
}

#define ANYNPU_PROLOG_WEIGHTS                                                                  \
  "(Tensor token_x, Tensor weight_dq, Tensor weight_uq_qr, Tensor weight_uk, Tensor "          \
  "weight_dkv_kr, Tensor rmsnorm_gamma_cq, Tensor rmsnorm_gamma_ckv, Tensor rope_sin, Tensor " \
  "rope_cos, "
#define ANYNPU_PROLOG_SCALES                                                  \
  "Tensor? dequant_scale_x=None, Tensor? dequant_scale_w_dq=None, Tensor? "   \
  "dequant_scale_w_uq_qr=None, Tensor? dequant_scale_w_dkv_kr=None, Tensor? " \
  "quant_scale_ckv=None, Tensor? quant_scale_ckr=None, Tensor? smooth_scales_cq=None, "

constexpr const char* kV2Arguments = ANYNPU_PROLOG_WEIGHTS
    "Tensor cache_index, Tensor kv_cache, Tensor kr_cache, *, " ANYNPU_PROLOG_SCALES
    "float rmsnorm_epsilon_cq=1e-05, float rmsnorm_epsilon_ckv=1e-05, str "
    "cache_mode=\"PA_BSND\") -> (Tensor, Tensor, Tensor kv_cache, Tensor kr_cache";
constexpr std::string_view kV2Example =
    "*(half(*shape).bfloat16() for shape in [(n, 32), (32, 16), (16, 48), (2, 16, 32), (32, 40), "
    "(16,), (32,), (n, 8), (n, 8)]), arange(n), half(2, 16, 1, 32).bfloat16(), half(2, 16, 1, "
    "8).bfloat16()";
constexpr const char* kV3Options =
    ", *, Tensor? cache_index=None, " ANYNPU_PROLOG_SCALES
    "Tensor? actual_seq_len=None, Tensor? k_nope_clip_alpha=None, float rmsnorm_epsilon_cq=1e-05, "
    "float rmsnorm_epsilon_ckv=1e-05, str cache_mode=\"PA_BSND\", bool query_norm_flag=False, int "
    "weight_quant_mode=0, int kv_cache_quant_mode=0, int query_quant_mode=0, int "
    "ckvkr_repo_mode=0, int quant_scale_repo_mode=0, int tile_size=128, float qc_qr_scale=1.0, "
    "float kc_scale=1.0, int? token_x_dtype=None, int? weight_dq_dtype=None, int? "
    "weight_uq_qr_dtype=None, int? weight_dkv_kr_dtype=None, int? kv_cache_dtype=None) -> (Tensor, "
    "Tensor, Tensor, Tensor, Tensor";
constexpr std::string_view kV3Unsupported =
    "actual_seq_len token_x_dtype weight_dq_dtype weight_uq_qr_dtype weight_dkv_kr_dtype "
    "kv_cache_dtype";
constexpr std::string_view kV3Examples =
    "*(half(*shape).bfloat16() for shape in [(n, 32), (32, 16), (16, 48), (2, 16, 32), (32, 40), "
    "(16,), (32,), (n, 8), (n, 8), (2, 16, 1, 32), (2, 16, 1, 8)]), cache_index=arange(n)\n"
    "half(n, 32).bfloat16(), half(32, 16).bfloat16(), int8(16, 48), *(half(*shape).bfloat16() for "
    "shape in [(2, 16, 32), (32, 40), (16,), (32,), (n, 8), (n, 8)]), int8(2, 16, 1, 56), "
    "half(2, 16, 1, 8).bfloat16(), cache_index=arange(n), dequant_scale_w_uq_qr=full(1, 48), "
    "weight_quant_mode=1, kv_cache_quant_mode=3, ckvkr_repo_mode=1, quant_scale_repo_mode=1, "
    "tile_size=16, query_norm_flag=True";

}  // namespace

const Operator kMlaProlog({
    .schema = {"npu_mla_prolog", kV2Arguments, ")"},
    .summary = "`npu_mla_prolog_v2` for a bfloat16 `token_x`, without its last result.",
    .examples = kV2Example,
    .body = prolog_v1,
    .chips = kA2 | kA3,
    .writes = "kv_cache kr_cache",
    .deprecated = "npu_mla_prolog_v3",
});

const Operator kMlaPrologV2({
    .schema = {"npu_mla_prolog_v2", kV2Arguments, ", Tensor)"},
    .summary = "`npu_mla_prolog_v3` with its modes given by the dtypes. Returns the query, its "
               "rope part, both caches, and the query's scales.",
    .examples = kV2Example,
    .body = prolog_v2,
    .chips = kA2 | kA3,
    .writes = "kv_cache kr_cache",
    .deprecated = "npu_mla_prolog_v3",
});

const Operator kMlaPrologV3({
    .schema = {"npu_mla_prolog_v3" ANYNPU_PROLOG_WEIGHTS "Tensor(a!) kv_cache, Tensor(b!) kr_cache",
               kV3Options, ")"},
    .summary = "MLA's projections, norms and rotations, and its writes to the caches. Returns the "
               "absorbed query, its rope part and its scales, and if asked the compressed query "
               "and its scales.",
    .examples = kV3Examples,
    .body = prolog_v3,
    .chips = kFromA2,
    .unsupported = kV3Unsupported,
});

const Operator kMlaPrologV3Functional({
    .schema = {"npu_mla_prolog_v3_functional" ANYNPU_PROLOG_WEIGHTS
               "Tensor kv_cache, Tensor kr_cache",
               kV3Options, ", Tensor, Tensor)"},
    .summary = "`npu_mla_prolog_v3` on copies of the caches, which it returns last.",
    .examples = kV3Examples,
    .body = prolog_v3_functional,
    .chips = kFromA2,
    .unsupported = kV3Unsupported,
});

}  // namespace anynpu::backend::latent
