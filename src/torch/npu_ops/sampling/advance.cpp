// Prepares the inputs of the next decoding step on the device.

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>

#include "runtime/rule_table.h"
#include "runtime/settings.h"
#include "torch/npu_ops/core/indices.h"
#include "torch/npu_ops/core/record.h"

namespace anynpu::backend::sampling {
namespace {

void advance_step(Op& op, In tokens, In sampled, In positions, In lengths, In slots, In table,
                  int64_t sequences, int64_t queries, int64_t block_size, In drafts, In accepted) {
  const bool speculates = drafts.present() || accepted.present();
  op.check_between("num_seqs", sequences, 1, INT32_MAX);
  op.check_between("num_queries", queries, speculates ? sequences : 1, sequences);
  op.check_between("block_size", block_size, 1, INT32_MAX);
  Size each = 1;
  if (speculates) {
    op.check_rank(drafts, 2);
    op.check_tensor(drafts, {kInt64}, {{sequences, drafts.shape[1]}});
    op.check_tensor(accepted, {kInt64}, {{sequences}});
    each = drafts.shape[1] + 1;
  }
  for (const Arg* one : {&tokens, &positions, &lengths, &slots})
    op.check_tensor(*one, {kInt64}, {{sequences * each}});
  op.check_tensor(sampled, {kInt64}, {{queries, each}});
  op.check_rank(table, 2);
  op.check_tensor(table, {kInt64}, {{sequences, max(table.shape[1], 1)}});
  op.limit(rules::kFusedForm, speculates || queries < sequences,
           "without spec_token, num_seqs should exceed num_queries, got ", sequences, " and ",
           queries);
  if (op.traces()) return;

  const auto active = [&](In tensor) {
    return tensor->unflatten(0, {sequences, each}).narrow(0, 0, queries);
  };
  const Tensor next =
      speculates ? active(positions).add(accepted->unsqueeze(1)).add_(1) : active(lengths).clone();
  const Tensor column =
      checked_indices(op, next.floor_divide(block_size), {.bound = table.shape[1]},
                      "a sequence must stay within the {bound} columns of block_tables, got column "
                      "{value}");
  Tensor block, new_tokens = *sampled;
  if (speculates) {
    block = table->gather(1, column);
    const Tensor last = sampled->ge(0).cumprod(1).sum(1, /*keepdim=*/true).sub_(1);
    new_tokens = at::cat({sampled->gather(1, last.remainder_(int64_t{each})), *drafts}, 1);
  } else {
    // Ascend adds the offset of a sequence's row to the block that the first row names.
    block = table->take(column).add_(at::arange(queries, column.options()).unsqueeze(1),
                                     table->size(1));
    // Of the padding, it resets one entry for each round of its cores.
    const int64_t cores = settings().chip.vector_cores;
    for (const Arg* one : {&tokens, &positions, &slots})
      one->value.slice(0, queries, sequences, cores).fill_(one == &slots ? -1 : 0);
  }
  active(tokens).copy_(new_tokens);
  active(positions).copy_(next);
  active(lengths).copy_(next.add(1));
  active(slots).copy_(next.remainder(block_size).add_(block, block_size));
}

}  // namespace

const Operator kAdvanceStep({
    .schema = "npu_advance_step_flashattn(Tensor(a!) input_tokens, Tensor sampled_token_ids, "
              "Tensor(b!) input_positions, Tensor(c!) seq_lens, Tensor(d!) slot_mapping, Tensor "
              "block_tables, int num_seqs, int num_queries, int block_size, *, Tensor? "
              "spec_token=None, Tensor? accepted_num=None) -> ()",
    .summary = "Moves tokens, positions, lengths and slots on by a step, or by the accepted tokens "
               "and one. Without `spec_token`, sequence `i` gets the block `block_tables[0, "
               "position // block_size] + i * columns`, as upstream's test has it.",
    .examples = "data(arange(n + 1)), data(arange(n)[:, None]), data(arange(n + 1)), arange(n + "
                "1), data(arange(n + 1)), data(ints(8, n + 1, 2).long()), n + 1, n, 16",
    .body = advance_step,
    .chips = kFromA2,
    .base_formats = kAllFamilies,
});

}  // namespace anynpu::backend::sampling
