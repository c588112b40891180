#include "torch/npu_ops/attention/dropout_mask.h"

#include "ops/attention/dropout.h"
#include "runtime/capture.h"
#include "torch/graph/graph.h"
#include "torch/npu_ops/core/record.h"

namespace anynpu::backend::attention {
namespace {

void gen_mask(Op& op, In /*self*/, Sizes size, double p, Size seed, Size offset, Out mask) {
  op.check(p >= 0 && p <= 1, "p must be between 0 and 1, got ", p);
  ops::dropout_gen_mask(op, Shape(size).numel(), 1 - p, seed, offset, mask);
}

Tensor draw_mask(TorchCall& call, int64_t count, double keep_prob, RandomState state) {
  ops::Tensor mask;
  ops::dropout_gen_mask(call, count, keep_prob, state.seed, state.offset, mask);
  return call.made(mask);
}

}  // namespace

Tensor attention_mask(Op& op, const Tensor& query, int64_t count, double keep_prob,
                      RandomState state) {
  const std::shared_ptr<const RandomState> replayed = replayed_state(state);
  if (!replayed || capture_of(op.stream()) == nullptr)
    return draw_mask(op, count, keep_prob, replayed ? *replayed : state);
  Tensor mask = query.new_empty({(count + 127) / 128 * 16}, at::kByte);
  run_at_replay(op.stream(), "attention's dropout mask", [=] {
    TorchCall later("npu_fusion_attention", mask);
    mask.copy_(draw_mask(later, count, keep_prob, *replayed));
  });
  return mask;
}

const Operator kDropoutGenMask({
    .schema = "_npu_dropout_gen_mask.Tensor(Tensor self, SymInt[] size, float p, SymInt seed, "
              "SymInt offset, *, bool? parallel=True, bool? sync=None) -> Tensor",
    .summary = "The bits that `npu_fusion_attention` drops by. `self` only names the device.",
    .examples = "half(2), [n, 50], 0.5, 1, 0",
    .body = gen_mask,
    .hints = "parallel sync",
});

}  // namespace anynpu::backend::attention
