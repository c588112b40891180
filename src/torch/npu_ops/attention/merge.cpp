#include "torch/npu_ops/attention/merge.h"

#include <ATen/ops/stack.h>

#include "runtime/rule_table.h"
#include "torch/npu_ops/core/record.h"

namespace anynpu::backend::attention {

Partial merge(std::span<const Partial> parts) {
  Tensors logs;
  for (const Partial& part : parts) logs.push_back(part.logsumexp);
  const Tensor weights = at::stack(logs);
  weights.masked_fill_(weights.eq(kInfinity), -kInfinity);
  const Tensor max = weights.amax(0).clamp_min_(-kLargest);
  const Tensor sum = weights.sub_(max).exp_().sum(0);
  weights.div_(sum.clamp_min(1));

  Tensor out;
  for (int64_t i = 0; const Partial& part : parts) {
    // A part without keys may hold anything.
    const Tensor weight = weights[i++].unsqueeze(-1);
    const Tensor share = part.out.mul(weight).masked_fill_(weight.eq(0), 0);
    out = out.defined() ? out.add_(share) : share;
  }
  return {out, sum.log_().add_(max)};
}

namespace {

void attention_update(Op& op, InList logs, InList outs, int64_t update_type, Out out,
                      Out logsumexp) {
  op.check(!logs.empty() && logs.size() == outs.size(),
           "lse and local_out must hold as many tensors, and at least one, got ", logs.size(),
           " and ", outs.size());
  op.check_between("update_type", update_type, 0, 1);
  const Arg& first = outs[0];
  op.check_tensor(first, kFloats);
  op.check_rank(first, 2);
  std::vector<Partial> parts;
  for (size_t i = 0; i < logs.size(); ++i) {
    op.check_tensor(outs[i], {first.dtype}, {first.shape});
    op.check_tensor(logs[i], {kFloat32}, {first.shape.before(1)});
    parts.push_back({*outs[i], *logs[i]});
  }
  const Size size = first.shape[1];
  op.limit(rules::kAttentionSize,
           op.traces() || (parts.size() <= 16 && size >= 8 && size <= 512 && size % 8 == 0), "got ",
           parts.size(), " parts with heads of size ", size);
  Op::result(out, first.dtype, first.shape);
  if (update_type == 1) Op::result(logsumexp, kFloat32, logs[0].shape);
  if (op.traces()) return;

  const Partial whole = merge(parts);
  out = whole.out;
  if (update_type == 1) logsumexp = whole.logsumexp;
}

}  // namespace

const Operator kAttentionUpdate({
    .schema = "npu_attention_update(Tensor[] lse, Tensor[] local_out, int update_type) -> (Tensor, "
              "Tensor)",
    .summary = "Merges the outputs for parts of the keys by their logsumexps. With `update_type` 1 "
               "it also returns the logsumexp of them all.",
    .examples = "[full(n), full(n)], [half(n, 16), half(n, 16)], 1",
    .body = attention_update,
    .chips = kFromA2,
    .base_formats = kAllFamilies,
});

}  // namespace anynpu::backend::attention
