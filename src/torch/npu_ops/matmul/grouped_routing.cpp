// The experts' last product, whose rows go straight back to their tokens.

#include "torch/npu_ops/core/record.h"
#include "torch/npu_ops/matmul/scaled_groups.h"
#include "torch/npu_ops/quant/options.h"

namespace anynpu::backend::matmul {
namespace {

// What a weight's offsets add to the product: each multiplies the sum of its run of x.
Tensor offset_terms(Op& op, const ScaledGroups::Given& given, In offset) {
  const int64_t runs = offset->size(1);
  const Tensor sums =
      given.x->unflatten(1, {runs, given.x->size(1) / runs}).sum(2, false, at::kFloat);
  if (given.x_scale.present()) sums.mul_(given.x_scale->unsqueeze(1));
  return multiply_groups(op, {.x = {sums},
                              .layers = {{*offset}},
                              .group_count = offset->size(0),
                              .group_list = given.group_list,
                              .list_type = given.list_type,
                              .single_result = true})[0];
}

void multiply_and_finalize(Op& op, Out y) {
  const Arguments& args = op.arguments();
  const auto number = [&](std::string_view name, int64_t fallback, int64_t most) {
    const int64_t value = args[name].toOptional<int64_t>().value_or(fallback);
    op.check_between(name, value, 0, most);
    return value;
  };
  const Arg x = op.tensor("x"), w = op.tensor("w"), scale = op.tensor("scale");
  const Arg offset = op.tensor("offset"), shared = op.tensor("shared_input");
  const Arg logit = op.tensor("logit"), row_index = op.tensor("row_index");
  op.check_tensor(x, {kInt8, kUInt8, kFloat8E4M3, kFloat8E5M2});
  op.check_rank(w, 3);
  op.check(scale.present(), "scale must be a tensor, got None");
  op.check_dtype_named("dtype", args["dtype"].toOptional<int64_t>(), kFloat32, {kFloat32});
  const ScaledGroups::Given given{
      .x = x,
      .weights = {w},
      .x_scale = op.tensor("pertoken_scale"),
      .scales = {scale},
      .biases = {op.tensor("bias")},
      .group_list = op.tensor("group_list"),
      .list_type = static_cast<GroupListType>(number("group_list_type", 1, 1)),
      .dtype_names = {"x_dtype", "w_dtype", "pertoken_scale_dtype", "scale_dtype"}};
  const ScaledGroups product(op, given);
  const Size rows = product.shape()[0], n = product.shape()[1];
  const bool by_run = product.has_integers() && scale.rank() == 3;
  op.unsupported("offset", offset.present() && !by_run, "unless w is int4, with a 3-D scale");
  op.check_optional(offset, {kFloat32}, {scale.shape});
  op.check_optional(logit, {kFloat32}, {{rows}});
  op.check_tensor(row_index, kIndices, {{rows}});
  const int64_t wanted = number("output_bs", 0, INT32_MAX);
  const int64_t first_shared = number("shared_input_offset", 0, INT32_MAX);
  const Size tokens = wanted != 0 ? Size(wanted) : rows;
  if (shared.present()) {
    op.check_rank(shared, 2);
    op.check_tensor(shared, kFloats, {{shared.shape[0], n}});
    op.check(shared.shape[0] <= tokens - first_shared, "from shared_input_offset ", first_shared,
             " on, shared_input must fit into the ", tokens, " rows of the result, got ", shared);
  }
  limit_dtype(op, kFromA2, shared, {kBFloat16});
  limit_not_empty(op, x);
  Op::result(y, kFloat32, {tokens, n});
  if (op.traces()) return;

  const Tensor ends = group_ends(op, given.group_list, given.list_type, rows);
  const Tensor values = product.multiply(op);
  if (offset.present()) values.add_(offset_terms(op, given, offset));
  if (logit.present()) values.mul_(logit->unsqueeze(1));
  const Tensor places =
      checked_indices(op, without_spare_rows(row_index->clone().unsqueeze(1), ends),
                      {.bound = tokens}, "row_index must be within the {bound} rows, got {value}");
  y = values.new_zeros(plain(y.shape))
          .index_add_(0, places.flatten(), without_spare_rows(values, ends));
  if (!shared.present()) return;
  y->narrow(0, first_shared, shared->size(0))
      .add_(*shared, args["shared_input_weight"].toOptional<double>().value_or(1));
}

}  // namespace

const Operator kGroupedFinalizeRouting({
    .schema =
        "npu_grouped_matmul_finalize_routing(Tensor x, Tensor w, Tensor group_list, *, Tensor? "
        "scale=None, Tensor? bias=None, Tensor? offset=None, Tensor? pertoken_scale=None, Tensor? "
        "shared_input=None, Tensor? logit=None, Tensor? row_index=None, ScalarType? dtype=None, "
        "float? shared_input_weight=1.0, int? shared_input_offset=0, int? output_bs=0, int? "
        "group_list_type=1, int[]? tuning_config=None, int? x_dtype=None, int? w_dtype=None, int? "
        "scale_dtype=None, int? pertoken_scale_dtype=None) -> Tensor",
    .summary = "A quantised `npu_grouped_matmul`. Each row, times `logit`, is added to the row of "
               "the float32 result that `row_index` names, and so is the weighted `shared_input`.",
    .examples = "int8(2 * n, 32), int8(2, 32, 16), tensor([n, n]), scale=full(2, 16) / 99, "
                "pertoken_scale=full(2 * n), shared_input=full(n, 16).bfloat16(), logit=full(2 * "
                "n), row_index=arange(2 * n) // 2",
    .body = multiply_and_finalize,
    .chips = kFromA2,
    .hints = "tuning_config",
});

}  // namespace anynpu::backend::matmul
