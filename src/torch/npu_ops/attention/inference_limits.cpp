// The limits in the manuals of the inference operators. Where their pages disagree with each other,
// or with what vllm-ascend and SGLang run, the looser one counts.

#include <bit>

#include "runtime/rule_table.h"
#include "runtime/settings.h"
#include "torch/npu_ops/attention/inference.h"

namespace anynpu::backend::attention {
namespace {

constexpr int64_t kLatentSize = 512;
constexpr int64_t kMaxSpeculativeTokens = 16;

}  // namespace

void Inference::check_limits() const {
  const bool is_score = variant_ == Variant::kScore || variant_ == Variant::kScoreV2;
  if (op_.traces()) {
    // They only warn, when the call runs, so a trace names them and ties itself to none.
    for (const Rule* rule : {&rules::kInferenceAttentionSize, &rules::kInferenceAttentionForm,
                             &rules::kAttentionQuantForm, &rules::kAttentionOldChip}) {
      op_.limit(*rule, true, "");
    }
    if (variant_ != Variant::kPrompt) op_.limit(rules::kPagedAttentionForm, true, "");
    if (is_score) op_.limit(rules::kPackedAttentionHeads, true, "");
    if (is_score) op_.limit(rules::kLatentAttentionForm, true, "");
    return;
  }
  limit_sizes();
  limit_options();
  if (table_.present()) limit_pages();
  if (query_rope_.present()) limit_ropes();
  if (layout_.packed() && !query_rope_.present()) limit_packed_heads();
  if (key_.scale.present() && !query_scale_.present()) limit_cache_scales();
  if (out_scale_.present()) limit_output_scale();
  if ((settings().chip.family & kBeforeA2) == 0) return;
  op_.limit(rules::kAttentionOldChip, !is_score && settings().chip.family == k310P,
            "the manual does not list this chip");
  limit_old_chips();
}

void Inference::limit_sizes() const {
  const auto limit = [&](bool holds, const auto&... parts) {
    op_.limit(rules::kInferenceAttentionSize, holds, parts...);
  };
  const Size heads = queries_[1], size = queries_[3], value_size = value_.heads[3];
  limit(heads <= 256 && size <= kLatentSize, "got ", heads, " heads of size ", size);
  limit(query_rope_.present() || heads <= 64 * kv_heads_, "got ", heads, " heads for ", kv_heads_,
        " of the key");
  limit(value_size == size || (size == 192 && value_size == 128), "the value's heads have size ",
        value_size, " and the key's ", size, ", where only 128 and 192 may differ");
  limit(rows_.count <= (layout_.packed() ? 4096 : 65536), "got ", rows_.count, " sequences");
  if (decodes() && variant_ != Variant::kPrompt) {
    limit(scores_[3] <= 262144, "got ", scores_[3], " keys for one query");
    return;
  }
  limit(max(scores_[2], scores_[3]) <= 20 << 20, "got scores of shape ", scores_);
  limit(size % (key_.scale.present() ? 32 : 8) == 0, "got heads of size ", size);
  limit(size % 16 == 0 || queries_[0] <= 128, "got ", queries_[0],
        " sequences, where heads of size ", size, " allow 128");
  limit(variant_ != Variant::kPrompt || !layouts_.starts_with("BS") || heads * size < 65535,
        "a token has ", heads * size, " values, where this layout allows 65,534");
}

void Inference::limit_packed_heads() const {
  const Size size = queries_[3], value_size = value_.heads[3];
  const bool usual = size == value_size ? size == 64 || size == 128 || size == 192
                                        : size == 192 && value_size == 128;
  const bool wide =
      size == 256 && value_size == 256 && table_.present() && named_.integer("block_size") == 128;
  op_.limit(rules::kPackedAttentionHeads, usual || wide, "when layout is TND, queryD(", size,
            "), keyD(", size, ") and valueD(", value_size, ") are not head sizes that it takes");
  op_.limit(rules::kPackedAttentionHeads, !layouts_.starts_with("NTD") || value_size != 192,
            "the layout NTD takes no values of size 192");
}

void Inference::limit_options() const {
  const auto limit = [&](bool holds, const auto&... parts) {
    op_.limit(rules::kInferenceAttentionForm, holds, parts...);
  };
  const bool quantized = key_.scale.present() || out_scale_.present();
  const int64_t precision = named_.integer("inner_precise");
  limit(precision >= 0 && precision <= (decodes() ? 1 : 3),
        "inner_precise must be 0 to 3, and 0 or 1 for one query, got ", precision);
  limit(layouts_ != "BNSD_BSND" || !decodes() || variant_ == Variant::kPrompt,
        "the layout BNSD_BSND is for more than one query");
  if (masking_.by_score()) {
    limit(mask_shape_[1] == 1, "got an atten_mask for each head, of shape ", masking_.mask.shape);
    limit(masking_.mask.rank() > 2 || !query_rope_.present(),
          "with rope parts, a full atten_mask has 3 or 4 axes, got shape ", masking_.mask.shape);
  }
  if (bias_.present()) {
    limit(!layout_.packed() && !query_rope_.present(),
          "got pse_shift with packed sequences or rope parts");
    limit(!decodes() || queries_[3] % 16 == 0,
          "for one query, pse_shift needs a head size that is a multiple of 16, got ", queries_[3]);
  }
  if (sink_.present()) {
    limit(layout_.packed() && sink_.dtype == kBFloat16 && value_.heads[3] <= 128,
          "got a learnable_sink of ", sink_.dtype, " in the layout ", layouts_,
          ", for values of size ", value_.heads[3]);
    limit(!quantized && !bias_.present(), "got learnable_sink with quantisation or pse_shift");
  }
}

void Inference::limit_pages() const {
  const auto limit = [&](bool holds, const auto&... parts) {
    op_.limit(rules::kPagedAttentionForm, holds, parts...);
  };
  const int64_t block_size = named_.integer("block_size");
  const Arg& cache = key_.tensor;
  const bool flexible = layout_.packed() || query_rope_.present();
  const int64_t decoding_step = key_.scale.present() ? 32 : 16;
  limit(block_size % (flexible || decodes() ? decoding_step : 128) == 0 &&
            block_size <= (flexible ? 1024 : 512),
        "got block_size ", block_size);
  limit(cache.rank() != 3 || cache.shape[2] <= 65535,
        "a token of a cache with 3 axes has at most 65,535 values, got ", cache);
  limit(cache.rank() != 4 || flexible || !layouts_.starts_with("BS"),
        "the layouts BSH and BSND take no cache with 4 axes, got ", cache);
  limit(cache.rank() != 5 || query_rope_.present() || key_.scale.present(),
        "a tiled cache is for rope parts or int8, got ", cache);
  limit(!decodes() || flexible || cache.numel() <= INT32_MAX,
        "a cache has fewer than 2^31 values, got ", cache);

  int64_t blocks = 0;
  for (int64_t i = 0; i < keys_.count; ++i) blocks += (keys_[i] + block_size - 1) / block_size;
  limit(blocks <= cache.shape[0], "the sequences have ", blocks, " blocks in all, and the cache ",
        cache.shape[0]);

  const Size room = table_.shape[1] * block_size;
  const auto covers_table = [&](In values) {
    limit(values.shape[-1] >= room, "block_table has room for ", room, " keys, got ", values);
  };
  if (masking_.by_score()) covers_table(masking_.mask);
  if (bias_.present()) covers_table(bias_);
  if (value_.per_token) covers_table(value_.scale);
}

void Inference::limit_ropes() const {
  const auto limit = [&](bool holds, const auto&... parts) {
    op_.limit(rules::kLatentAttentionForm, holds, parts...);
  };
  const Size heads = queries_[1], size = queries_[3];
  const Size rope_size = layout_.check(op_, query_rope_, heads)[3];
  limit((size == 128 || size == kLatentSize) && value_.heads[3] == size && rope_size == 64,
        "got heads of size ", size, " + ", rope_size, ", and values of ", value_.heads[3]);
  limit(!out_scale_.present() && (query_scale_.present() || !key_.scale.present()),
        "rope parts go with no int8 output, and with an int8 cache only for an int8 query");
  const bool is_latent = size == kLatentSize;
  const bool heads_first = layouts_.ends_with("NBSD") || layouts_ == "TND_NTD";
  const bool plain_layout = layouts_.size() <= 4 && layouts_[0] != 'N';
  limit(is_latent ? plain_layout || heads_first : !heads_first, "heads of size ", size,
        " do not take the layout ", layouts_);
  if (!is_latent) return limit(!query_scale_.present(), "an 8-bit query has heads of size 512");

  limit(kv_heads_ == 1 && heads <= 128 && std::has_single_bit(static_cast<uint64_t>(heads)), "got ",
        heads, " heads for ", kv_heads_, " of the key");
  limit(scores_[2] <= kMaxSpeculativeTokens, "got ", scores_[2], " queries in a sequence");
  const int64_t mode = named_.integer("sparse_mode");
  limit(mode != 1 && mode != 2, "heads of size 512 take sparse_mode 0, 3 or 4, got ", mode);
}

void Inference::limit_cache_scales() const {
  const auto limit = [&](bool holds, const auto&... parts) {
    op_.limit(rules::kAttentionQuantForm, holds, parts...);
  };
  limit(!layout_.packed(), "got an int8 cache in the layout ", layouts_);
  for (const Operand* each : {&key_, &value_}) {
    const DType dtype = each->per_token ? kFloat32 : dtype_;
    limit(each->scale.dtype == dtype, each->scale.name, " must be ", dtype, ", got ",
          each->scale.dtype);
    limit(!each->offset.present() ||
              (each->offset.dtype == each->scale.dtype && each->offset.shape == each->scale.shape),
          each->offset.name, " must have the dtype and the shape of its scale, got ", each->offset);
  }
  limit(key_.offset.present() == value_.offset.present(),
        "the key and the value must both have an offset, or neither");
  limit(key_.per_token == value_.per_token ? key_.scale.shape == value_.scale.shape
                                           : value_.per_token && decodes() && dtype_ == kFloat16,
        "the key's and the value's scales must be of one kind, got ", key_.scale, " and ",
        value_.scale);
  if (key_.tensor.rank() == 5) {
    const int64_t block_size = named_.integer("block_size");
    limit(dtype_ == kBFloat16 && queries_[3] == 128 && (block_size == 128 || block_size == 512) &&
              !key_.half && !key_.offset.present() && !bias_.present() && !out_scale_.present(),
          "a tiled int8 cache takes bfloat16 heads of size 128, blocks of 128 or 512, a scale each "
          "for key and value, and no offset, bias or int8 output");
  } else if (!decodes()) {
    limit(!table_.present(), "for several queries, a paged int8 cache must be tiled");
  }
  if (decodes()) return;
  limit(key_.half ? dtype_ == kFloat16 && !key_.per_token
                  : dtype_ == kBFloat16 && scores_[2] <= kMaxSpeculativeTokens,
        "got ", scores_[2], " queries of ", dtype_, " with ", key_.scale.name);
}

void Inference::limit_output_scale() const {
  const auto limit = [&](bool holds, const auto&... parts) {
    op_.limit(rules::kAttentionQuantForm, holds, parts...);
  };
  limit(out_scale_.dtype == kFloat32 || (out_scale_.dtype == kBFloat16 && dtype_ == kBFloat16),
        out_scale_.name, " must be float32, or bfloat16 like the query, got ", out_scale_.dtype);
  limit(!layout_.packed() || variant_ == Variant::kScoreV2, "got an int8 output in the layout ",
        layouts_);
  limit(out_scale_.numel() == 1 || decodes() || (outputs_[3] % 32 == 0 && !wants_logsumexp_),
        "a scale for each channel takes heads that are a multiple of 32, and no logsumexp");
  const Band& band = masking_.band;
  limit(!masking_.band_ends_at_last_key || (band.low <= 0 && band.high >= 0),
        "an int8 output takes no negative window");
  if (!out_offset_.present()) return;
  limit(out_offset_.dtype == out_scale_.dtype && out_offset_.shape == out_scale_.shape,
        out_offset_.name, " must have the dtype and the shape of its scale, got ", out_offset_);
  for (int64_t i = 0; i < rows_.count; ++i) {
    const Band seen = band.shifted(masking_.band_ends_at_last_key ? keys_[i] - rows_[i] : Size(0));
    limit(rows_[i] == 0 || (seen.high >= 0 && rows_[i] + seen.low <= keys_[i]), "with ",
          out_offset_.name, ", every query must see a key, which those of sequence ", i, " do not");
  }
}

void Inference::limit_old_chips() const {
  const auto limit = [&](bool holds, const auto&... parts) {
    op_.limit(rules::kAttentionOldChip, holds, parts...);
  };
  const bool is_prompt = variant_ == Variant::kPrompt;
  limit(queries_[0] <= (is_prompt ? 128 : 256) &&
            max(scores_[2], scores_[3]) <= (is_prompt ? 65535 : 65536),
        "got scores of shape ", scores_);
  limit(!bias_.present() && !out_scale_.present(), "got pse_shift or quant_scale2");
  if (!is_prompt) return;
  for (const char* name :
       {"actual_seq_lengths", "actual_seq_lengths_kv", "pre_tokens", "sparse_mode"}) {
    limit(!named_.given(name), "got ", name);
  }
  limit(kv_heads_ == queries_[1], "got num_key_value_heads ", kv_heads_);
  const int64_t after = named_.integer("next_tokens");
  limit(after == 0 || after == INT32_MAX, "got next_tokens ", after);
}

}  // namespace anynpu::backend::attention
