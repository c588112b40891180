// Spreading tokens over the replicas of their experts.

#include <ATen/ops/arange.h>

#include "torch/npu_ops/core/indices.h"
#include "torch/npu_ops/core/record.h"

namespace anynpu::backend::moe {
namespace {

void update_expert(Op& op, In ids, In table, In scales, In thresholds, In active, int64_t rank,
                   int64_t ranks, int64_t mode, Out placed, Out kept) {
  op.check_tensor(ids, kIndices);
  op.check_rank(ids, 2);
  op.check_tensor(table, {kInt32});
  op.check_rank(table, 2);
  op.check(table.shape[0] > 0 && table.shape[1] > 1,
           "eplb_table must have a row, with a count and a replica, got shape ", table.shape);
  const Size tokens = ids.shape[0], topk = ids.shape[1];
  op.check_optional(scales, kFloats, {ids.shape});
  op.check_optional(thresholds, {kFloat32}, {{topk}, {1, topk}});
  op.check_optional(active, {kBool}, {{tokens}});
  op.check(
      scales.present() == thresholds.present() && (scales.present() || !active.present()),
      "expert_scales and pruning_threshold must be given together, and active_mask needs them");
  op.check_between("balance_mode", mode, 0, 1);
  if (mode == 0) {
    op.check_between("world_size", ranks, 1, INT32_MAX);
    op.check_between("local_rank_id", rank, 0, ranks - 1);
  }
  Op::result(placed, ids.dtype, ids.shape);
  Op::result(kept, kBool, ids.shape);
  if (op.traces() || ids.shape.empty()) return;

  const int64_t width = table->size(1);
  const Tensor experts =
      checked_indices(op, *ids, {.bound = table->size(0)},
                      "expert_ids must be within the {bound} rows of eplb_table, got {value}");
  const Tensor counts =
      checked_indices(op, table->select(1, 0), {.low = 1, .bound = width},
                      "the counts of eplb_table must be within its {bound} columns, and above 0, "
                      "got {value}")
          .take(experts);
  // Equal runs of ranks share a replica, or else the tokens take turns.
  const Tensor replicas =
      mode == 0
          ? counts.new_full({1}, rank).div(counts.add(ranks - 1).div_(counts, "floor"), "floor")
          : at::arange(ids->size(0), counts.options()).unsqueeze(1).remainder(counts);
  placed = table->take(replicas.add_(experts, width).add_(1));
  if (!scales.present()) {
    kept = ids->new_ones(ids->sizes(), at::kBool);
    return;
  }
  const Tensor weights = scales->to(at::kFloat);
  kept = weights.ge(weights.sum(1, true).mul(*thresholds));
  if (active.present()) kept->logical_and_(active->unsqueeze(1));
}

}  // namespace

const Operator kUpdateExpert({
    .schema = "npu_moe_update_expert(Tensor expert_ids, Tensor eplb_table, *, Tensor? "
              "expert_scales=None, Tensor? pruning_threshold=None, Tensor? active_mask=None, int "
              "local_rank_id=-1, int world_size=-1, int balance_mode=0) -> (Tensor, Tensor)",
    .summary = "A replica of each expert, picked by rank or by token from rows of `[count, "
               "replicas...]`. The mask drops a choice whose share of its token's scales is below "
               "the threshold.",
    .examples = "ints(2, n, 2), tensor([[2, 0, 2], [1, 1, 0]]).int(), expert_scales=full(n, 2), "
                "pruning_threshold=full(2) / 2, local_rank_id=1, world_size=2",
    .body = update_expert,
    .chips = kA3 | k950,
    .base_formats = kAllFamilies,
});

}  // namespace anynpu::backend::moe
