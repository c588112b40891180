// ATB's attention to keys that are packed as the queries are.

#include "runtime/rule_table.h"
#include "torch/npu_ops/attention/atb.h"
#include "torch/npu_ops/attention/merge.h"
#include "torch/npu_ops/core/record.h"

namespace anynpu::backend::attention::atb {
namespace {

// The ATB library's numbers for options.
constexpr int64_t kCompressedSelfMask = 3;
constexpr int64_t kExactExponential = 0, kApproximateExponential = 2;

void attend_to_self(Op& op, bool compressed) {
  const Arg query = op.tensor("query"), key = op.tensor("key"), value = op.tensor("value"),
            out = op.tensor("out");
  const Arguments& given = op.arguments();
  const int64_t heads = given["num_heads"].toInt(), kv_heads = given["num_kv_heads"].toInt();
  for (const Arg* each : {&query, &key, &value, &out}) op.check_rank(*each, 3);
  const Shape queries = check_heads(op, query, heads, query),
              keys = check_heads(op, key, kv_heads, query);
  check_out(op, out, query, queries, keys, check_heads(op, value, kv_heads, query));
  const Lengths lengths = packed_lengths(op, op.tensor("seq_len"), min(queries[2], keys[2]));
  const Size longest = lengths.longest();
  std::optional<Mask> mask;
  if (given.given("mask")) mask = Mask(op, op.tensor("mask"), {query.dtype});
  if (mask && compressed) {
    mask->check_compressed(op, kCompressedMaskSize);
  } else if (mask) {
    op.check(min(mask->shape()[0], mask->shape()[1]) >= longest,
             "mask must be [S, S] with S at least ", longest, ", got ", op.tensor("mask"));
  }
  if (op.traces()) return;

  Problem problem{.query = heads_in(query, heads),
                  .key = heads_in(key, kv_heads),
                  .value = heads_in(value, kv_heads),
                  .scale = given["scale_value"].toDouble(),
                  .sequences = packed_sequences(lengths.ranges(), lengths.ranges())};
  // As far as a compressed mask reaches it is read, since vllm-ascend's encoders give zeros.
  if (mask && longest > mask->shape()[0]) {
    mask->apply_compressed(op, longest, problem);
  } else if (mask) {
    mask->apply({0, longest}, longest, problem);
  }
  heads_in(out, heads).copy_(forward(problem).out);
}

void self_attention(Op& op) {
  // The approximation is not published, and the exact exponential stands in for it.
  const int64_t kernel = op.arguments()["kernel_type"].toOptional<int64_t>().value_or(0);
  op.check(kernel == kExactExponential || kernel == kApproximateExponential,
           "kernel_type only supports KERNELTYPE_DEFAULT(0) and KERNELTYPE_EXP_M8V2(2), but got: ",
           kernel);
  attend_to_self(op, /*compressed=*/false);
}

void compressed_self_attention(Op& op) {
  check_mask_type(op, kCompressedSelfMask);
  attend_to_self(op, /*compressed=*/true);
}

// The lengths of the queries, then those of the keys.
std::array<Lengths, 2> ring_lengths(const Op& op, In seqlen, Size queries, Size keys) {
  const std::vector<Size> all = read_lengths(op, seqlen);
  op.check(
      !seqlen.shape.empty() && (seqlen.rank() == 1 || (seqlen.rank() == 2 && seqlen.shape[0] == 2)),
      "seqlen must be [B] or [2, B], got shape ", seqlen.shape);
  const size_t count = seqlen.rank() == 1 || op.traces() ? all.size() : all.size() / 2;
  return {Lengths::within(op, "seqlen", Sizes(all).first(count), queries),
          Lengths::within(op, "seqlen", Sizes(all).last(count), keys)};
}

int ring_option(const Op& op, std::string_view name, std::string_view usual,
                std::string_view other) {
  const c10::IValue& text = op.arguments()[name];
  return op.check_choice(name, text.isNone() ? usual : text.toStringView(), {usual, other});
}

void ring_mla_into(Op& op) {
  const Arg query = op.tensor("q_nope"), query_rope = op.tensor("q_rope"),
            key = op.tensor("k_nope"), key_rope = op.tensor("k_rope"), value = op.tensor("value");
  const int64_t heads = op.arguments()["head_num"].toInt(),
                kv_heads = op.arguments()["kv_head_num"].toInt();
  const auto joined_shape = [&](In tensor, In rope, int64_t count) {
    const Shape whole = check_heads(op, tensor, count, query);
    return check_rope(op, rope, check_heads(op, rope, count, query), whole);
  };
  const Shape queries = joined_shape(query, query_rope, heads),
              keys = joined_shape(key, key_rope, kv_heads),
              values = check_heads(op, value, kv_heads, query);
  for (const Arg* each : {&query, &key, &value}) op.check_rank(*each, 3);
  check_operands(op, queries, keys, values);
  op.check(query.shape[2] == key.shape[2], "q_nope and k_nope must have one head size, got ", query,
           " and ", key);
  const auto [rows, columns] = ring_lengths(op, op.tensor("seqlen"), queries[2], keys[2]);

  ring_option(op, "kernel_type", "kernel_type_high_precision", "kernel_type_default");
  if (op.arguments().given("input_layout"))
    op.check_choice("input_layout", op.arguments()["input_layout"].toStringView(), {"type_bsnd"});
  std::optional<Mask> mask;
  if (ring_option(op, "mask_type", "no_mask", "mask_type_triu") == 1) {
    Arg triangle = op.tensor("mask");
    if (triangle.rank() == 3 && triangle.shape[0] > 0) {  // The same for each sequence.
      triangle.shape = triangle.shape.from(1);
      if (!op.traces()) triangle.value = triangle->select(0, 0);
    }
    mask = Mask(op, triangle, kHalves);
    mask->check_compressed(op, 512);
  }
  const bool continues =
      ring_option(op, "calc_type", "calc_type_first_ring", "calc_type_default") == 1;
  const std::array earlier{op.tensor("pre_out"), op.tensor("prev_lse")};
  const std::array targets{op.tensor("output"), op.tensor("softmax_lse")};
  op.check_tensor(targets[0], {query.dtype}, {{queries[2], heads, values[3]}});
  op.check_tensor(targets[1], {kFloat32}, {{heads, queries[2]}});
  for (size_t i = 0; i < earlier.size(); ++i) {
    if (continues) op.check_tensor(earlier[i], {targets[i].dtype}, {targets[i].shape});
    if (!continues) op.no_effect(earlier[i].name, "with calc_type_first_ring");
  }
  op.limit(rules::kAtbAttentionForm,
           op.traces() || (query.shape[2] == 128 && queries[3] == 192 && values[3] == 128), "got ",
           query, ", ", query_rope, " and ", value);
  if (op.traces()) return;

  for (int64_t i = 0; i < rows.count; ++i) {
    op.limit(rules::kAtbAttentionForm, rows[i] > 0 && (columns[i] == 0 || columns[i] >= rows[i]),
             "sequence ", i, " has ", rows[i], " queries and ", columns[i], " keys");
  }
  Problem problem{.query = with_rope(heads_in(query, heads), heads_in(query_rope, heads)),
                  .key = with_rope(heads_in(key, kv_heads), heads_in(key_rope, kv_heads)),
                  .value = heads_in(value, kv_heads),
                  .scale = op.arguments()["qk_scale"].toDouble(),
                  .sequences = packed_sequences(rows.ranges(), columns.ranges())};
  if (mask) mask->apply_compressed(op, columns.longest(), problem);
  problem.band_ends_at_last_key = false;  // As in upstream's test, with more keys than queries.
  const Result result = forward(problem);
  Partial whole{result.out[0], result.statistics.logsumexp()[0]};
  if (continues)
    whole = merge(std::array{whole, Partial{earlier[0]->transpose(0, 1), *earlier[1]}});
  targets[0]->copy_(whole.out.transpose(0, 1));
  targets[1]->copy_(whole.logsumexp);
}

constexpr const char* kMaskedArguments =
    "(Tensor query, Tensor key, Tensor value, Tensor mask, Tensor seq_len, float scale_value, int "
    "num_heads, int num_kv_heads, ";
constexpr const char* kUnpadArguments =
    "(Tensor query, Tensor key, Tensor value, Tensor seq_len, float scale_value, int num_heads, "
    "int num_kv_heads, ";
constexpr const char* kRingArguments =
    "(Tensor q_nope, Tensor q_rope, Tensor k_nope, Tensor k_rope, Tensor value, Tensor mask, "
    "Tensor seqlen, int head_num, int kv_head_num, *, Tensor? pre_out=None, Tensor? prev_lse=None, "
    "float qk_scale=1, str? kernel_type=None, str? mask_type=None, str? input_layout=None, str? "
    "calc_type=None";
constexpr std::string_view kRingOutExample =
    "*(half(n, 2, 16) for _ in range(5)), half(16, 16), cpu([n]), 2, 2, output=half(n, 2, 16), "
    "softmax_lse=full(2, n)";
constexpr std::string_view kMaskedExample =
    "*(half(n, 2, 16) for _ in 'qkv'), half(16, 16), cpu([n]), 0.1, 2, 2, out=half(n, 2, 16)";
constexpr std::string_view kUnpadExample =
    "*(half(n, 2, 16) for _ in 'qkv'), cpu([n]), 0.1, 2, 2, out=half(n, 2, 16)";

}  // namespace

const Operator kFlashAttention({
    .schema = {"atb::_npu_flash_attention", kMaskedArguments, "Tensor(a!) out) -> ()"},
    .summary = "Self-attention of packed sequences. A float16 `mask` is added to the scores, and a "
               "bfloat16 one hides where it is not zero.",
    .examples = kMaskedExample,
    .body = self_attention,
    .on_cpu = "seq_len",
});

const Operator kFlashAttentionUnpad({
    .schema = {"atb::_npu_flash_attention_unpad", kUnpadArguments, "Tensor(a!) out) -> ()"},
    .summary = "`_npu_flash_attention` without a mask.",
    .examples = kUnpadExample,
    .body = self_attention,
    .on_cpu = "seq_len",
});

const Operator kFlashAttentionV3({
    .schema = {"atb::_npu_flash_attention_v3", kMaskedArguments,
               "*, int? mask_type=3, Tensor(a!) out) -> ()"},
    .summary = "`_npu_flash_attention` whose sequences may be longer than `mask`, if that is a "
               "triangle.",
    .examples = kMaskedExample,
    .body = compressed_self_attention,
    .on_cpu = "seq_len",
});

const Operator kFlashAttentionUnpadV2({
    .schema = {"atb::_npu_flash_attention_unpad_v2", kUnpadArguments,
               "*, int? kernel_type=0, Tensor(a!) out) -> ()"},
    .summary = "`_npu_flash_attention_unpad`. `kernel_type` 2 allows an approximate exponential, "
               "and gets the exact one.",
    .examples = kUnpadExample,
    .body = self_attention,
    .on_cpu = "seq_len",
});

// It returns nothing, since fake tensors find no device for results when `seqlen` is on the CPU.
const Operator kRingMlaInto({
    .schema = {"anynpu::_npu_ring_mla", kRingArguments,
               ", Tensor(a!) output, Tensor(b!) softmax_lse) -> ()"},
    .examples = kRingOutExample,
    .body = ring_mla_into,
    .chips = kFromA2,
    .on_cpu = "seqlen",
});

namespace {

void ring_mla(Op& op, Out out, Out logsumexp) {
  out = op.arguments().tensor("output");
  logsumexp = op.arguments().tensor("softmax_lse");
  if (!out->defined()) {
    const Arg query = op.tensor("q_nope"), value = op.tensor("value");
    for (const Arg* each : {&query, &value}) op.check_rank(*each, 3);
    out = query->new_empty_symint(op.sym(query.shape.with_size(2, value.shape[2])));
    logsumexp = query->new_empty_symint(op.sym(Shape{query.shape[1], query.shape[0]}), at::kFloat);
  }
  kRingMlaInto.by_name([&](std::string_view name) -> c10::IValue {
    if (name == "output") return *out;
    return name == "softmax_lse" ? *logsumexp : op.arguments()[name];
  });
}

}  // namespace

const Operator kRingMla({
    .schema = {"atb::npu_ring_mla", kRingArguments, ") -> (Tensor, Tensor)"},
    .summary = "MLA's prefill for one chunk of the keys, merged with the results for earlier "
               "chunks. Returns the output and the logsumexp.",
    .examples = "*(half(n, 2, 16) for _ in range(5)), half(16, 16).triu(1), cpu([n]), 2, 2, "
                "mask_type='mask_type_triu', calc_type='calc_type_default', pre_out=half(n, 2, "
                "16), prev_lse=full(2, n)",
    .body = ring_mla,
    .form = Form::kComposite,
    .chips = kFromA2,
    .on_cpu = "seqlen",
});

const Operator kRingMlaOut(
    kRingMla,
    {"atb::npu_ring_mla.out", kRingArguments,
     ", Tensor(a!) output, Tensor(b!) softmax_lse) -> (Tensor(a!), Tensor(b!))"},
    kRingOutExample);

}  // namespace anynpu::backend::attention::atb
