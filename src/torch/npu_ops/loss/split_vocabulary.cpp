// Cross entropy of a linear layer whose vocabulary is split among ranks. The caller reduces the
// statistics between the first step and the second.

#include <ATen/ops/arange.h>
#include <ATen/ops/constant_pad_nd.h>

#include <algorithm>

#include "ops/core/limits.h"
#include "torch/npu_ops/core/indices.h"
#include "torch/npu_ops/core/record.h"
#include "torch/npu_ops/matmul/layer.h"

namespace anynpu::backend::loss {
namespace {

constexpr int64_t kFlagsPerByte = 8;
constexpr int64_t kLogitsAtOnce = int64_t{1} << 26;

Size bytes_for(Size flags) { return (flags + (kFlagsPerByte - 1)) / kFlagsPerByte; }

// The first flag of a byte is its highest bit.
Tensor flag_positions(const Tensor& like) {
  return at::arange(kFlagsPerByte - 1, -1, -1, like.options().dtype(at::kInt));
}

Tensor pack_flags(const Tensor& flags) {
  const Tensor bits = at::constant_pad_nd(flags.to(at::kInt), {0, -flags.size(0) & 7}, 1);
  return bits.view({-1, kFlagsPerByte}).bitwise_left_shift(flag_positions(flags)).sum(1);
}

Tensor unpack_flags(const Tensor& bytes) {
  const Tensor words = bytes.to(at::kInt).unsqueeze(1);
  return words.bitwise_right_shift(flag_positions(bytes)).bitwise_and_(1).flatten();
}

void check_output_layer(const Op& op, In input, In weight) {
  op.check_tensor(input, kHalves);
  op.check_rank(input, 2);
  op.check_rank(weight, 2);
  op.check_tensor(weight, {input.dtype}, {{weight.shape[0], input.shape[1]}});
  op.check(weight.shape[0] != 0, "weight must have a row, got shape ", weight.shape);
}

// Runs of tokens, so that the logits of all never exist at once.
std::vector<Group> runs_of_tokens(In input, In weight) {
  const int64_t tokens = input->size(0);
  const int64_t step = std::max<int64_t>(kLogitsAtOnce / weight->size(0), 1);
  std::vector<Group> runs;
  for (int64_t first = 0; first < tokens; first += step) {
    runs.push_back({std::ssize(runs), first, std::min(first + step, tokens)});
  }
  return runs;
}

Tensor logits_of(const Group& run, In input, In weight) {
  return matmul::Layer{weight->t()}.apply(run.of(*input), input.dtype);
}

Tensor softmax_from(const Tensor& logits, const Tensor& maxima, const Tensor& sums) {
  return logits.sub(maxima.unsqueeze(1)).exp_().div_(sums.unsqueeze(1));
}

void online_max_sum(Op& op, In input, In weight, In target, int64_t first, int64_t last,
                    bool return_logits, Out maxima, Out sums, Out predicted, Out mask,
                    Out local_target, Out logits) {
  check_output_layer(op, input, weight);
  const Size tokens = input.shape[0], words = weight.shape[0];
  op.check_tensor(target, kIndices, {{tokens}});
  op.check_between("vocab_start_index", first, 0, INT64_MAX);
  op.check_between("vocab_end_index", last, first, INT64_MAX);
  op.limit(rules::kFusedForm, last - first < words,
           "vocab_end_index is inclusive, and should be less than ", words,
           " past vocab_start_index, got ", last, " and ", first);
  op.limit(rules::kFusedForm, input.shape[1] < 65535, "the last axis should be below 65535, got ",
           input);
  for (Output* each : {&maxima, &sums, &predicted}) Op::result(*each, kFloat32, {tokens});
  Op::result(mask, kUInt8, {bytes_for(tokens)});
  Op::result(local_target, target.dtype, {tokens});
  if (return_logits) Op::result(logits, input.dtype, {tokens, words});
  if (op.traces() || tokens == 0) return;

  const Tensor ids = target->to(at::kLong), elsewhere = ids.lt(first).logical_or_(ids.gt(last));
  mask = pack_flags(elsewhere);
  local_target = checked_indices(
      op, ids.sub(first).masked_fill_(elsewhere, 0), {.bound = words},
      "target - vocab_start_index must be within the {bound} rows of weight, got {value}");
  for (Output* each : {&maxima, &sums, &predicted}) *each = ids.new_empty({tokens}, at::kFloat);
  if (return_logits) logits = input->new_empty(plain(logits.shape));
  for (const Group& run : runs_of_tokens(input, weight)) {
    const Tensor rounded = logits_of(run, input, weight);
    if (return_logits) run.of(*logits).copy_(rounded);
    const Tensor shifted = rounded.sub(run.of(*maxima).copy_(rounded.amax(1)).unsqueeze(1));
    run.of(*predicted).copy_(shifted.gather(1, run.of(*local_target).unsqueeze(1)).squeeze(1));
    run.of(*sums).copy_(shifted.exp_().sum(1));
  }
  predicted->masked_fill_(elsewhere, 0);
}

void loss_from_max_sum(Op& op, In maxima, In sums, In predicted, In logits, Out loss, Out softmax) {
  op.check_rank(maxima, 1);
  for (const Arg* each : {&maxima, &sums, &predicted})
    op.check_tensor(*each, {kFloat32}, {maxima.shape});
  Op::result(loss, kFloat32, maxima.shape);
  if (logits.present()) {
    op.check_rank(logits, 2);
    op.check_tensor(logits, kFloats, {{maxima.shape[0], logits.shape[1]}});
    Op::result(softmax, kFloat32, logits.shape);
  }
  if (op.traces()) return;

  loss = sums->log().sub_(*predicted);
  if (logits.present()) softmax = softmax_from(*logits, *maxima, *sums);
}

void max_sum_grad(Op& op, In grad, In input, In weight, In mask, In local_target, In maxima,
                  In sums, In softmax, Out dinput, Out dweight) {
  check_output_layer(op, input, weight);
  const Size tokens = input.shape[0], words = weight.shape[0];
  op.check_tensor(grad, {kFloat32}, {{tokens}});
  op.check_tensor(mask, {kUInt8}, {{mask.numel()}});
  op.check(mask.numel() >= bytes_for(tokens), "target_mask must have a bit for each of ", tokens,
           " tokens, got shape ", mask.shape);
  op.check_tensor(local_target, kIndices, {{tokens}});
  op.check_optional(softmax, {kFloat32}, {{tokens, words}});
  op.check(softmax.present() || (maxima.present() && sums.present()),
           "logits_max and sum_exp_logits are needed without softmax");
  for (const Arg* each : {&maxima, &sums}) op.check_optional(*each, {kFloat32}, {{tokens}});
  op.limit(rules::kFusedForm, words >= 128, "weight should have at least 128 rows, got ", weight);
  Op::result(dinput, input.dtype, input.shape);
  Op::result(dweight, input.dtype, weight.shape);
  if (op.traces()) return;

  const Tensor places =
      checked_indices(op, *local_target, {.bound = words},
                      "masked_target must be within the {bound} rows of weight, got {value}");
  const Tensor steps = unpack_flags(*mask).sub_(1).to(at::kFloat);  // -1 where the target is here.
  dinput = input->new_empty(input->sizes());
  dweight = grad->new_zeros(weight->sizes());
  for (const Group& run : runs_of_tokens(input, weight)) {
    const Tensor probabilities =
        softmax.present()
            ? run.of(*softmax).clone(c10::MemoryFormat::Contiguous)
            : softmax_from(logits_of(run, input, weight), run.of(*maxima), run.of(*sums));
    const Tensor dlogits =
        probabilities.scatter_add_(1, run.of(places).unsqueeze(1), run.of(steps).unsqueeze(1))
            .mul_(run.of(*grad).unsqueeze(1))
            .to(input->scalar_type());
    matmul::multiply_into(run.of(*dinput), dlogits, *weight);
    dweight->add_(matmul::Layer{run.of(*input)}.apply(dlogits.t(), kFloat32));
  }
}

}  // namespace

const Operator kOnlineMaxSum({
    .schema = "npu_fused_linear_online_max_sum(Tensor input, Tensor weight, Tensor target, int "
              "vocab_start_index, int vocab_end_index, bool return_logits=False) -> (Tensor, "
              "Tensor, Tensor, Tensor, Tensor, Tensor)",
    .summary =
        "For each row of `input @ weight.T`: its maximum, and less that, its sum of "
        "exponentials and its target's logit. Then a bit for each target outside the "
        "inclusive range (the first in a byte's highest), the targets' rows of `weight`, and "
        "the logits if asked.",
    .examples = "half(n, 8), half(16, 8), data(ints(24, n)), 4, 19, True",
    .body = online_max_sum,
    .chips = kFromA2,
    .base_formats = kAllFamilies,
});

const Operator kLossFromMaxSum({
    .schema = "npu_fused_cross_entropy_loss_with_max_sum(Tensor logits_max, Tensor sum_exp_logits, "
              "Tensor predicted_logits, *, float? label_smoothing=0.0, Tensor? input=None, Tensor? "
              "weight=None, Tensor? vocab_parallel_logits=None) -> (Tensor, Tensor)",
    .summary =
        "`log(sum_exp_logits) - predicted_logits`, and the float32 softmax if the logits are "
        "given.",
    .examples = "full(n), full(n), full(n), vocab_parallel_logits=half(n, 16)",
    .body = loss_from_max_sum,
    .chips = kFromA2,
    .unsupported = "label_smoothing input weight",
    .base_formats = kAllFamilies,
});

const Operator kMaxSumGrad({
    .schema =
        "npu_fused_linear_cross_entropy_loss_with_max_sum_backward(Tensor grad, Tensor input, "
        "Tensor weight, Tensor target_mask, Tensor masked_target, float label_smoothing=0.0, "
        "Tensor? logits_max=None, Tensor? sum_exp_logits=None, Tensor? softmax=None) -> "
        "(Tensor, Tensor)",
    .summary = "The gradients of `input` and `weight`, from `softmax` or else from the statistics. "
               "Autograd does not call it.",
    .examples = "full(n), half(n, 8), half(128, 8), ints(256, n).byte(), ints(128, n), "
                "logits_max=full(n) + 9, sum_exp_logits=full(n)",
    .body = max_sum_grad,
    .chips = kFromA2,
    .unsupported = "label_smoothing",
    .base_formats = kAllFamilies,
});

}  // namespace anynpu::backend::loss
