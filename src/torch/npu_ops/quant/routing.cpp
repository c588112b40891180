#include "ops/moe/init_routing.h"
#include "torch/npu_ops/core/record.h"

namespace anynpu::backend::quant {
namespace {

// The later npu_moe_init_routing_v2 does the same, and has other names for it.
void init_routing_quant(Op& op, In x, In experts, In scale, In offset, int64_t active_num,
                        int64_t capacity, int64_t expert_num, int64_t drop_pad_mode,
                        int64_t count_mode, bool count_before_capacity, int64_t quant_mode,
                        Out expanded, Out rows, Out counts, Out before_capacity, Out scales) {
  op.check_between("quant_mode", quant_mode, 0, 1);
  op.check_between("expert_tokens_num_mode", count_mode, 0, 2);
  if (quant_mode == 1) op.no_effect("offset", "with quant_mode 1");
  const bool padded = drop_pad_mode == 1,
             counted = padded ? count_before_capacity : count_mode != 0;
  ops::Tensor totals;
  ops::moe_init_routing_v3(op, op.dense(x), op.dense(experts), op.dense(scale),
                           quant_mode == 0 ? op.dense(offset) : ops::Tensor(), active_num, capacity,
                           expert_num, drop_pad_mode, !padded && count_mode == 1 ? 0 : 1, counted,
                           quant_mode, {}, /*row_idx_type=*/0, expanded, rows, totals, scales);
  if (!counted) return;
  Output& result = padded ? before_capacity : counts;
  Op::result(result, kInt32, totals.shape);
  if (!op.traces()) result = op.made(totals);
}

}  // namespace

const Operator kInitRoutingQuant({
    .schema = "npu_moe_init_routing_quant(Tensor x, Tensor expert_idx, *, Tensor? scale=None, "
              "Tensor? offset=None, int active_num=1024, int expert_capacity=0, int "
              "expert_num=256, int drop_pad_mode=0, int expert_tokens_num_mode=0, bool "
              "expert_tokens_before_capacity_flag=False, int quant_mode=1) -> (Tensor, Tensor, "
              "Tensor, Tensor, Tensor)",
    .summary = "Permutes and quantises to int8. Returns the rows, each slot's row, the experts' "
               "running sums (`expert_tokens_num_mode` 1) or counts (2), their counts before the "
               "capacity, and the scales. Those not asked for are None.",
    .examples = "full(n, 8), ints(4, n, 2), active_num=5, expert_num=4, expert_tokens_num_mode=2\n"
                "full(n, 8), ints(4, n, 2), scale=full(1), offset=full(1), expert_capacity=2, "
                "expert_num=4, drop_pad_mode=1, expert_tokens_before_capacity_flag=True, "
                "quant_mode=0",
    .body = init_routing_quant,
    .chips = kFromA2,
    .base_formats = kAllFamilies,
});

}  // namespace anynpu::backend::quant
