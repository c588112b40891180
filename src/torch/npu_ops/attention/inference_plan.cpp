#include "torch/npu_ops/attention/inference.h"

#include "runtime/rule_table.h"

namespace anynpu::backend::attention {
namespace {

struct QuantNames {
  std::string_view scale, offset, mode;
};

constexpr QuantNames kSharedQuant{"antiquant_scale", "antiquant_offset", "antiquant_mode"};
constexpr std::array kOwnQuant{
    QuantNames{"key_antiquant_scale", "key_antiquant_offset", "key_antiquant_mode"},
    QuantNames{"value_antiquant_scale", "value_antiquant_offset", "value_antiquant_mode"}};

}  // namespace

Inference::Inference(Op& op, Variant variant, std::span<const Rename> renames)
    : op_(op),
      named_{op, renames},
      variant_(variant),
      layouts_(check_layouts()),
      layout_(layouts_.substr(0, layouts_.find('_'))),
      query_(op.tensor("query")),
      query_rope_(op.tensor("query_rope")),
      query_scale_(op.tensor("dequant_scale_query")),
      table_(op.tensor("block_table")),
      bias_(op.tensor("pse_shift")),
      sink_(op.tensor("learnable_sink")),
      out_scale_(named_.tensor("quant_scale2")),
      out_offset_(named_.tensor("quant_offset2")),
      dtype_(check_query()),
      wants_logsumexp_(named_.given("softmax_lse_flag")) {
  queries_ = layout_.check(op, query_, named_.integer("num_heads"));
  op.check(variant != Variant::kIncre || queries_[2] == 1,
           "query must have one token for each item, got shape ", query_.shape);
  const int64_t kv_heads = named_.integer("num_key_value_heads");
  op.check(kv_heads >= 0, "num_key_value_heads must not be negative, got ", kv_heads);
  kv_heads_ = kv_heads == 0 ? queries_[1] : Size(kv_heads);
  if (query_scale_.present()) {
    op.check_tensor(op.tensor("key"), {query_.dtype});
  } else {
    op.check_tensor(op.tensor("key"), {dtype_, kInt8});
  }
  op.check_tensor(op.tensor("value"), {op.tensor("key").dtype});

  // A single query token is always a real one.
  rows_ = decodes() ? Lengths{{1}, queries_[0]} : check_tokens("actual_seq_lengths", queries_[2]);
  for (const Size length : named_.sizes("actual_seq_lengths")) {
    op.check(length >= 0, named_.name("actual_seq_lengths"), " must not be negative, got ", length);
  }
  if (table_.present()) {
    op.check(named_.given("actual_seq_lengths_kv"), named_.name("actual_seq_lengths_kv"),
             " is required with block_table");
    keys_ = check_lengths("actual_seq_lengths_kv", rows_.count, Band::kUnbounded);
    check_block_table(op, table_, named_.integer("block_size"), keys_);
  }
  key_ = check_operand("key", 0);
  value_ = check_operand("value", 1);
  check_operands(op, queries_, key_.heads, value_.heads);
  if (!table_.present()) keys_ = check_tokens("actual_seq_lengths_kv", key_.heads[2]);
  scores_ = check_scores(op, rows_, keys_, queries_[1]);
  check_padding();
  check_ropes();
  check_query_scale();
  check_masks();
  op.check_optional(sink_, kFloats, {{queries_[1]}});

  outputs_ = queries_.with_size(3, value_.heads[3]);
  const DType dtype = out_scale_.present() ? kInt8 : dtype_;
  op.check_dtype_named("out_dtype", named_["out_dtype"].toOptional<int64_t>(), dtype, {dtype});
  op.unsupported(out_offset_.name, out_offset_.present() && !out_scale_.present(),
                 "without a scale");
  for (const Arg* each : {&out_scale_, &out_offset_}) {
    op.check_optional(*each, kFloats);
    check_channels(*each, each->shape, outputs_);
  }
  check_limits();
}

void Inference::declare(Out out, Out logsumexp) const {
  Op::result(out, out_scale_.present() ? kInt8 : dtype_,
             Layout(layouts_.substr(layouts_.find('_') + 1)).shape_of(outputs_));
  Op::result(logsumexp, kFloat32,
             wants_logsumexp_
                 ? Layout(layout_.packed() ? "TND" : "BNSD").shape_of(queries_.with_size(3, 1))
                 : Shape{0});
}

std::string Inference::check_layouts() const {
  if (variant_ == Variant::kIncre) return check_layout(op_, {"BSH", "BSND", "BNSD"});
  if (variant_ == Variant::kPrompt)
    return check_layout(op_, {"BSH", "BSND", "BNSD", "NSD", "BNSD_BSND"});
  return check_layout(
      op_, {"BSH", "BSND", "BNSD", "TND", "NTD", "NSD", "BNSD_BSND", "BSH_BNSD", "BSND_BNSD",
            "BSH_NBSD", "BSND_NBSD", "BNSD_NBSD", "TND_NTD", "NTD_TND"});
}

DType Inference::check_query() const {
  if (!query_scale_.present()) {
    op_.check_tensor(query_, kHalves);
    return query_.dtype;
  }
  op_.check_tensor(query_, {kInt8, kFloat8E4M3});
  op_.unsupported(query_scale_.name, !query_rope_.present(), "without query_rope");
  op_.check_tensor(query_rope_, kHalves);
  return query_rope_.dtype;
}

// None is `full`, and a single entry stands for every sequence.
Lengths Inference::check_lengths(std::string_view name, Size count, Size full) const {
  Sizes given = named_.sizes(name);
  if (given.empty()) return {{full}, count};
  if (given.size() > 1) {
    op_.check(given.size() >= count, named_.name(name), " must have 1 or ", count, " entries, got ",
              given.size());
    given = given.first(int64_t{count});
  }
  for (const Size value : given) op_.check_between(named_.name(name), value, 0, full);
  return {{given.begin(), given.end()}, count};
}

// Along the packed axis, or from the start of each item.
Lengths Inference::check_tokens(std::string_view name, Size tokens) const {
  return layout_.packed() ? Lengths::from_ends(op_, named_.name(name), named_.sizes(name), tokens)
                          : check_lengths(name, queries_[0], tokens);
}

Shape Inference::check_heads(In tensor) const {
  if (!table_.present()) return layout_.check(op_, tensor, kv_heads_);
  const int64_t block_size = named_.integer("block_size");
  op_.check_rank(tensor, 3, 5);
  const Shape& shape = tensor.shape;
  op_.check(!shape.empty() && shape[-2] == block_size &&
                (tensor.rank() == 3 ? shape[2] % kv_heads_ == 0 : shape[1] == kv_heads_),
            "with block_table, ", tensor.name,
            " must be [blocks, block_size, Nkv * D], [blocks, Nkv, block_size, D] or "
            "[blocks, Nkv, D / 16, block_size, 16] where block_size is ",
            block_size, " and Nkv is ", kv_heads_, ", got shape ", shape);
  op_.check(shape[0] == op_.tensor("key").shape[0], tensor.name,
            " must have as many blocks as key, got shape ", shape);
  const Size head_size = tensor.rank() == 3 ? shape[2] / kv_heads_
                                            : shape[-1] * (tensor.rank() == 5 ? shape[2] : Size(1));
  return {queries_[0], kv_heads_, keys_.longest(), head_size};
}

Inference::Operand Inference::check_operand(std::string_view name, int64_t half) const {
  Operand operand{.tensor = op_.tensor(name)};
  operand.heads = check_heads(operand.tensor);
  const bool shared = !named_.given(kOwnQuant.at(half).scale) && variant_ != Variant::kScoreV2;
  const QuantNames& names = shared ? kSharedQuant : kOwnQuant.at(half);
  operand.scale = named_.tensor(names.scale);
  operand.offset = named_.tensor(names.offset);
  op_.check((operand.tensor.dtype != dtype_) == operand.scale.present(), operand.scale.name,
            " must be given if and only if ", name, " is int8 or float8");
  for (const QuantNames& form : {kSharedQuant, kOwnQuant.at(half)}) {
    if (!named_.given(form.scale)) op_.no_effect(named_.name(form.offset), "without its scale");
  }
  if (named_.given(kOwnQuant[0].scale) && named_.given(kOwnQuant[1].scale)) {
    op_.no_effect(kSharedQuant.scale, named_.given(kSharedQuant.scale),
                  "when key and value have scales of their own");
  }
  if (!operand.scale.present()) return operand;

  const int64_t mode = named_.integer(names.mode);
  op_.unsupported(named_.name(names.mode), mode != 0 && mode != 1, "unless 0 or 1");
  operand.per_token = mode == 1;
  if (shared) operand.half = half;
  for (const Arg* values : {&operand.scale, &operand.offset}) {
    if (!values->present()) continue;
    op_.check_tensor(*values, kFloats);
    op_.check(!shared || (values->rank() > 0 && values->shape[0] == 2), values->name,
              " must hold the key's and the value's along its first axis, got shape ",
              values->shape);
    const Shape own = values->shape.from(shared ? 1 : 0);
    const Size items = table_.present() ? rows_.count : queries_[0], tokens = operand.heads[2];
    if (!operand.per_token) check_channels(*values, own, operand.heads);
    op_.check(!operand.per_token ||
                  (own.rank() > 0 && own[-1] >= tokens && own.before(-1).numel() == items),
              values->name, " must have ", tokens, " values for each of ", items,
              " items, got shape ", own);
  }
  return operand;
}

void Inference::check_channels(In values, const Shape& shape, const Shape& heads) const {
  op_.check(shape.numel() == 1 || shape.numel() == heads[1] * heads[3], values.name,
            " must have 1 or ", heads[1], " x ", heads[3], " values, got shape ", shape);
}

void Inference::check_ropes() {
  key_rope_.tensor = op_.tensor("key_rope");
  const Arg& key_rope = key_rope_.tensor;
  if (!query_rope_.present() && !key_rope.present()) return;
  op_.check_tensor(query_rope_, {dtype_});
  op_.check_tensor(key_rope, {dtype_});
  const Shape queries =
      check_rope(op_, query_rope_, layout_.check(op_, query_rope_, queries_[1]), queries_);
  check_operands(op_, queries, check_rope(op_, key_rope, check_heads(key_rope), key_.heads),
                 value_.heads);
}

void Inference::check_query_scale() const {
  constexpr int64_t kPerTokenAndHead = 3;
  const int64_t mode = named_.integer("query_quant_mode");
  op_.check(mode == kPerTokenAndHead || (mode == 0 && !query_scale_.present()),
            "query_quant_mode must be 3 with dequant_scale_query, and else 0 or 3, got ", mode);
  if (!query_scale_.present()) return;
  const Shape shape = layout_.shape_of(queries_.with_size(3, 1));
  op_.check_tensor(query_scale_, {kFloat32},
                   {layouts_.starts_with("BSH") ? shape : shape.before(-1), shape});
  for (const Operand* each : {&key_, &value_}) {
    op_.check(!each->per_token && each->scale.numel() == 1 && !each->offset.present(),
              "with dequant_scale_query, ", each->scale.name,
              " must be a single value without an offset, got shape ", each->scale.shape);
  }
}

void Inference::check_padding() const {
  if (!layout_.packed()) return;
  const auto covers = [&](std::string_view name, std::string_view tensor, Size tokens) {
    const Size last = named_.sizes(name).back();
    op_.limit(rules::kPackedAttentionLengths, last == tokens, "when layout is TND, ", tensor, "T(",
              tokens, ") must be equal to the last element of ", named_.name(name), "(", last, ")");
  };
  covers("actual_seq_lengths", "query", queries_[2]);
  if (!table_.present()) covers("actual_seq_lengths_kv", "key", key_.heads[2]);
}

// A mask or a bias may be larger than the scores. It has one item, or one for each sequence.
bool Inference::covers_scores(const Shape& shape) const {
  return shape.rank() == 4 && (shape[0] == 1 || shape[0] == scores_[0]) && shape[2] >= scores_[2] &&
         shape[3] >= scores_[3];
}

void Inference::check_masks() {
  op_.check_optional(bias_, {dtype_});
  op_.check(!bias_.present() || (covers_scores(bias_.shape) && bias_.shape[1] == scores_[1]),
            "pse_shift must have shape [B or 1, N, Sq, Skv] where [B, N, Sq, Skv] is ", scores_,
            ", got ", bias_.shape);

  int64_t mode = named_.integer("sparse_mode");
  if (variant_ == Variant::kPrompt && mode >= 10 && mode <= 14) mode -= 10;
  // In plain decoding the one query sees every key that the mask does not hide.
  const bool decoding = variant_ != Variant::kPrompt && decodes() && !query_rope_.present();
  if (decoding && mode >= 0 && mode <= 4) {
    op_.no_effect("pre_tokens", mode == 4 && named_.integer("pre_tokens") < scores_[3] - 1,
                  "with one query token");
    if (mode >= 2 && is_compressed(op_.tensor("atten_mask"))) return;
    mode = 1;
  }
  masking_ = Masking(named_, mode, scores_);
  if (!masking_.by_score()) return;

  const Shape& given = masking_.mask.shape;
  mask_shape_ = given;
  if (given.rank() == 2)
    mask_shape_ = decoding ? Shape{given[0], 1, 1, given[1]} : Shape{1, 1} + given;
  if (given.rank() == 3) mask_shape_ = Shape{given[0], 1} + given.from(1);
  op_.check(covers_scores(mask_shape_) && (mask_shape_[1] == 1 || mask_shape_[1] == scores_[1]),
            "atten_mask must have shape ", decoding ? "[B, Skv]" : "[Sq, Skv]",
            ", [B or 1, Sq, Skv] or [B or 1, N or 1, Sq, Skv] where [B, N, Sq, Skv] is ", scores_,
            ", got ", given);
}

}  // namespace anynpu::backend::attention
