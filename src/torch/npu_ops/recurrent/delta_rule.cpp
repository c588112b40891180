// Linear attention by the gated delta rule, over packed sequences.

#include "ops/recurrent/delta_rule.h"

#include "ops/core/limits.h"
#include "torch/npu_ops/core/copies.h"
#include "torch/npu_ops/core/indices.h"
#include "torch/npu_ops/core/record.h"
#include "torch/npu_ops/recurrent/chunks.h"

namespace anynpu::backend::recurrent {
namespace {

// What both operators take.
struct DeltaInputs {
  Arg query, key, value, beta, g, lengths, states;

  DeltaInputs(Op& op, std::string_view name_of_states)
      : query(op.tensor("query")),
        key(op.tensor("key")),
        value(op.tensor("value")),
        beta(op.tensor("beta")),
        g(op.tensor("g")),
        lengths(op.tensor("actual_seq_lengths")),
        states(op.tensor(name_of_states)) {}

  // The manual's limits are `most_heads` and `widest`.
  void check(const Op& op, int64_t most_heads, int64_t widest) const {
    for (const Arg* each : {&query, &value}) {
      op.check_tensor(*each, {kBFloat16});
      op.check_rank(*each, 3);
    }
    const Size heads = value.shape[1], key_heads = query.shape[1], width = query.shape[2];
    op.check_shape(query, {value.shape[0], key_heads, width});
    op.check_tensor(key, {kBFloat16}, {query.shape});
    op.check(key_heads > 0 && heads % key_heads == 0,
             "the heads of value must be a multiple of those of query, got ", value, " and ",
             query);
    op.check_between("the head size of query", width, 1, ops::DeltaRule::kMaxKeyWidth);
    op.check_optional(beta, {kBFloat16}, {value.shape.before(2)});
    op.check_optional(g, {kFloat32}, {value.shape.before(2)});
    op.check_tensor(lengths, {kInt32}, {{lengths.numel()}});
    op.check_rank(states, 4);
    op.check_tensor(states, {kBFloat16, kFloat32},
                    {{states.shape[0], heads, value.shape[2], width}});
    op.check(!op.arguments()["scale"].isNone(), "scale cannot be empty");
    ops::limit_to_dtypes(op, states, {kBFloat16});
    op.limit(rules::kFusedForm,
             op.traces() || (heads <= most_heads && max(width, value.shape[2]) <= widest),
             "it takes up to ", most_heads, " heads of size ", widest, ", got ", query, " and ",
             value);
  }

  Tensor ends(Op& op) const {
    const int64_t tokens = value.shape[0];
    const Tensor sizes = checked_indices(
        op, *lengths, {.bound = tokens + 1},
        "actual_seq_lengths must give lengths from 0 to below {bound}, got {value}");
    return checked_indices(
        op, sizes.cumsum(0), {.bound = tokens + 1, .otherwise = tokens},
        "actual_seq_lengths must add up to fewer than {bound} tokens, got {value}");
  }

  // Tokens beyond all sequences leave `out` as it is.
  ops::DeltaRule kernel(Op& op, In written, const Tensor& out) const {
    const ops::Strided memory = op.in_place(written, 3);
    return {.count = lengths.numel() * value.shape.from(1).numel(),
            .heads = value.shape[1],
            .key_heads = query.shape[1],
            .key_width = query.shape[2],
            .value_width = value.shape[2],
            .scale = static_cast<float>(op.arguments()["scale"].toDouble()),
            .query = op.dense(query).as<ops::BFloat16>(),
            .key = op.dense(key).as<ops::BFloat16>(),
            .value = op.dense(value).as<ops::BFloat16>(),
            .beta = op.dense(beta).as<ops::BFloat16>(),
            .g = op.dense(g).as<float>(),
            .ends = op.dense("the ends", ends(op)).as<int64_t>(),
            .states = {memory.tensor.data, written.dtype},
            .state_stride = memory.strides[0],
            .out = op.dense("out", out).as<ops::BFloat16>()};
  }
};

void decode_by_delta_rule(Op& op, In written, Out out) {
  const DeltaInputs in(op, "state");
  const Arg slots = op.tensor("ssm_state_indices"), accepted = op.tensor("num_accepted_tokens"),
            gk = op.tensor("gk");
  in.check(op, 256, 512);
  const Size tokens = in.value.shape[0], blocks = in.states.shape[0];
  op.check_tensor(slots, {kInt32}, {{tokens}});
  op.check_optional(accepted, {kInt32}, {in.lengths.shape});
  op.check_optional(gk, {kFloat32}, {in.value.shape.with_size(2, in.query.shape[2])});
  ops::limit_to_newer_chips(op);
  op.limit(rules::kFusedForm, op.traces() || (blocks >= tokens && tokens <= 8 * in.lengths.numel()),
           "it takes a state for each token, and up to 8 tokens in a sequence, got ", in.value,
           ", ", in.states, " and ", in.lengths);
  Op::result(out, kBFloat16, in.value.shape);
  if (op.traces()) return;

  out = in.value->new_zeros(in.value->sizes());
  const Tensor safe =
      checked_indices(op, *slots, {.bound = blocks, .otherwise = -1},
                      "ssm_state_indices must name one of the {bound} states, got {value}");
  ops::DeltaRule kernel = in.kernel(op, written, *out);
  kernel.gk = op.dense(gk).as<float>();
  kernel.slots = op.dense("the slots", safe).as<int64_t>();
  kernel.accepted = op.dense(accepted).as<int32_t>();
  kernel.report = op.reporter("num_accepted_tokens must be from 1 to below {bound}, got {value}");
  if (!out.shape.empty()) op.launch(kernel);
}

void recurrent_delta_rule(Op& op, Out out) { decode_by_delta_rule(op, op.tensor("state"), out); }

void recurrent_delta_rule_functional(Op& op, Out out, Out state) {
  decode_by_delta_rule(op, copy_into(op, op.tensor("state"), state), out);
}

void chunk_delta_rule(Op& op, Out out, Out final_state) {
  const DeltaInputs in(op, "initial_state");
  in.check(op, 64, 128);
  op.check(in.beta.present(), "beta cannot be empty");
  op.check(!in.value.shape.empty(), "value cannot be empty, got shape ", in.value.shape);
  op.check_shape(in.lengths, {in.states.shape[0]});
  ops::limit_to_newer_chips(op);
  Op::result(out, kBFloat16, in.value.shape);
  Op::result(final_state, in.states.dtype, in.states.shape);
  if (op.traces()) return;

  if (ChunkedDeltaRule::pays(in.value.shape[0], in.lengths.numel())) {
    final_state = in.states->to(at::kFloat, false, /*copy=*/true, c10::MemoryFormat::Contiguous);
    const ChunkedDeltaRule rule{.query = *in.query,
                                .key = *in.key,
                                .value = *in.value,
                                .beta = *in.beta,
                                .g = *in.g,
                                .ends = in.ends(op),
                                .scale = op.arguments()["scale"].toDouble()};
    out = rule.run(*final_state, op.on_host());
    return;
  }
  out = in.value->new_zeros(in.value->sizes());
  final_state = in.states->clone(c10::MemoryFormat::Contiguous);
  op.launch(in.kernel(op, final_state, *out));
}

constexpr const char* kDecodingOptions =
    ", *, Tensor? beta=None, float? scale=None, Tensor? actual_seq_lengths=None, Tensor? "
    "ssm_state_indices=None, Tensor? num_accepted_tokens=None, Tensor? g=None, Tensor? gk=None)";
constexpr std::string_view kDecodingExample =
    "half(n, 1, 8).bfloat16(), half(n, 1, 8).bfloat16(), half(n, 2, 4).bfloat16(), half(16, 2, 4, "
    "8).bfloat16(), scale=0.5, actual_seq_lengths=ints(1, n) + 1, ssm_state_indices=order(n), "
    "num_accepted_tokens=ints(1, n) + 1, g=-full(n, 2)";

}  // namespace

const Operator kRecurrentDeltaRule({
    .schema =
        {"npu_recurrent_gated_delta_rule(Tensor query, Tensor key, Tensor value, Tensor(a!) state",
         kDecodingOptions, " -> Tensor"},
    .summary = "[The gated delta rule](fused-ops.md#the-gated-delta-rule) for decoding. Each token "
               "leaves its state in `state[ssm_state_indices[token]]`. `scale`, the lengths and "
               "the indices are required.",
    .examples = kDecodingExample,
    .body = recurrent_delta_rule,
});

const Operator kRecurrentDeltaRuleFunctional({
    .schema = {"npu_recurrent_gated_delta_rule_functional(Tensor query, Tensor key, Tensor value, "
               "Tensor state",
               kDecodingOptions, " -> (Tensor, Tensor)"},
    .summary = "`npu_recurrent_gated_delta_rule` on a copy of `state`, which it returns last.",
    .examples = kDecodingExample,
    .body = recurrent_delta_rule_functional,
});

const Operator kChunkDeltaRule({
    .schema = "npu_chunk_gated_delta_rule(Tensor query, Tensor key, Tensor value, *, Tensor? "
              "beta=None, Tensor? initial_state=None, Tensor? actual_seq_lengths=None, float? "
              "scale=None, Tensor? g=None) -> (Tensor, Tensor)",
    .summary = "[The gated delta rule](fused-ops.md#the-gated-delta-rule) for prefill, and each "
               "sequence's last state. Only `g` is optional.",
    .examples = "half(n, 1, 8).bfloat16(), half(n, 1, 8).bfloat16(), half(n, 2, 4).bfloat16(), "
                "beta=full(n, 2).bfloat16() / 8, initial_state=half(2, 2, 4, 8).bfloat16(), "
                "actual_seq_lengths=tensor([n // 2, n - n // 2]).int(), scale=0.5, g=-full(n, 2)",
    .body = chunk_delta_rule,
    .base_formats = kAllFamilies,
});

}  // namespace anynpu::backend::recurrent
