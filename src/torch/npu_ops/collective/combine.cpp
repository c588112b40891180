// Brings the experts' results back to their tokens.

#include <ATen/ops/arange.h>

#include "ops/norm/rms_norm.h"
#include "torch/npu_ops/collective/routes.h"
#include "torch/npu_ops/core/indices.h"
#include "torch/npu_ops/core/record.h"

namespace anynpu::backend::collective {
namespace {

// The experts that compute from the token itself, on its own rank.
struct SpecialExperts {
  SpecialExperts(Op& op, const Placement& p, DType dtype, Size width)
      : tokens(op.tensor("ori_x")),
        alpha_1(op.tensor("const_expert_alpha_1")),
        alpha_2(op.tensor("const_expert_alpha_2")),
        constants(op.tensor("const_expert_v")) {
    if (tokens.present() || p.copy + p.constant > 0) {
      op.check_tensor(tokens, {dtype}, {{p.tokens, width}});
    }
    for (const Arg* table : {&alpha_1, &alpha_2, &constants}) {
      if (p.constant > 0) op.check_tensor(*table, {dtype}, {{p.constant, width}});
    }
  }

  void add_to(const Tensor& sums, const Placement& p, const Tensor& ids,
              const Tensor& weights) const {
    if (p.copy + p.constant == 0) return;
    const Tensor x = tokens->to(at::kFloat);
    const int64_t first_copy = p.routed + p.zero, first_constant = first_copy + p.copy;
    for (int64_t k = 0; k < ids.size(1); ++k) {
      const Tensor id = ids.narrow(1, k, 1);
      Tensor values = x;
      if (p.constant > 0) {
        const Tensor rows = id.flatten().sub(first_constant).clamp_min_(0);
        const auto of = [&](In table) { return table->index_select(0, rows).to(at::kFloat); };
        values = x.where(id.lt(first_constant),
                         of(alpha_1).mul_(x).addcmul_(of(alpha_2), of(constants)));
      }
      sums.add_(values.mul(weights.narrow(1, k, 1)).masked_fill_(id.lt(first_copy), 0));
    }
  }

  Arg tokens, alpha_1, alpha_2, constants;
};

// Combine works the routes out again. Ascend follows these two, so they must say the same.
void check_as_dispatched(Op& op, const Routes& routes, In index, In ends) {
  const auto differences = [](const Tensor& given, const Tensor& expected) {
    return given.flatten().narrow(0, 0, expected.numel()).ne(expected).to(at::kInt);
  };
  checked_indices(
      op, differences(*ends, routes.ends), {.bound = 1},
      "ep_send_counts must be what dispatch gave for these expert_ids and x_active_mask");
  checked_indices(
      op, differences(*index, routes.places_in_experts()), {.bound = 1},
      "the third argument must be the index that dispatch gave for these expert_ids and "
      "x_active_mask");
}

// For the tokens of all ranks, the weighted sum of their rows on this one, in a fixed order.
Tensor partial_sums(const Routes& routes, const Tensor& rows, const Tensor& weights) {
  const Tensor& order = routes.order;
  const Tensor sums = weights.new_zeros({weights.size(0), rows.size(1)});
  if (order.numel() == 0) return sums;
  const Tensor row_of = order.scatter(0, order, at::arange(order.numel(), order.options()))
                            .clamp_max_(rows.size(0) - 1)
                            .view_as(weights);
  const Tensor is_elsewhere = routes.arrives.logical_not();
  for (int64_t k = 0; k < weights.size(1); ++k) {
    sums.add_(rows.index_select(0, row_of.select(1, k))
                  .mul(weights.narrow(1, k, 1))
                  .masked_fill_(is_elsewhere.narrow(1, k, 1), 0));
  }
  return sums;
}

void combine_tokens(Op& op, Out y) {
  const Arg rows = op.tensor("expand_x"), ends = op.tensor("ep_send_counts");
  const Arg weights = op.tensor("expert_scales"), shared = op.tensor("shared_expert_x");
  const Arg index =
      op.tensor(op.arguments().given("expand_idx") ? "expand_idx" : "assist_info_for_combine");
  op.check_tensor(rows, kHalves);
  op.check_rank(rows, 2);
  const Size width = rows.shape[1];
  const Placement p(op, width);
  op.check_tensor(index, {kInt32});
  op.check_tensor(ends, {kInt32});
  const auto check_holds = [&](In tensor, Size has, Size needs) {
    op.check(has >= needs, tensor.name, " must be as dispatch gave it, of at least length ", needs,
             ", got shape ", tensor.shape);
  };
  check_holds(rows, rows.shape[0], p.capacity());
  check_holds(index, index.numel(), p.tokens * p.topk);
  check_holds(ends, ends.numel(), p.own_experts() * p.ranks);
  op.check_tensor(weights, {kFloat32}, {p.ids.shape});
  if (shared.present()) {
    op.check_tensor(shared, {rows.dtype});
    op.check_rank(shared, 2, 3);
    op.check(shared.shape[-1] == width && shared.shape.before(-1).numel() == p.tokens,
             "shared_expert_x must have ", p.tokens, " rows of ", width, ", got shape ",
             shared.shape);
  }
  const SpecialExperts special(op, p, rows.dtype, width);
  Op::result(y, rows.dtype, {p.tokens, width});
  if (op.traces()) return;

  const Routes routes(op, p, width);
  y = scatter_sums(*routes.group, partial_sums(routes, *rows, routes.gather_weights(*weights)))
          .narrow(0, 0, p.tokens);
  special.add_to(*y, p, routes.ids, *weights);
  if (shared.present()) y->add_(shared->flatten(0, -2));
  routes.check_data(op, p);
  check_as_dispatched(op, routes, index, ends);
}

void combine_and_normalize(Op& op, Out y, Out rstd, Out sum) {
  const Arg rows = op.tensor("expand_x"), ids = op.tensor("expert_ids");
  const Arg residual = op.tensor("residual_x"), gamma = op.tensor("gamma");
  op.check_rank(rows, 2);
  op.check_rank(ids, 2);
  op.check_tensor(residual, {rows.dtype}, {{ids.shape[0], 1, rows.shape[1]}});
  op.check_tensor(gamma, {rows.dtype}, {{rows.shape[1]}});
  Output combined;
  combine_tokens(op, combined);
  const Arg tokens =
      op.traces() ? residual
                  : op.describe("the tokens", combined->to(rows->scalar_type()).unsqueeze(1));
  ops::add_rms_norm(op, op.dense(tokens), op.dense(residual), op.dense(gamma),
                    op.arguments()["norm_eps"].toDouble(), y, rstd, sum);
}

constexpr std::string_view kCombineExamples =
    "half(4 * n, 1024), full(n, 8).argsort(1)[:, :2].int(), ints(1, 2 * n), ints(1, 8), full(n, "
    "2), "
    "hcom, 2, 0, 8";

}  // namespace

const Operator kMoeCombine({
    .schema =
        "npu_moe_distribute_combine(Tensor expand_x, Tensor expert_ids, Tensor expand_idx, "
        "Tensor ep_send_counts, Tensor expert_scales, str group_ep, int ep_world_size, int "
        "ep_rank_id, int moe_expert_num, *, Tensor? tp_send_counts=None, Tensor? "
        "x_active_mask=None, Tensor? activation_scale=None, Tensor? weight_scale=None, Tensor? "
        "group_list=None, Tensor? expand_scales=None, Tensor? shared_expert_x=None, str "
        "group_tp=\"\", int tp_world_size=0, int tp_rank_id=0, int expert_shard_type=0, int "
        "shared_expert_num=1, int shared_expert_rank_num=0, int global_bs=0, int out_dtype=0, "
        "int comm_quant_mode=0, int group_list_type=0) -> Tensor",
    .summary =
        "The way back from `npu_moe_distribute_dispatch`: for each token, the float32 sum of "
        "its rows times `expert_scales`, of the shared experts' rows, and of "
        "`shared_expert_x`.",
    .examples = kCombineExamples,
    .body = combine_tokens,
    .chips = kA2 | kA3 | k950,
    .unsupported =
        "activation_scale weight_scale group_list tp_rank_id expert_shard_type out_dtype "
        "comm_quant_mode group_list_type",
    .hints = "tp_send_counts expand_scales group_tp",
});

const Operator kMoeCombineV2({
    .schema =
        "npu_moe_distribute_combine_v2(Tensor expand_x, Tensor expert_ids, Tensor "
        "assist_info_for_combine, Tensor ep_send_counts, Tensor expert_scales, str group_ep, "
        "int ep_world_size, int ep_rank_id, int moe_expert_num, *, Tensor? "
        "tp_send_counts=None, Tensor? x_active_mask=None, Tensor? expand_scales=None, Tensor? "
        "shared_expert_x=None, Tensor? elastic_info=None, Tensor? ori_x=None, Tensor? "
        "const_expert_alpha_1=None, Tensor? const_expert_alpha_2=None, Tensor? "
        "const_expert_v=None, Tensor? performance_info=None, str group_tp=\"\", int "
        "tp_world_size=0, int tp_rank_id=0, int expert_shard_type=0, int shared_expert_num=1, "
        "int shared_expert_rank_num=0, int global_bs=0, int comm_quant_mode=0, str "
        "comm_alg=\"\", int zero_expert_num=0, int copy_expert_num=0, int const_expert_num=0) "
        "-> Tensor",
    .summary = "`npu_moe_distribute_combine` for the second version. A zero expert gives 0, a copy "
               "expert `ori_x`, and a constant one `alpha_1 * ori_x + alpha_2 * v`.",
    .examples = kCombineExamples,
    .body = combine_tokens,
    .chips = kA2 | kA3 | k950,
    .unsupported = "elastic_info performance_info tp_rank_id expert_shard_type comm_quant_mode",
    .hints = "tp_send_counts expand_scales group_tp",
});

const Operator kMoeCombineAddRmsNorm({
    .schema =
        "npu_moe_distribute_combine_add_rms_norm(Tensor expand_x, Tensor expert_ids, Tensor "
        "expand_idx, Tensor ep_send_counts, Tensor expert_scales, Tensor residual_x, Tensor gamma, "
        "str group_ep, int ep_world_size, int ep_rank_id, int moe_expert_num, *, Tensor? "
        "tp_send_counts=None, Tensor? x_active_mask=None, Tensor? activation_scale=None, Tensor? "
        "weight_scale=None, Tensor? group_list=None, Tensor? expand_scales=None, Tensor? "
        "shared_expert_x=None, Tensor? elastic_info=None, Tensor? ori_x=None, Tensor? "
        "const_expert_alpha_1=None, Tensor? const_expert_alpha_2=None, Tensor? "
        "const_expert_v=None, str group_tp='', int tp_world_size=0, int tp_rank_id=0, int "
        "expert_shard_type=0, int shared_expert_num=1, int shared_expert_rank_num=0, int "
        "global_bs=0, int out_dtype=0, int comm_quant_mode=0, int group_list_type=0, str "
        "comm_alg='', float norm_eps=1e-06, int zero_expert_num=0, int copy_expert_num=0, int "
        "const_expert_num=0) -> (Tensor, Tensor, Tensor)",
    .summary = "`npu_add_rms_norm` of `npu_moe_distribute_combine_v2` and `residual_x`, which is "
               "`[tokens, 1, H]`.",
    .examples = "half(4 * n, 1024), full(n, 8).argsort(1)[:, :2].int(), ints(1, 2 * n), ints(1, "
                "8), full(n, 2), half(n, 1, 1024), half(1024), hcom, 2, 0, 8",
    .body = combine_and_normalize,
    .chips = kA3 | k950,
    .unsupported = "activation_scale weight_scale group_list elastic_info tp_rank_id "
                   "expert_shard_type out_dtype comm_quant_mode group_list_type",
    .hints = "tp_send_counts expand_scales group_tp",
});

}  // namespace anynpu::backend::collective
