// npu_fusion_attention in its three versions, and their gradients.

#include "torch/npu_ops/attention/training.h"

#include "runtime/rule_table.h"
#include "runtime/settings.h"
#include "torch/npu_ops/attention/arguments.h"
#include "torch/npu_ops/attention/dropout_mask.h"
#include "torch/npu_ops/attention/statistics_layout.h"
#include "torch/npu_ops/core/flops.h"
#include "torch/npu_ops/core/record.h"

namespace anynpu::backend::attention {
namespace {

// The first version spells "tockens".
constexpr auto kTrainingNames = std::to_array<Rename>(
    {{"pre_tokens", "pre_tockens"}, {"next_tokens", "next_tockens"}, {"scale", "scale_value"}});

std::span<const Rename> training_names(const Op& op, bool backward) {
  const size_t first = op.arguments()["pre_tokens"].isNone() ? 0 : 2;
  return std::span<const Rename>(kTrainingNames).first(backward ? 3 : 2).subspan(first);
}

// The plan that both directions share.
struct Training {
  Training(Op& call, bool backward)
      : op(call),
        named{call, training_names(call, backward)},
        layout(check_layout(op, {"BSH", "SBH", "BSND", "BNSD", "TND"})) {
    op.check_tensor(query, kFloats);
    op.check_tensor(key, {query.dtype});
    op.check_tensor(value, {query.dtype});
    queries = layout.check(op, query, named.integer("head_num"));
    keys = layout.check(op, key, layout.heads_of(op, key, queries[3]));
    values = layout.check(op, value, keys[1]);
    check_operands(op, queries, keys, values);
    check_ropes();
    rows = check_lengths("actual_seq_qlen", queries);
    columns = check_lengths("actual_seq_kvlen", keys);
    scores = check_scores(op, rows, columns, queries[1]);
    masking = Masking(named, named.integer("sparse_mode"), scores);
    check_mask();
    check_limits();
    op.no_effect("prefix", "with sparse_mode 0 to 4");

    op.unsupported("pse_type", pse_type != 0 && pse_type != 1, "unless 0 or 1");
    op.unsupported("pse", bias.present() && layout.packed(), "in the layout TND");
    op.check_optional(bias, {query.dtype},
                      {scores, scores.with_size(0, 1), scores.with_size(2, 1)});
    op.check_optional(sink, {kFloat32}, {{queries[1]}});
    op.check(keep_prob > 0 && keep_prob <= 1, "keep_prob must be above 0 and at most 1, got ",
             keep_prob);
    if (keep_prob == 1) op.no_effect("dropout_mask", "with keep_prob 1");
    op.check_optional(dropout_mask, {kUInt8});
    op.check(!dropout_mask.present() || dropout_mask.numel() * 8 >= score_count(),
             "dropout_mask must have a bit for each of the ", score_count(), " scores, got ",
             dropout_mask.numel(), " bytes");
    const std::string& order = named["softmax_layout"].toStringRef();
    op.check(order.empty() || (order == "TND" && layout.packed()),
             "softmax_layout must be '', or 'TND' with that input_layout, got '", order, "'");
  }

  Lengths check_lengths(std::string_view name, const Shape& heads) const {
    if (layout.packed()) return Lengths::from_ends(op, name, named.sizes(name), heads[2]);
    op.unsupported(name, named.given(name), "outside the layout TND");
    return {{heads[2]}, heads[0]};
  }

  void check_ropes() const {
    if (!query_rope.present() && !key_rope.present()) return;
    const auto widened = [&](In rope, const Shape& whole) {
      op.check_tensor(rope, {query.dtype});
      return check_rope(op, rope, layout.check(op, rope, whole[1]), whole);
    };
    const Shape wide = widened(query_rope, queries);
    check_operands(op, wide, widened(key_rope, keys), values);
  }

  void check_limits() const {
    constexpr int64_t kMaxTokens = 1 << 20;
    op.limit(rules::kAttentionOldChip, (settings().chip.family & kFromA2) != 0,
             "the manual does not list this chip");
    op.limit(rules::kAttentionSize,
             op.traces() || (values[3] <= queries[3] && queries[3] <= 768 && queries[1] <= 256 &&
                             max(queries[2], keys[2]) <= kMaxTokens &&
                             rows.count <= (layout.packed() ? 2048 : 2 * kMaxTokens)),
             "got ", rows.count, " sequences, and as [B, N, S, D], query is ", queries,
             " and value is ", values);
  }

  void check_mask() const {
    const Shape& shape = masking.mask.shape;
    // Only the inference operators take a compressed mask with leading axes.
    if (masking.compressed) op.check_rank(masking.mask, 2);
    if (!masking.by_score()) return;
    const Shape plane = scores.from(2);
    const bool is_allowed =
        shape == plane || shape == Shape{1, 1} + plane ||
        (!layout.packed() && (shape == scores.with_size(1, 1) || shape == scores));
    const auto complaint = [&] {
      return concat("atten_mask must have shape [Sq, Skv], [1, 1, Sq, Skv]",
                    layout.packed() ? "" : ", [B, 1, Sq, Skv] or [B, N, Sq, Skv]",
                    " where [B, N, Sq, Skv] is ", scores, ", got ", shape);
    };
    const std::string message = is_allowed ? "" : complaint();
    op.check(
        is_allowed || (shape.rank() == 4 && shape[3] == scores[3] && shape.broadcasts_to(scores)),
        message);
    op.limit(rules::kAttentionMaskShape, is_allowed, message);
  }

  Size score_count() const {
    if (!layout.packed()) return scores.numel();
    Size count = 0;
    for (int64_t i = 0; i < rows.count; ++i) count = count + rows[i] * columns[i];
    return count * queries[1];
  }

  Shape out_shape() const { return layout.shape_of(queries.with_size(3, values[3])); }
  Shape statistics_shape() const {
    return Layout(layout.packed() ? "TND" : "BNSD")
        .shape_of(queries.with_size(3, StatisticsLayout::kCopies));
  }
  Size integer(std::string_view name) const { return op.size_of(named[name].toSymInt()); }

  Tensor heads_of(In tensor, In rope, int64_t heads) const {
    const Tensor view = layout.view(*tensor, heads);
    return rope.present() ? with_rope(view, layout.view(*rope, heads)) : view;
  }

  Problem problem(RandomState state) const {
    const double scale = named["scale"].toDouble();
    Problem problem{
        .query = heads_of(query, query_rope, queries[1]),
        .key = heads_of(key, key_rope, keys[1]),
        .value = layout.view(*value, keys[1]),
        .scale = scale,
        .sequences = layout.packed()
                         ? packed_sequences(rows.ranges(), columns.ranges())
                         : std::vector<Sequence>{{{0, queries[0]}, {0, queries[2]}, {0, keys[2]}}},
        .bias = *bias,
        .bias_scale = pse_type == 1 ? scale : 1,
        .sink = *sink};
    const Shape& mask = masking.mask.shape;
    masking.apply(op, scores, mask.rank() == 2 ? Shape{1, 1} + mask : mask, problem);
    if (keep_prob < 1) {
      problem.dropout = dropout_mask.present() ? Dropout{keep_prob, *dropout_mask}
                                               : drawn_dropout(op, *query, keep_prob, state);
    }
    return problem;
  }

  StatisticsLayout statistics(const Problem& problem) const {
    return {problem, layout.packed(), named.given("softmax_layout")};
  }

  Op& op;
  Named named;
  Layout layout;
  Arg query = op.tensor("query"), key = op.tensor("key"), value = op.tensor("value");
  Arg bias = op.tensor("pse"), sink = op.tensor("sink"), dropout_mask = op.tensor("dropout_mask");
  Arg query_rope = op.tensor("query_rope"), key_rope = op.tensor("key_rope");
  int64_t pse_type = named["pse_type"].toOptional<int64_t>().value_or(1);
  double keep_prob = named["keep_prob"].toDouble();
  Shape queries, keys, values, scores;
  Lengths rows, columns;
  Masking masking;
};

// The seed and the offset are the caller's if `kSeeded`, with a mask or on a 950, and else the
// generator's.
template <bool kSeeded>
void fusion_attention(Op& op, Out out, Out max, Out sum, Out unused, Size& seed, Size& offset,
                      Size& count) {
  const Training plan(op, /*backward=*/false);
  Op::result(out, plan.query.dtype, plan.out_shape());
  for (Output* each : {&max, &sum}) Op::result(*each, kFloat32, plan.statistics_shape());
  Op::or_empty(unused, plan.query.dtype);
  count = plan.score_count();
  const bool takes_seed = settings().chip.family == k950 && op.arguments().given("seed");
  if (kSeeded || takes_seed || plan.dropout_mask.present()) {
    seed = plan.integer("seed");
    offset = plan.integer("offset");
  } else if (plan.keep_prob < 1) {
    for (const char* name : {"seed", "offset"}) op.no_effect(name, "without dropout_mask");
    const RandomState state =
        op.traces() ? RandomState() : take_random_state(plan.query->device().index());
    seed = op.traces() ? op.unknown(plan.query, /*is_size=*/false) : Size(state.seed);
    offset = op.traces() ? op.unknown(plan.query, /*is_size=*/false) : Size(state.offset);
  }
  if (op.traces()) return;

  Problem problem = plan.problem({seed, offset});
  problem.needs_true_max = true;
  problem.wants_copies = !plan.layout.packed();
  const StatisticsLayout statistics = plan.statistics(problem);
  const auto [heads, found, copies] = forward(problem);
  out = plan.layout.restore(heads);
  max = copies.max.defined() ? copies.max : statistics.write(found.max);
  sum = copies.sum.defined() ? copies.sum : statistics.write(found.sum);
}

void fusion_attention_grad_v2(Op& op, Out dquery, Out dkey, Out dvalue, Out dbias, Out dquery_rope,
                              Out dkey_rope, Out dsink) {
  const Training plan(op, /*backward=*/true);
  const Arg out = op.tensor("attention_in"), dy = op.tensor("dy"), max = op.tensor("softmax_max"),
            sum = op.tensor("softmax_sum");
  for (const Arg* each : {&out, &dy})
    op.check_tensor(*each, {plan.query.dtype}, {plan.out_shape()});
  for (const Arg* each : {&max, &sum})
    op.check_tensor(*each, {kFloat32}, {plan.statistics_shape()});
  const auto like = [](Out grad, In input) { Op::result(grad, input.dtype, input.shape); };
  like(dquery, plan.query);
  like(dkey, plan.key);
  like(dvalue, plan.value);
  const bool wants_dbias = op.arguments()["wants_dpse"].toOptional<bool>().value_or(true);
  if (wants_dbias) like(dbias, plan.bias);
  like(dquery_rope, plan.query_rope);
  like(dkey_rope, plan.key_rope);
  like(dsink, plan.sink);
  for (Output* each : {&dquery_rope, &dkey_rope}) Op::or_empty(*each, plan.query.dtype);
  Op::or_empty(dsink, kFloat32);
  if (op.traces()) return;

  Problem problem = plan.problem({plan.integer("seed"), plan.integer("offset")});
  problem.wants_bias_grad = wants_dbias;
  const StatisticsLayout statistics = plan.statistics(problem);
  const Gradients grads = backward(problem, plan.layout.view(*out, plan.queries[1]),
                                   {statistics.read(*max), statistics.read(*sum)},
                                   plan.layout.view(*dy, plan.queries[1]));
  const auto split = [&](const Tensor& grad, Out whole, Out rope) {
    const int64_t size = plan.queries[3];
    whole = plan.layout.restore(grad.narrow(3, 0, size));
    if (plan.query_rope.present()) rope = plan.layout.restore(grad.slice(3, size));
  };
  split(grads.query, dquery, dquery_rope);
  split(grads.key, dkey, dkey_rope);
  dvalue = plan.layout.restore(grads.value);
  dbias = grads.bias;
  dsink = grads.sink;
}

void fusion_attention_grad(Op& op, Out dquery, Out dkey, Out dvalue, Out dbias, Out dsink) {
  Output unused;
  fusion_attention_grad_v2(op, dquery, dkey, dvalue, dbias, unused, unused, dsink);
}

template <int64_t kTimes>
int64_t fusion_flops(const Arguments& given) {
  const Tensor key = given.tensor("key");
  if (const size_t axis = given["input_layout"].toStringView().find_first_of("Ss");
      axis != std::string_view::npos) {
    return kTimes * attention_flops(given, key.size(static_cast<int64_t>(axis)));
  }
  const int64_t sequences = std::ssize(given["actual_seq_kvlen"].toListRef());
  return kTimes * (attention_flops(given, key.size(0)) / std::max<int64_t>(sequences, 1));
}

// The _v3 operators have the sequence lengths, the seed and the offset in tensors.
torch::jit::Stack call_without_tensors(Op& op, const Operator& target) {
  return target.by_name([&](std::string_view name) -> c10::IValue {
    const bool is_list = name.starts_with("actual_seq_");
    if (!op.arguments().given(name) || !(is_list || name == "seed" || name == "offset"))
      return op.arguments()[name];
    const Arg numbers = op.tensor(name);
    op.check_tensor(numbers, kIndices);
    if (!is_list) return numbers->item().toSymInt();
    op.check(!numbers->is_privateuseone() && numbers.rank() == 1, name,
             ": tensor must be on CPU, and 1-dimensional, got shape ", numbers.shape, " on ",
             numbers->device());
    std::vector<int64_t> ends;
    for (const Tensor& end : numbers->unbind()) ends.push_back(end.item<int64_t>());
    return ends;
  });
}

#define ANYNPU_FORWARD_ARGUMENTS(lengths)                                                         \
  "(Tensor query, Tensor key, Tensor value, int head_num, str input_layout, Tensor? pse=None, "   \
  "Tensor? padding_mask=None, Tensor? atten_mask=None, float scale=1., float keep_prob=1., int "  \
  "pre_tockens=2147483647, int next_tockens=2147483647, int inner_precise=0, int[]? "             \
  "prefix=None, " lengths " actual_seq_qlen=None, " lengths                                       \
  " actual_seq_kvlen=None, int sparse_mode=0, bool gen_mask_parallel=True, bool sync=False, str " \
  "softmax_layout=\"\", Tensor? sink=None"
#define ANYNPU_BACKWARD_ARGUMENTS(state, lengths)                                                 \
  "(Tensor query, Tensor key, Tensor value, Tensor dy, int head_num, str input_layout, *, "       \
  "Tensor? pse=None, Tensor? padding_mask=None, Tensor? atten_mask=None, Tensor? "                \
  "softmax_max=None, Tensor? softmax_sum=None, Tensor? softmax_in=None, Tensor? "                 \
  "attention_in=None, float scale_value=1., float keep_prob=1., int pre_tockens=2147483647, int " \
  "next_tockens=2147483647, int inner_precise=0, " state ", int[]? prefix=None, " lengths         \
  " actual_seq_qlen=None, " lengths                                                               \
  " actual_seq_kvlen=None, int sparse_mode=0, bool gen_mask_parallel=True, bool sync=False, str " \
  "softmax_layout=\"\", Tensor? sink=None"

constexpr const char* kForward = ANYNPU_FORWARD_ARGUMENTS("int[]?") ", Tensor? dropout_mask=None, SymInt seed=0, SymInt offset=0) -> (Tensor, Tensor, Tensor, Tensor, SymInt, SymInt, SymInt)";
constexpr const char* kBackward =
    ANYNPU_BACKWARD_ARGUMENTS("SymInt seed=0, SymInt offset=0, SymInt numels=0", "int[]?");
constexpr const char* kFiveGradients = ") -> (Tensor, Tensor, Tensor, Tensor, Tensor)";
constexpr const char* kForwardV2 =
    "(Tensor query, Tensor key, Tensor value, int head_num, str input_layout, *, Tensor? pse=None, "
    "Tensor? padding_mask=None, Tensor? atten_mask=None, Tensor? query_rope=None, Tensor? "
    "key_rope=None, float scale=1., float keep_prob=1., int pre_tokens=2147483647, int "
    "next_tokens=2147483647, int inner_precise=0, int[]? prefix=None, int[]? actual_seq_qlen=None, "
    "int[]? actual_seq_kvlen=None, int sparse_mode=0, bool gen_mask_parallel=True, bool "
    "sync=False, int pse_type=1, int[]? q_start_idx=None, int[]? kv_start_idx=None, str "
    "softmax_layout=\"\", Tensor? sink=None, Tensor? dropout_mask=None, SymInt seed=0, SymInt "
    "offset=0) -> (Tensor, Tensor, Tensor, Tensor, SymInt, SymInt, SymInt)";
constexpr const char* kBackwardV2 =
    "(Tensor query, Tensor key, Tensor value, Tensor dy, int head_num, str input_layout, *, "
    "Tensor? pse=None, Tensor? padding_mask=None, Tensor? atten_mask=None, Tensor? "
    "softmax_max=None, Tensor? softmax_sum=None, Tensor? softmax_in=None, Tensor? "
    "attention_in=None, Tensor? query_rope=None, Tensor? key_rope=None, float scale_value=1., "
    "float keep_prob=1., int pre_tokens=2147483647, int next_tokens=2147483647, int "
    "inner_precise=0, SymInt seed=0, SymInt offset=0, SymInt numels=0, int[]? prefix=None, int[]? "
    "actual_seq_qlen=None, int[]? actual_seq_kvlen=None, int sparse_mode=0, bool "
    "gen_mask_parallel=True, bool sync=False, int pse_type=1, int[]? q_start_idx=None, int[]? "
    "kv_start_idx=None, str softmax_layout=\"\", Tensor? sink=None";
constexpr std::string_view kUnsupportedInV2 = "padding_mask q_start_idx kv_start_idx";
constexpr std::string_view kBackwardHints =
    "softmax_in inner_precise numels gen_mask_parallel sync";
constexpr std::string_view kForwardHints = "inner_precise gen_mask_parallel sync";
constexpr std::string_view kBackwardExample =
    "*(half(n, 2, 4, 16) for _ in range(4)), 2, 'BNSD', softmax_max=full(n, 2, 4, 8), "
    "softmax_sum=full(n, 2, 4, 8), attention_in=half(n, 2, 4, 16), keep_prob=0.5, "
    "atten_mask=half(4, 4) > 1, pse=half(1, 2, 4, 4)";

}  // namespace

const Operator kFusionAttentionGrad({
    .schema = {"npu_fusion_attention_grad", kBackward, kFiveGradients},
    .summary = "The gradients of `query`, `key`, `value`, `pse` and `sink`. It drops what `seed` "
               "and `offset` say.",
    .examples = kBackwardExample,
    .body = fusion_attention_grad,
    .unsupported = "padding_mask",
    .hints = kBackwardHints,
    .sharding = {"attention"},
    .flops = fusion_flops<2>,
    .base_formats = kAllFamilies,
});

const Operator kMaskedAttentionGrad(kFusionAttentionGrad,
                                    {"anynpu::_fusion_attention_grad", kBackward,
                                     ", Tensor? dropout_mask=None, bool wants_dpse=True) -> "
                                     "(Tensor, Tensor, Tensor, Tensor, Tensor)"});

const Operator kFusionAttentionGradV2({
    .schema = {"npu_fusion_attention_grad_v2", kBackwardV2,
               ") -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)"},
    .summary =
        "The gradients of `query`, `key`, `value`, `pse`, `query_rope`, `key_rope` and `sink`.",
    .examples = kBackwardExample,
    .body = fusion_attention_grad_v2,
    .unsupported = kUnsupportedInV2,
    .hints = kBackwardHints,
    .flops = fusion_flops<2>,
    .base_formats = kAllFamilies,
});

const Operator kMaskedAttentionGradV2(kFusionAttentionGradV2,
                                      {"anynpu::_fusion_attention_grad_v2", kBackwardV2,
                                       ", Tensor? dropout_mask=None, bool wants_dpse=True) -> "
                                       "(Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)"});

namespace {

template <const Operator& kGrad, const Operator& kMaskedGrad>
Tensors fusion_attention_formula(const Saved& s) {
  const bool wants_dpse = s.given("pse") && s.tensor("pse").requires_grad();
  if (wants_dpse) refuse(rules::kAttentionBiasGradient, "npu_fusion_attention: pse requires grad");
  const auto value_of = [&](std::string_view name) -> c10::IValue {
    constexpr std::array<std::string_view, 6> kResults{
        "attention_in", "softmax_max", "softmax_sum", "", "seed", "offset"};
    if (const auto* result = std::ranges::find(kResults, name); result != kResults.end())
      return s.result(result - kResults.begin());
    if (name == "wants_dpse") return wants_dpse;
    return name == "dy" ? s.grad() : s[name == "scale_value" ? "scale" : name];
  };
  Tensors grads;
  for (const c10::IValue& grad :
       // NOLINTNEXTLINE(readability-redundant-parentheses): it sees some round template arguments.
       (s.given("dropout_mask") || s.given("pse") ? kMaskedGrad : kGrad).by_name(value_of)) {
    grads.push_back(Arguments::tensor_in(grad));
  }
  return grads;
}

}  // namespace

const Operator kFusionAttention({
    .schema = {"npu_fusion_attention", kForward},
    .summary = "Attention for training. Returns the output, `softmax_max`, `softmax_sum`, an empty "
               "tensor, and dropout's seed, offset and count.",
    .examples = "*(half(n, 2, 4, 16) for _ in 'qkv'), 2, 'BNSD', atten_mask=half(4, 4) > 1\n"
                "*(full(4, n, 32) for _ in 'qkv'), 2, 'SBH', keep_prob=0.5, pse=full(1, 2, 4, 4), "
                "sink=full(2)\n"
                "*(half(n, 2, 16) for _ in 'qkv'), 2, 'TND', actual_seq_qlen=[n // 2, n], "
                "actual_seq_kvlen=[n // 2, n]",
    .body = fusion_attention<false>,
    .unsupported = "padding_mask",
    .hints = kForwardHints,
    .gradient = {.inputs = "query key value pse sink",
                 .saves = "query key value pse sink atten_mask dropout_mask 0 1 2",
                 .formula = fusion_attention_formula<kFusionAttentionGrad, kMaskedAttentionGrad>},
    .sharding = {"attention"},
    .flops = fusion_flops<1>,
    .seeded_form = "_seeded_fusion_attention",
    .base_formats = kAllFamilies,
});

const Operator kSeededFusionAttention({
    .schema = {"anynpu::_seeded_fusion_attention", kForward},
    .examples = "*(half(n, 2, 4, 16) for _ in 'qkv'), 2, 'BNSD', keep_prob=0.5, seed=3",
    .body = fusion_attention<true>,
    .unsupported = "padding_mask",
    .hints = kForwardHints,
    .flops = fusion_flops<1>,
});

const Operator kFusionAttentionV2({
    .schema = {"npu_fusion_attention_v2", kForwardV2},
    .summary = "`npu_fusion_attention` with MLA's rope parts. With `pse_type` 0, `pse` is added "
               "after scaling.",
    .examples = "*(full(n, 2, 4, 16) for _ in 'qkv'), 2, 'BNSD', atten_mask=half(4, 4) > 1, "
                "query_rope=full(n, 2, 4, 8), key_rope=full(n, 2, 4, 8)\n"
                "*(full(4, n, 32) for _ in 'qkv'), 2, 'SBH', keep_prob=0.5, pse=full(1, 2, 4, 4), "
                "pse_type=0, sink=full(2)",
    .body = fusion_attention<false>,
    .unsupported = kUnsupportedInV2,
    .hints = kForwardHints,
    .gradient =
        {.inputs = "query key value pse query_rope key_rope sink",
         .saves = "query key value pse query_rope key_rope sink atten_mask dropout_mask 0 1 2",
         .formula = fusion_attention_formula<kFusionAttentionGradV2, kMaskedAttentionGradV2>},
    .flops = fusion_flops<1>,
    .seeded_form = "_seeded_fusion_attention_v2",
    .base_formats = kAllFamilies,
});

const Operator kSeededFusionAttentionV2({
    .schema = {"anynpu::_seeded_fusion_attention_v2", kForwardV2},
    .examples = "*(half(n, 2, 4, 16) for _ in 'qkv'), 2, 'BNSD', keep_prob=0.5, seed=3",
    .body = fusion_attention<true>,
    .unsupported = kUnsupportedInV2,
    .hints = kForwardHints,
    .flops = fusion_flops<1>,
});

const Operator kFusionAttentionV3({
    .schema = {"npu_fusion_attention_v3", ANYNPU_FORWARD_ARGUMENTS("Tensor?"),
               ") -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)"},
    .summary = "`npu_fusion_attention` with the lengths, the seed and the offset in tensors.",
    .examples = "*(half(n, 2, 4, 16) for _ in 'qkv'), 2, 'BNSD'",
    .body =
        +[](Op& op, Out out, Out max, Out sum, Out unused, Out seed, Out offset) {
          const torch::jit::Stack results = call_without_tensors(op, kFusionAttention);
          for (size_t i = 0; Output* each : {&out, &max, &sum, &unused})
            *each = results[i++].toTensor();
          for (size_t i = 4; Output* each : {&seed, &offset})
            *each =
                out->new_full({1}, results[i++].toScalar(), at::dtype(at::kLong).device(at::kCPU));
        },
    .form = Form::kComposite,
    .on_cpu = "actual_seq_qlen actual_seq_kvlen",
    .unsupported = "padding_mask",
    .hints = kForwardHints,
    .base_formats = kAllFamilies,
});

const Operator kFusionAttentionGradV3({
    .schema = {"npu_fusion_attention_grad_v3",
               ANYNPU_BACKWARD_ARGUMENTS("Tensor? seed=None, Tensor? offset=None", "Tensor?"),
               kFiveGradients},
    .summary = "`npu_fusion_attention_grad` with the lengths, the seed and the offset in tensors.",
    .examples = kBackwardExample,
    .body =
        +[](Op& op, Out dquery, Out dkey, Out dvalue, Out dbias, Out dsink) {
          const torch::jit::Stack results = call_without_tensors(op, kFusionAttentionGrad);
          for (size_t i = 0; Output* each : {&dquery, &dkey, &dvalue, &dbias, &dsink})
            *each = Arguments::tensor_in(results[i++]);
        },
    .form = Form::kComposite,
    .on_cpu = "seed offset actual_seq_qlen actual_seq_kvlen",
    .unsupported = "padding_mask",
    .hints = "softmax_in inner_precise gen_mask_parallel sync",
    .base_formats = kAllFamilies,
});

}  // namespace anynpu::backend::attention
