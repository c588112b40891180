// The records of the inference operators.

#include "torch/npu_ops/attention/inference.h"

#include "torch/npu_ops/core/record.h"

namespace anynpu::backend::attention {
namespace {

using enum Inference::Variant;

constexpr auto kV2Names = std::to_array<Rename>({
    {"actual_seq_lengths", "actual_seq_qlen"},
    {"actual_seq_lengths_kv", "actual_seq_kvlen"},
    {"key_antiquant_scale", "dequant_scale_key"},
    {"key_antiquant_offset", "dequant_offset_key"},
    {"key_antiquant_mode", "key_quant_mode"},
    {"value_antiquant_scale", "dequant_scale_value"},
    {"value_antiquant_offset", "dequant_offset_value"},
    {"value_antiquant_mode", "value_quant_mode"},
    {"key_rope_antiquant_scale", "dequant_scale_key_rope"},
    {"quant_scale1", "quant_scale_p"},
    {"quant_scale2", "quant_scale_out"},
    {"quant_offset2", "quant_offset_out"},
    {"num_heads", "num_query_heads"},
    {"scale", "softmax_scale"},
    {"softmax_lse_flag", "return_softmax_lse"},
});
constexpr auto kPromptNames = std::to_array<Rename>(
    {{"scale", "scale_value"}, {"dequant_scale1", "deq_scale1"}, {"dequant_scale2", "deq_scale2"}});
constexpr auto kIncreNames = std::to_array<Rename>(
    {{"scale", "scale_value"}, {"actual_seq_lengths_kv", "actual_seq_lengths"}});

constexpr std::array<std::span<const Rename>, 4> kNamesByVariant{
    {{}, kV2Names, kPromptNames, kIncreNames}};

template <Inference::Variant kVariant>
void infer(Op& op, Out out, Out logsumexp) {
  const Inference inference(op, kVariant, kNamesByVariant[static_cast<size_t>(kVariant)]);
  inference.declare(out, logsumexp);
  const std::vector<Arg> targets = op.tensors("out");
  const size_t written = logsumexp.rank() > 1 ? 2 : 1;
  const std::array results{&out, &logsumexp};
  if (!op.arguments()["out"].isNone()) {
    op.check(targets.size() == 2, "out must be [attention, lse], got ", targets.size(), " tensors");
    for (size_t i = 0; i < written; ++i)
      op.check_tensor(targets[i], {results[i]->dtype}, {results[i]->shape});
  }
  const std::array<Tensor, 2> values =
      op.traces() ? std::array<Tensor, 2>()
                  : inference.run(targets.empty() ? Tensor() : *targets[0]);
  for (size_t i = 0; i < values.size(); ++i) {
    *results[i] = targets.empty() ? values[i] : *targets[i];
    if (!targets.empty() && values[i].defined() && !values[i].is_same(*targets[i]))
      targets[i]->copy_(values[i].reshape(targets[i]->sizes()));
  }
}

template <Inference::Variant kVariant>
void infer_output(Op& op, Out out) {
  Output unused;
  infer<kVariant>(op, out, unused);
}

constexpr const char* kScoreArguments =
    "(Tensor query, Tensor key, Tensor value, *, Tensor? pse_shift=None, Tensor? atten_mask=None, "
    "SymInt[]? actual_seq_lengths=None, SymInt[]? actual_seq_lengths_kv=None, Tensor? "
    "dequant_scale1=None, Tensor? quant_scale1=None, Tensor? dequant_scale2=None, Tensor? "
    "quant_scale2=None, Tensor? quant_offset2=None, Tensor? antiquant_scale=None, Tensor? "
    "antiquant_offset=None, Tensor? key_antiquant_scale=None, Tensor? key_antiquant_offset=None, "
    "Tensor? value_antiquant_scale=None, Tensor? value_antiquant_offset=None, Tensor? "
    "block_table=None, Tensor? query_padding_size=None, Tensor? kv_padding_size=None, Tensor? "
    "key_shared_prefix=None, Tensor? value_shared_prefix=None, SymInt[]? "
    "actual_shared_prefix_len=None, Tensor? query_rope=None, Tensor? key_rope=None, Tensor? "
    "key_rope_antiquant_scale=None, int num_heads=1, float scale=1.0, int pre_tokens=2147483647, "
    "int next_tokens=2147483647, str input_layout=\"BSH\", int num_key_value_heads=0, int "
    "sparse_mode=0, int inner_precise=0, int block_size=0, int antiquant_mode=0, int "
    "key_antiquant_mode=0, int value_antiquant_mode=0, bool softmax_lse_flag=False";
constexpr const char* kScoreV2Arguments =
    "(Tensor query, Tensor key, Tensor value, *, Tensor? query_rope=None, Tensor? key_rope=None, "
    "Tensor? pse_shift=None, Tensor? atten_mask=None, SymInt[]? actual_seq_qlen=None, SymInt[]? "
    "actual_seq_kvlen=None, Tensor? block_table=None, Tensor? dequant_scale_query=None, Tensor? "
    "dequant_scale_key=None, Tensor? dequant_offset_key=None, Tensor? dequant_scale_value=None, "
    "Tensor? dequant_offset_value=None, Tensor? dequant_scale_key_rope=None, Tensor? "
    "quant_scale_out=None, Tensor? quant_offset_out=None, Tensor? quant_scale_p=None, Tensor? "
    "learnable_sink=None, int num_query_heads=1, int num_key_value_heads=0, float "
    "softmax_scale=1.0, int pre_tokens=2147483647, int next_tokens=2147483647, str "
    "input_layout=\"BSH\", int sparse_mode=0, int block_size=0, int query_quant_mode=0, int "
    "key_quant_mode=0, int value_quant_mode=0, int inner_precise=0, bool return_softmax_lse=False, "
    "int? query_dtype=None, int? key_dtype=None, int? value_dtype=None, int? "
    "query_rope_dtype=None, int? key_rope_dtype=None, int? key_shared_prefix_dtype=None, int? "
    "value_shared_prefix_dtype=None, int? dequant_scale_query_dtype=None, int? "
    "dequant_scale_key_dtype=None, int? dequant_scale_value_dtype=None, int? "
    "dequant_scale_key_rope_dtype=None, int? out_dtype=None";
constexpr const char* kIntoOut = ", Tensor? workspace=None, Tensor[] out) -> (Tensor, Tensor)";

// Quantised queries outside MLA, shared prefixes, left padding, and dtypes that PyTorch lacks.
constexpr std::string_view kScoreUnsupported =
    "dequant_scale1 quant_scale1 dequant_scale2 query_padding_size kv_padding_size "
    "key_shared_prefix value_shared_prefix actual_shared_prefix_len key_rope_antiquant_scale";
constexpr std::string_view kScoreV2Unsupported =
    "dequant_scale_key_rope quant_scale_p query_dtype "
    "key_dtype value_dtype query_rope_dtype key_rope_dtype key_shared_prefix_dtype "
    "value_shared_prefix_dtype dequant_scale_query_dtype dequant_scale_key_dtype "
    "dequant_scale_value_dtype dequant_scale_key_rope_dtype";

constexpr std::string_view kOutSummary = "The same into `out=[attention, lse]`, for graphs.";
constexpr std::string_view kPlainExample = "*(half(n, 4, 16) for _ in 'qkv')";
constexpr std::string_view kOutExample =
    "*(half(n, 4, 16) for _ in 'qkv'), out=[half(n, 4, 16), full(0)]";

}  // namespace

const Operator kInferScore({
    .schema = {"npu_fused_infer_attention_score", kScoreArguments, ") -> (Tensor, Tensor)"},
    .summary = "Prefill and decoding, with paged and int8 caches, MLA's rope parts and int8 "
               "output. Returns the output, and the logsumexp if asked.",
    .examples = "half(n, 4, 16), int8(n, 4, 16), int8(n, 4, 16), key_antiquant_scale=half(16), "
                "value_antiquant_scale=half(16)\n"
                "*(half(n, 2, 4, 16) for _ in 'qkv'), num_heads=2, input_layout='BNSD', "
                "atten_mask=half(4, 4) > 1, softmax_lse_flag=True\n"
                "half(n, 1, 16), half(8, 16, 16), half(8, 16, 16), block_table=ints(8, n, 2), "
                "block_size=16, actual_seq_lengths_kv=[20] * n\n"
                "half(n, 4, 16), int8(n, 4, 16), int8(n, 4, 16), antiquant_scale=half(2, 16), "
                "actual_seq_lengths=[3]",
    .body = infer<kScore>,
    .unsupported = kScoreUnsupported,
    .hints = "inner_precise",
});

const Operator kInferScoreOut({
    .schema = {"npu_fused_infer_attention_score.out", kScoreArguments, kIntoOut},
    .summary = kOutSummary,
    .examples = kOutExample,
    .body = infer<kScore>,
    .writes = "out",
    .unsupported = kScoreUnsupported,
    .hints = "inner_precise workspace",
});

const Operator kInferScoreV2({
    .schema = {"npu_fused_infer_attention_score_v2", kScoreV2Arguments, ") -> (Tensor, Tensor)"},
    .summary = "`npu_fused_infer_attention_score` under other names, with sinks, and with 8-bit "
               "queries for MLA.",
    .examples =
        "half(n, 1, 16), int8(8, 16, 16), int8(8, 16, 16), block_table=ints(8, n, 2), "
        "block_size=16, actual_seq_kvlen=[20], dequant_scale_key=half(16), "
        "dequant_scale_value=half(16)\n"
        "*(half(n, 4, 16) for _ in 'qkv'), atten_mask=half(4, 4) > 1, learnable_sink=half(1)\n"
        "*(half(n, 1, 16) for _ in 'qkv'), input_layout='TND', actual_seq_qlen=[n // 2, n], "
        "actual_seq_kvlen=[n // 2, n], query_rope=half(n, 1, 8), key_rope=half(n, 1, 8)\n"
        "*(int8(n, 1, 16) for _ in 'qkv'), query_rope=half(n, 1, 8), key_rope=half(n, 1, 8), "
        "query_quant_mode=3, dequant_scale_query=full(n, 1, 1), dequant_scale_key=full(1), "
        "dequant_scale_value=full(1)",
    .body = infer<kScoreV2>,
    .unsupported = kScoreV2Unsupported,
    .hints = "inner_precise",
});

const Operator kInferScoreV2Out({
    .schema = {"npu_fused_infer_attention_score_v2.out", kScoreV2Arguments, kIntoOut},
    .summary = kOutSummary,
    .examples = kOutExample,
    .body = infer<kScoreV2>,
    .writes = "out",
    .unsupported = kScoreV2Unsupported,
    .hints = "inner_precise workspace",
});

const Operator kInferScoreWorkspace({
    .schema = {"_npu_fused_infer_attention_score_get_max_workspace", kScoreArguments,
               ") -> Tensor"},
    .summary = "A token workspace: attention needs none here.",
    .examples = kPlainExample,
    .body = token_workspace,
    .form = Form::kLabel,
});

const Operator kInferScoreV2Workspace(kInferScoreWorkspace,
                                      {"_npu_fused_infer_attention_score_v2_get_max_workspace",
                                       kScoreV2Arguments, ") -> Tensor"});

const Operator kPromptAttention({
    .schema = "npu_prompt_flash_attention(Tensor query, Tensor key, Tensor value, *, Tensor? "
              "padding_mask=None, Tensor? atten_mask=None, Tensor? pse_shift=None, int[]? "
              "actual_seq_lengths=None, Tensor? deq_scale1=None, Tensor? quant_scale1=None, "
              "Tensor? deq_scale2=None, Tensor? quant_scale2=None, Tensor? quant_offset2=None, int "
              "num_heads=1, float scale_value=1.0, int pre_tokens=2147483647, int next_tokens=0, "
              "str input_layout=\"BSH\", int num_key_value_heads=0, int[]? "
              "actual_seq_lengths_kv=None, int sparse_mode=0) -> Tensor",
    .summary = "Prefill of padded sequences.",
    .examples =
        "*(half(n, 4, 16) for _ in 'qkv'), atten_mask=half(4, 4) > 1, actual_seq_lengths=[3] * n",
    .body = infer_output<kPrompt>,
    .chips = kAllFamilies & ~k950,
    .unsupported = "padding_mask deq_scale1 quant_scale1 deq_scale2",
    .base_formats = kAllFamilies,
});

const Operator kIncreAttention({
    .schema =
        "npu_incre_flash_attention(Tensor query, Tensor key, Tensor value, *, Tensor? "
        "padding_mask=None, Tensor? atten_mask=None, Tensor? pse_shift=None, SymInt[]? "
        "actual_seq_lengths=None, Tensor? antiquant_scale=None, Tensor? antiquant_offset=None, "
        "Tensor? block_table=None, Tensor? dequant_scale1=None, Tensor? quant_scale1=None, Tensor? "
        "dequant_scale2=None, Tensor? quant_scale2=None, Tensor? quant_offset2=None, Tensor? "
        "kv_padding_size=None, int num_heads=1, float scale_value=1.0, str input_layout=\"BSH\", "
        "int num_key_value_heads=0, int block_size=0, int inner_precise=1) -> Tensor",
    .summary = "Decoding of one token for each item.",
    .examples = "half(n, 1, 16), half(n, 4, 16), half(n, 4, 16)\n"
                "half(n, 1, 16), half(8, 16, 16), half(8, 16, 16), block_table=ints(8, n, 2), "
                "block_size=16, actual_seq_lengths=[20] * n",
    .body = infer_output<kIncre>,
    .chips = kAllFamilies & ~k950,
    .unsupported = "padding_mask dequant_scale1 quant_scale1 dequant_scale2 kv_padding_size",
    .hints = "inner_precise",
    .base_formats = kAllFamilies,
});

}  // namespace anynpu::backend::attention
