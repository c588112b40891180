// Merges two results of npu_fusion_attention, for ring attention.

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/searchsorted.h>

#include "ops/index/checks.h"
#include "torch/npu_ops/core/record.h"

namespace anynpu::backend::attention {
namespace {

// Statistics of [T, N] that are laid out as one [N, S] block for each sequence, by token.
Tensor places_in_blocks(const Tensor& ends, int64_t tokens, int64_t heads) {
  const Tensor bounds =
      at::cat({ends.new_zeros({1}), ends.clamp(0, tokens), ends.new_full({1}, tokens)});
  const Tensor token = at::arange(tokens, ends.options()).unsqueeze(1);
  const Tensor next = at::searchsorted(bounds, token, /*out_int32=*/false, /*right=*/true);
  const Tensor begin = bounds.take(next.sub(1));
  return token.add(begin, heads - 1)
      .addcmul(at::arange(heads, ends.options()), bounds.take(next).sub_(begin));
}

void ring_attention_update(Op& op, In out_a, In max_a, In sum_a, In out_b, In max_b, In sum_b,
                           In ends, std::string_view layout, std::string_view statistics_layout,
                           Out out, Out max, Out sum) {
  const bool packed = op.check_choice("input_layout", layout, {"SBH", "TND"}) == 1;
  op.check_choice("input_softmax_layout", statistics_layout, {"", "SBH", "TND"});
  op.unsupported("input_softmax_layout", packed && statistics_layout == "SBH",
                 "as SBH with the layout TND");
  op.check_tensor(out_a, kFloats);
  op.check_rank(out_a, 3);
  op.check_tensor(out_b, {out_a.dtype}, {out_a.shape});
  op.check_rank(max_a, packed ? 3 : 4);
  const Size tokens = out_a.shape[0], heads = packed ? out_a.shape[1] : max_a.shape[1];
  op.check(packed || (heads > 0 && out_a.shape[2] % heads == 0), out_a, " must have the ", heads,
           " heads of ", max_a);
  for (const Arg* each : {&max_a, &sum_a, &max_b, &sum_b}) {
    op.check_tensor(*each, {kFloat32},
                    {packed ? Shape{tokens, heads, 8} : Shape{out_a.shape[1], heads, tokens, 8}});
  }
  if (packed || ends.present()) op.check_tensor(ends, {kInt64}, {{ends.numel()}});
  Op::result(out, out_a.dtype, out_a.shape);
  for (Output* each : {&max, &sum}) Op::result(*each, kFloat32, max_a.shape);
  if (op.traces()) return;

  max = max_a->maximum(*max_b);
  const Tensor share_a = max_a->sub(*max).exp_().mul_(*sum_a);
  const Tensor share_b = max_b->sub(*max).exp_().mul_(*sum_b);
  sum = share_a.add(share_b);
  Tensor places;
  if (packed) {
    op.launch(ops::CheckAscending{
        .count = ends.numel(),
        .values = {op.dense(ends).data, kInt64},
        .most = tokens,
        .report = op.reporter("actual_seq_qlen must stay in order, and within the {bound} tokens, "
                              "got {value}")});
    if (statistics_layout.empty()) places = places_in_blocks(*ends, tokens, heads);
  }
  const auto weighted = [&](In part, const Tensor& share) {
    const Tensor weight = share.select(-1, 0).div(sum->select(-1, 0));
    if (packed) return part->mul((places.defined() ? weight.take(places) : weight).unsqueeze(2));
    return part->unflatten(2, {heads, part.shape[2] / heads})
        .mul(weight.permute({2, 0, 1}).unsqueeze(3));
  };
  out = weighted(out_a, share_a).add_(weighted(out_b, share_b));
}

}  // namespace

const Operator kRingAttentionUpdate({
    .schema = "npu_ring_attention_update(Tensor prev_attn_out, Tensor prev_softmax_max, Tensor "
              "prev_softmax_sum, Tensor cur_attn_out, Tensor cur_softmax_max, Tensor "
              "cur_softmax_sum, *, Tensor? actual_seq_qlen=None, str input_layout=\"SBH\", str "
              "input_softmax_layout=\"\") -> (Tensor, Tensor, Tensor)",
    .summary = "Merges the output, `softmax_max` and `softmax_sum` of two calls of "
               "`npu_fusion_attention`. `input_softmax_layout` is their `softmax_layout`.",
    .examples = "half(n, 2, 4), full(n, 2, 8), full(n, 2, 8), half(n, 2, 4), full(n, 2, 8), "
                "full(n, 2, 8), actual_seq_qlen=tensor([0, n // 2, n]), input_layout='TND'",
    .body = ring_attention_update,
    .chips = kFromA2,
    .base_formats = kAllFamilies,
});

}  // namespace anynpu::backend::attention
