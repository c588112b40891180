// The plan of npu_grouped_matmul, whose two overloads differ in how they take group_list.

#include "torch/npu_ops/matmul/grouped.h"

#include "runtime/rule_table.h"
#include "torch/npu_ops/core/record.h"
#include "torch/npu_ops/matmul/scaled_groups.h"
#include "torch/npu_ops/quant/options.h"

namespace anynpu::backend::matmul {
namespace {

using Split = GroupedProduct::Split;

constexpr size_t kMaxListed = 128;

// An optional list, with `count` absent tensors in place of none.
std::vector<Arg> one_for_each(Op& op, std::string_view argument, size_t count) {
  std::vector<Arg> list = op.tensors(argument);
  op.check(list.empty() || list.size() == count, argument, " must hold ", count, " tensors, got ",
           list.size());
  list.resize(count, Arg{{.name = argument}});
  return list;
}

int64_t option(const Op& op, std::string_view name) {
  return op.arguments()[name].toOptional<int64_t>().value_or(0);
}

void check_options(Op& op, GroupedProduct& product, bool by_list) {
  const int64_t split_item = option(op, "split_item"), type = option(op, "group_type");
  op.check_between("split_item", split_item, 0, 3);
  op.check(by_list || !op.arguments()["group_type"].isNone(),
           "Requires manual passing group_type (-1, 0 or 2), got None");
  op.check(type == -1 || type == 0 || type == 2,
           "The group type must be -1, 0 or 2, got group_type ", type);
  op.check_between("group_list_type", option(op, "group_list_type"), 0, by_list ? 1 : 2);
  product.single_result = split_item >= 2;
  product.split = static_cast<Split>(type);
  product.list_type = static_cast<GroupListType>(option(op, "group_list_type"));
  product.act_type = option(op, "act_type");
  if (by_list) {
    // There Ascend reads none of these, and groups rows by their ends.
    const std::string_view when = "when group_list is a Python list";
    op.no_effect("group_type", type == 2, when);
    op.no_effect("group_list_type",
                 product.list_type != GroupListType::kEnds && op.arguments().given("group_list"),
                 when);
    op.no_effect("act_type", product.act_type != 0, when);
    if (type != 2)
      product.split =
          op.arguments().given("group_list") || product.single_result ? Split::kRows : Split::kNone;
  }
  op.check(product.split != Split::kNone || !product.single_result,
           "split_item must be 0 or 1 with group_type -1, got ", split_item);
  op.check(0 <= product.act_type && product.act_type <= 5 && product.act_type != 3,
           "act_type must be 0, 1, 2, 4 or 5, got ", product.act_type);
  op.unsupported("act_type", product.act_type != 0 && !op.arguments().given("per_token_scale"),
                 "without per_token_scale");
}

void check_inputs(Op& op, GroupedProduct& product, InList xs) {
  op.check(!xs.empty(), "x must hold a tensor, got an empty list");
  op.check_tensor(xs[0], {kFloat32, kFloat16, kBFloat16, kInt8});
  const std::vector<Arg> scales = one_for_each(op, "per_token_scale", xs.size());
  op.unsupported("per_token_scale", is_float(xs[0].dtype) && scales[0].present(),
                 "with float inputs");
  for (size_t i = 0; In x : xs) {
    op.check_tensor(x, {xs[0].dtype});
    op.check_rank(x, 2, product.split == Split::kNone ? 6 : 2);
    op.check_optional(scales[i], {kFloat32}, {{x.shape[-2]}});
    limit_inner_axis(op, x);
    const bool transposed = op.traces() || x->mT().is_contiguous(),
               contiguous = op.traces() || x->is_contiguous();
    op.limit(
        rules::kGroupedMatmulForm,
        product.split == Split::kAlongK ? transposed || !contiguous : contiguous || !transposed,
        "x has strides ", x->sym_strides());
    product.x.push_back(*x);
    if (In scale = scales[i++]; scale.present()) product.token_scales.push_back(*scale);
  }
}

// Returns N for each weight.
std::vector<Size> check_weights(Op& op, GroupedProduct& product, InList xs, InList weights) {
  const size_t count = weights.size();
  const auto biases = one_for_each(op, "bias", count), scales = one_for_each(op, "scale", count);
  const auto antiquant_scales = one_for_each(op, "antiquant_scale", count);
  const auto antiquant_offsets = one_for_each(op, "antiquant_offset", count);
  std::vector<Size> outputs;
  for (size_t i = 0; i < count; ++i) {
    const LayerArguments layer{weights[i], biases[i], scales[i], antiquant_scales[i],
                               antiquant_offsets[i]};
    outputs.push_back(layer.check(op, xs[0].dtype, xs[std::min(i, xs.size() - 1)].shape[-1]));
    op.check(!product.single_result || outputs[i] == outputs[0],
             "a single result needs the same N in each weight, got ", outputs[0], " and ",
             outputs[i]);
    if (product.result == kInt32) op.check_optional(biases[i], {kInt32});
    product.layers.push_back(layer.layer());
  }
  for (size_t i = count; i < xs.size(); ++i) check_weight(op, weights[0], xs[i].shape[-1]);
  op.limit(rules::kMatmulSize, count <= kMaxListed, "weight holds ", count, " tensors");
  return outputs;
}

DType check_result(const Op& op, DType input) {
  const MaybeInt wanted = op.arguments()["output_dtype"].toOptional<int64_t>();
  if (is_float(input)) return op.check_dtype_named("output_dtype", wanted, input, {input});
  const DType result =
      op.check_dtype_named("output_dtype", wanted, input, {kInt8, kFloat16, kBFloat16, kInt32});
  op.check(result == kInt32 || op.arguments().given("scale"), "int8 inputs need a scale");
  op.unsupported("per_token_scale", result == kInt32 && op.arguments().given("per_token_scale"),
                 "with an int32 result");
  return result;
}

// Returns the number of groups.
Size check_groups(Op& op, GroupedProduct& product, InList xs, InList weights, Ints list) {
  In tensor = product.group_list;
  const bool along_k = product.split == Split::kAlongK,
             has_groups = tensor.present() || !list.empty();
  op.check(!weights.empty(), "weight must hold a tensor, got an empty list");
  for (In weight : weights)
    op.check_rank(weight, 2, weights.size() == 1 && product.split == Split::kRows ? 3 : 2);
  if (tensor.present()) op.check_rank(tensor, 1, 2);
  product.by_pairs = !along_k && (xs.size() > 1 || !has_groups);
  Size count = weights[0].rank() == 3 ? weights[0].shape[0] : Size(std::ssize(weights));
  if (along_k) {
    op.check(xs.size() == 1 && weights.size() == 1 && has_groups,
             "group_type 2 takes one x, one weight and a group_list");
    op.check_tensor(weights[0], kFloats);
    op.unsupported("bias", op.arguments().given("bias"), "with group_type 2");
    count = tensor.present() ? tensor.shape[0] : Size(std::ssize(list));
  }
  op.check(!product.by_pairs || xs.size() == count, "x must hold a tensor for each of the ", count,
           " weights, or be one tensor with a group_list, got ", xs.size());
  if (!has_groups) return count;

  op.check(product.split != Split::kNone, "group_list must be None with group_type -1");
  op.limit(rules::kMatmulSize, count <= kMaxGroups, "there are ", count, " groups");
  if (tensor.present()) {
    const bool pairs = product.list_type == GroupListType::kPairs;
    op.unsupported("group_list_type 2", pairs && (along_k || product.by_pairs),
                   "unless one x is split into rows");
    op.check_tensor(tensor, {kInt64}, {pairs ? Shape{count, 2} : Shape{count}});
    op.limit(rules::kGroupedMatmulForm, product.single_result, "split_item is ",
             option(op, "split_item"));
  } else {
    op.check(list.size() == count, "group_list must hold ", count, " ends, got ", list.size());
    product.listed = to_groups(op, "group_list", list, product.list_type,
                               product.by_pairs ? Size(INT64_MAX) : xs[0].shape[along_k ? 1 : 0]);
    for (const Group& group : product.listed) {
      if (product.by_pairs) check_rows(op, group, xs[group.index].shape[0]);
    }
  }
  return count;
}

// Whether it has narrow floats, or int4 weights with integers for x.
bool is_scaled(const Op& op, InList xs, InList weights) {
  if (xs.empty() || weights.empty()) return false;
  const DType x = check_real_dtype(op, xs[0], "x_dtype"),
              weight = check_real_dtype(op, weights[0], "weight_dtype");
  return is_narrow_float(x) || is_narrow_float(weight) || (weight == kInt32 && !is_float(x)) ||
         (weight == kFloat32 && x != kFloat32 && op.arguments().given("antiquant_scale"));
}

void multiply_scaled(Op& op, const GroupedProduct& options, InList xs, InList weights, Out y) {
  constexpr std::string_view kWhen = "with narrow floats or an integer x and int4 weights";
  const Arguments& given = op.arguments();
  op.unsupported("a list of several x or results", xs.size() > 1 || !options.single_result, kWhen);
  op.unsupported("act_type", options.act_type != 0, kWhen);
  op.unsupported("antiquant_offset", given.given("antiquant_offset"), kWhen);
  op.check(!given.given("scale") || !given.given("antiquant_scale"),
           "give scale or antiquant_scale, not both");
  const ScaledGroups product(
      op, {.x = xs[0],
           .weights = weights,
           .x_scale = one_for_each(op, "per_token_scale", 1)[0],
           .scales = op.tensors(given.given("scale") ? "scale" : "antiquant_scale"),
           .biases = op.tensors("bias"),
           .group_list = options.group_list,
           .list_type = options.list_type,
           .along_k = options.split == Split::kAlongK,
           .dtype_names = {"x_dtype", "weight_dtype", "per_token_scale_dtype", "scale_dtype"}});
  const MaybeInt wanted = given["output_dtype"].toOptional<int64_t>();
  Op::result(y, op.check_dtype_named("output_dtype", wanted, xs[0].dtype, kFloats),
             product.shape());
  if (!op.traces()) y = product.multiply(op, y.dtype);
}

void limit_groups(Op& op, const GroupedProduct& product, InList xs, InList weights, Size groups,
                  Size outputs) {
  constexpr Families kChips = kA2 | kA3;
  const bool int8 = xs[0].dtype == kInt8;
  limit_form(op, kChips, int8 || product.list_type != GroupListType::kPairs,
             "group_list_type 2 is for int8");
  limit_form(op, kChips,
             groups != 1 || (product.listed.empty() && product.list_type != GroupListType::kSizes),
             "a group_list of sizes, or in a Python list, should have several groups");
  for (In weight : weights) {
    limit_form(op, kChips,
               op.traces() || weight->is_contiguous() == weights[0]->is_contiguous() ||
                   weight.shape[-1] == 1 || weight.shape[-2] == 1,
               "all weights should be transposed, or none");
  }
  for (In scale : op.tensors("scale")) {
    if (product.result == kInt32) break;
    const DType wanted =
        product.result == kInt8 ? kInt64 : (product.result == kBFloat16 ? kBFloat16 : kFloat32);
    limit_dtype(op, kChips, scale, {wanted}, "for this result");
  }
  for (In scale : op.tensors("antiquant_scale")) {
    limit_form(op, kChips, weights[0].dtype != kInt8 || scale.rank() < weights[0].rank(),
               "an int8 weight should have one scale for each channel, got ", scale);
  }
  limit_form(
      op, k310P,
      weights[0].dtype == kFloat16 && weights[0].rank() == 3 && outputs % 16 == 0 &&
          product.group_list.present(),
      "weight should be one float16 [E, K, N] with N a multiple of 16, and group_list a tensor");
}

template <bool kByList>
void grouped_matmul(Op& op, OutList results) {
  const std::vector<Arg> xs = op.tensors("x"), weights = op.tensors("weight");
  GroupedProduct product{.group_list = op.tensor("group_list")};
  check_options(op, product, kByList);
  if (!kByList && is_scaled(op, xs, weights)) {
    return multiply_scaled(op, product, xs, weights, results.emplace_back());
  }
  for (const auto& [list, dtype] :
       {std::pair("scale", "scale_dtype"), {"per_token_scale", "per_token_scale_dtype"}}) {
    for (In scale : op.tensors(list)) check_own_dtype(op, scale, dtype);
    if (!op.arguments().given(list)) check_real_dtype(op, {}, dtype);
  }
  check_inputs(op, product, xs);
  const Size groups =
      check_groups(op, product, xs, weights, kByList ? op.integers("group_list") : Ints());
  product.result = check_result(op, xs[0].dtype);
  const std::vector<Size> outputs = check_weights(op, product, xs, weights);
  limit_groups(op, product, xs, weights, groups, outputs[0]);

  const auto declare = [&](const Shape& leading, size_t group) {
    Op::result(results.emplace_back(), product.result,
               leading + Shape{outputs[std::min(group, outputs.size() - 1)]});
  };
  const bool along_k = product.split == Split::kAlongK;
  if (product.single_result) {
    Size rows = 0;
    for (In x : xs) rows = rows + x.shape[0];
    declare(along_k ? Shape{groups, rows} : Shape{rows}, 0);
  }
  // Only the data of a group_list can tell the rows of its groups.
  const bool rows_in_data = !along_k && !product.by_pairs && product.group_list.present();
  for (size_t i = 0; !product.single_result && i < groups; ++i) {
    if (rows_in_data) {
      declare({op.traces() ? op.unknown(xs[0], /*is_size=*/true) : Size(0)}, i);
    } else {
      declare(along_k || product.by_pairs ? xs[along_k ? 0 : i].shape.before(-1)
                                          : Shape{product.listed[i].size()},
              i);
    }
  }
  if (op.traces()) return;

  product.group_count = groups;
  for (size_t i = 0; const Tensor& y : multiply_groups(op, product)) {
    if (rows_in_data) results[i].shape = results[i].shape.with_size(0, y.size(0));
    results[i++] = y;
  }
}

#define ANYNPU_GROUPED_ARGUMENTS(group_list)                                                   \
  "(Tensor[] x, Tensor[] weight, *, Tensor[]? bias=None, Tensor[]? scale=None, Tensor[]? "     \
  "offset=None, Tensor[]? antiquant_scale=None, Tensor[]? antiquant_offset=None, Tensor[]? "   \
  "per_token_scale=None, " group_list                                                          \
  " group_list=None, Tensor[]? activation_input=None, Tensor[]? activation_quant_scale=None, " \
  "Tensor[]? activation_quant_offset=None, int? split_item=0, int? group_type=None, int? "     \
  "group_list_type=0, int? act_type=0, "

}  // namespace

const Operator kGroupedMatmul({
    .schema =
        {"npu_grouped_matmul", ANYNPU_GROUPED_ARGUMENTS("Tensor?"),
         "int[]? tuning_config=None, int? output_dtype=None, int? x_dtype=None, int? "
         "weight_dtype=None, int? scale_dtype=None, int? per_token_scale_dtype=None) -> Tensor[]"},
    .summary = "`x @ weight + bias` for [each "
               "group](matmul-and-quantisation.md#npu_grouped_matmul), always in a list.",
    .examples =
        "[half(n, 32)], [half(2, 32, 16)], group_list=tensor([n // 2, n]), split_item=2, "
        "group_type=0\n"
        "[half(n, 32).t()], [half(n, 16)], group_list=tensor([n // 2, n]), split_item=2, "
        "group_type=2\n"
        "[int8(n, 32)], [int8(2, 32, 16)], scale=[full(2, 16)], per_token_scale=[full(n)], "
        "group_list=tensor([n // 2, n]), split_item=2, group_type=0, output_dtype=torch.float16",
    .body = grouped_matmul<false>,
    .unsupported = "offset activation_input activation_quant_scale activation_quant_offset",
    .hints = "tuning_config",
    .sharding = {"grouped_product"},
});

const Operator kGroupedMatmulByList({
    .schema = {"npu_grouped_matmul.List", ANYNPU_GROUPED_ARGUMENTS("int[]?"),
               "ScalarType? output_dtype=None) -> Tensor[]"},
    .summary = "The same with the ends of groups of rows in a Python list.",
    .examples = "[half(n, 32), half(3, 32)], [half(32, 16), half(32, 8)]\n[half(n, 32)], [half(2, "
                "32, 16)], group_list=[n // 2, n]",
    .body = grouped_matmul<true>,
    .unsupported = "offset activation_input activation_quant_scale activation_quant_offset",
    .sharding = {"grouped_product"},
});

}  // namespace anynpu::backend::matmul
