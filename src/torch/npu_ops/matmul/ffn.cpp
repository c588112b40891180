#include <algorithm>
#include <array>

#include "runtime/rule_table.h"
#include "torch/npu_ops/core/indices.h"
#include "torch/npu_ops/core/record.h"
#include "torch/npu_ops/matmul/layer.h"
#include "torch/npu_ops/quant/arithmetic.h"
#include "torch/npu_ops/quant/options.h"

namespace anynpu::backend::matmul {
namespace {

struct FfnActivation {
  Activation function;
  bool gated = false;

  Tensor operator()(const Tensor& hidden) const {
    if (!gated) return activate(function, hidden);
    const int64_t half = hidden.size(-1) / 2;
    return activate(function, hidden.narrow(-1, half, half)).mul_(hidden.narrow(-1, 0, half));
  }
};

FfnActivation check_activation(const Op& op, std::string_view name) {
  using enum Activation;
  constexpr auto kKnown = std::to_array<FfnActivation>(
      {{kRelu}, {kGelu}, {kFastGelu}, {kSilu}, {kGelu, true}, {kSilu, true}, {kRelu, true}});
  return kKnown.at(
      op.check_choice("activation", lowercase(name),
                      {"relu", "gelu", "fastgelu", "silu", "geglu", "swiglu", "reglu"}));
}

std::vector<Group> check_experts(const Op& op, Ints sizes, Ints ends, In weight, Size rows) {
  op.check(sizes.empty() || ends.empty(), "give expert_tokens or expert_tokens_index, not both");
  op.check((!sizes.empty() || !ends.empty()) == (weight.rank() == 3),
           "expert_tokens or expert_tokens_index goes with 3-D weights and only with them, got ",
           weight);
  if (weight.rank() == 2) return {};

  const std::string_view argument = ends.empty() ? "expert_tokens" : "expert_tokens_index";
  const Ints list = ends.empty() ? sizes : ends;
  op.check(list.size() == weight.shape[0], argument, " must have an entry for each of the ",
           weight.shape[0], " experts, got ", list.size());
  op.limit(rules::kMatmulSize, list.size() <= 256, "there are ", list.size(), " experts");
  std::vector<Group> groups = to_groups(
      op, argument, list, ends.empty() ? GroupListType::kSizes : GroupListType::kEnds, rows);
  op.check(groups.back().end == rows, argument, " must cover the ", rows, " rows of x, got ",
           groups.back().end);
  return groups;
}

void limit_ffn(const Op& op, In x, const LayerArguments& first, const LayerArguments& second,
               bool gated, DType result) {
  constexpr Families kChips = kA2 | kA3;
  const int64_t precise = op.arguments()["inner_precise"].toOptional<int64_t>().value_or(0);
  const bool plain = is_float(first.weight.dtype);
  limit_form(op, kChips,
             !gated || (plain && x.dtype == kFloat16 && first.weight.rank() == 2 && precise == 1),
             "a gated activation should have float16 weights, no experts and inner_precise 1");
  limit_form(op, kChips, !plain || x.dtype != kBFloat16 || precise == 0,
             "inner_precise should be 0 with bfloat16");
  limit_form(op, kChips, x.shape[-1] < 65536 && second.weight.shape[-2] < 65536,
             "K should be below 65536, got ", first.weight, " and ", second.weight);
  for (const LayerArguments* layer : {&first, &second}) {
    limit_dtype(op, kChips, layer->weight, {x.dtype, kInt8});
    if (x.dtype != kInt8) continue;
    limit_dtype(op, kChips, layer->bias, {kInt32}, "with an int8 x");
    result == kBFloat16
        ? limit_dtype(op, kChips, layer->scale, {kBFloat16}, "for a bfloat16 result")
        : limit_dtype(op, kChips, layer->scale, {kInt64, kFloat32}, "for a float16 result");
  }
  limit_dtype(op, kChips, second.scale, {first.scale.dtype});
}

void ffn(Op& op, In x, In weight1, In weight2, std::string_view activation, Ints sizes, Ints ends,
         In bias1, In bias2, In scale, In offset, In deq_scale1, In deq_scale2, In antiquant_scale1,
         In antiquant_scale2, In antiquant_offset1, In antiquant_offset2, MaybeInt output_dtype,
         Out y) {
  op.check_tensor(x, {kFloat16, kBFloat16, kInt8});
  op.check_rank(x, 2, 8);
  op.check_rank(weight1, 2, 3);
  op.check_rank(weight2, weight1.rank());
  const FfnActivation act = check_activation(op, activation);
  const LayerArguments first{weight1, bias1, deq_scale1, antiquant_scale1, antiquant_offset1};
  const LayerArguments second{weight2, bias2, deq_scale2, antiquant_scale2, antiquant_offset2};
  const Size hidden = first.check(op, x.dtype, x.shape[-1]), width = hidden / (act.gated ? 2 : 1);
  op.check(!act.gated || hidden % 2 == 0, activation, " needs an even N in weight1, got shape ",
           weight1.shape);
  op.check(second.check(op, x.dtype, width) == x.shape[-1] &&
               weight2.shape.before(-2) == weight1.shape.before(-2),
           "weight2 must have weight1's experts and N = ", x.shape[-1], ", got shape ",
           weight2.shape);
  const std::vector<Group> experts =
      check_experts(op, sizes, ends, weight1, x.shape.before(-1).numel());
  const bool floats = is_float(x.dtype);
  if (floats) {
    for (const Arg* each : {&scale, &offset})
      op.unsupported(each->name, each->present(), "with float inputs");
    op.no_effect("output_dtype", output_dtype && dtype_named(*output_dtype) != x.dtype,
                 "with float inputs");
  } else {
    op.check(deq_scale1.present() && deq_scale2.present(),
             "int8 inputs need deq_scale1 and deq_scale2");
    const int64_t count = std::max<int64_t>(std::ssize(experts), 1);
    op.check_tensor(scale, {kFloat32},
                    {{count}, experts.empty() ? Shape{width} : Shape{count, width}});
    op.check_optional(offset, {kFloat32}, {{count}});
  }
  Op::result(
      y, floats ? x.dtype : op.check_dtype_named("output_dtype", output_dtype, kFloat16, kHalves),
      x.shape);
  limit_ffn(op, x, first, second, act.gated, y.dtype);
  if (op.traces()) return;

  const auto run = [&](const Tensor& input, const Layer& up, const Layer& down, int64_t expert) {
    if (floats) return down.apply(act(up.apply(input, y.dtype)), y.dtype);
    const DType working = working_type(y.dtype);
    const auto own = [&](In all) {
      return (experts.empty() ? *all : (*all)[expert]).to(to_scalar_type(working));
    };
    const Tensor values = act(up.apply(input, working)).mul_(own(scale));
    return down.apply(convert(offset.present() ? values.add_(own(offset)) : values, kInt8),
                      y.dtype);
  };
  const Tensor rows = x->flatten(0, -2);
  y = experts.empty() ? run(rows, first.layer(), second.layer(), 0)
                      : rows.new_empty(rows.sizes(), to_scalar_type(y.dtype));
  for (const Group& expert : experts) {
    if (expert.size() == 0) continue;
    const int64_t i = expert.index;
    expert.of(*y).copy_(run(expert.of(rows), first.layer().expert(i), second.layer().expert(i), i));
  }
}

}  // namespace

const Operator kFfn({
    .schema =
        "npu_ffn(Tensor x, Tensor weight1, Tensor weight2, str activation, *, int[]? "
        "expert_tokens=None, int[]? expert_tokens_index=None, Tensor? bias1=None, Tensor? "
        "bias2=None, Tensor? scale=None, Tensor? offset=None, Tensor? deq_scale1=None, Tensor? "
        "deq_scale2=None, Tensor? antiquant_scale1=None, Tensor? antiquant_scale2=None, Tensor? "
        "antiquant_offset1=None, Tensor? antiquant_offset2=None, int? inner_precise=None, "
        "ScalarType? output_dtype=None) -> Tensor",
    .summary = "`act(x @ weight1 + bias1) @ weight2 + bias2`, with or without experts: in floats, "
               "with quantised weights, or in int8. The gated activations act on the second half.",
    .examples = "half(n, 32), half(32, 16), half(16, 32), 'gelu'\nhalf(n, 32), half(2, 32, 32), "
                "half(2, 16, 32), 'swiglu', expert_tokens_index=[n // 2, n]",
    .body = ffn,
    .hints = "inner_precise",
    .base_formats = kAllFamilies,
});

}  // namespace anynpu::backend::matmul
