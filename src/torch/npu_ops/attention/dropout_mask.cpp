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

}  // namespace

Dropout drawn_dropout(Op& op, const Tensor& query, double keep_prob, RandomState state) {
  const std::shared_ptr<const RandomState> replayed = replayed_state(state);
  if (!replayed || capture_of(op.stream()) == nullptr) {
    if (replayed) state = *replayed;
    return {.keep_prob = keep_prob, .seed = state.seed, .offset = state.offset};
  }
  const Tensor on_device = query.new_empty({2}, at::kLong);
  run_at_replay(op.stream(), "attention's seed", [=] {
    on_device.copy_(upload({replayed->seed, replayed->offset}, at::kLong, on_device));
  });
  return {.keep_prob = keep_prob, .state = on_device};
}

ops::dropout::Bits bits_of(TorchCall& call, const Dropout& dropout) {
  return {.mask = call.dense("dropout_mask", dropout.mask).as<uint8_t>(),
          .mask_bytes = dropout.mask.defined() ? dropout.mask.numel() : 0,
          .seed = static_cast<uint64_t>(dropout.seed),
          .offset = static_cast<uint64_t>(dropout.offset),
          .state = call.dense("the seed", dropout.state).as<uint64_t>(),
          .keep_below = ops::dropout::Bits::threshold_for(dropout.keep_prob)};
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
