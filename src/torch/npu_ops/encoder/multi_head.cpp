// Attention with its four projections.

#include <ATen/ops/linear.h>

#include <array>
#include <cmath>

#include "ops/core/limits.h"
#include "torch/npu_ops/core/record.h"
#include "torch/npu_ops/encoder/heads.h"
#include "torch/npu_ops/sampling/dropout.h"

namespace anynpu::backend::encoder {
namespace {

struct Projection {
  Projection(Op& op, std::string_view weight_name, std::string_view bias_name, In like)
      : weight(op.tensor(weight_name)), bias(op.tensor(bias_name)) {
    const Size width = like.shape[1];
    op.check_tensor(weight, {like.dtype}, {{width, width}});
    op.check_optional(bias, {like.dtype}, {{width}, {1, width}});
  }

  Tensor of(const Tensor& rows) const {
    return at::linear(rows, *weight, bias.present() ? bias->flatten() : Tensor());
  }

  Arg weight;
  Arg bias;
};

struct MultiHead {
  explicit MultiHead(Op& op)
      : query(op.tensor("query")),
        key(op.tensor("key")),
        value(op.tensor("value")),
        bits(op.tensor("dropout_mask")),
        drop_prob(op.arguments()["dropout_prob"].toDouble()) {
    const auto aligned = [&](std::string_view name) {
      const int64_t size = op.arguments()[name].toInt();
      op.check(size > 0 && size % 16 == 0 && size <= INT32_MAX, name,
               " should be positive and align to 16, got ", size);
      return size;
    };
    const int64_t heads = aligned("attn_head_num"), size = aligned("attn_dim_per_head"),
                  src_len = aligned("src_len"), tgt_len = aligned("tgt_len");
    op.check_rank(query, 2);
    const Size batch = query.shape[0] / tgt_len;
    op.check_tensor(query, kFloats, {{batch * tgt_len, heads * size}});
    ops::limit_to_dtypes(op, query, {kFloat16});
    op.check_tensor(key, {query.dtype}, {{batch * src_len, heads * size}});
    op.check_tensor(value, {query.dtype}, {key.shape});
    projections = {{op, "query_weight", "query_bias", query},
                   {op, "key_weight", "key_bias", query},
                   {op, "value_weight", "value_bias", query},
                   {op, "out_proj_weight", "out_proj_bias", query}};
    queries = {batch, heads, tgt_len, size};
    keys = queries.with_size(2, src_len);
    scores = queries.with_size(3, src_len);
    scale = 1 / std::sqrt(static_cast<double>(size));
    softmax_dtype = op.arguments()["softmax_use_float"].toBool() ? kFloat32 : query.dtype;
    sampling::check_probability(op, "dropout_prob", drop_prob);
    if (drop_prob == 0 || !bits.present()) return;
    op.check_tensor(bits, {kUInt8});
    op.check(bits.numel() * 8 >= scores.numel(), "dropout_mask must have a bit for each score of ",
             scores, ", got ", bits);
  }

  Arg query, key, value, bits;
  double drop_prob;
  std::vector<Projection> projections;
  Shape queries, keys, scores;
  double scale = 0;
  DType softmax_dtype = kUndefined;
};

void multi_head(Op& op, Out y, Out bits, Out q, Out k, Out v, Out softmax, Out kept, Out context) {
  const MultiHead given(op);
  const Arg mask = op.tensor("attn_mask");
  check_added_mask(op, mask, given.scores);
  const c10::SymInt count = op.sym(given.scores.numel());
  bits = given.drop_prob > 0 && given.bits.present()
             ? given.bits->flatten().narrow_symint(0, 0, count / 8).clone()
             : sampling::draw_bits(count, 1 - given.drop_prob, given.query->options());
  q = split_heads(op, given.projections[0].of(*given.query).mul(given.scale), given.queries);
  k = split_heads(op, given.projections[1].of(*given.key), given.keys);
  v = split_heads(op, given.projections[2].of(*given.value), given.keys);
  softmax =
      q->matmul(k->mT()).add(*mask).softmax(-1, at::kFloat).to(to_scalar_type(given.softmax_dtype));
  kept = sampling::keep_by_bits(softmax->to(q->scalar_type()), *bits, given.drop_prob);
  context = join_heads(kept->matmul(*v));
  y = given.projections[3].of(*context);
}

void multi_head_grad(Op& op, Out dwq, Out dwk, Out dwv, Out dwo, Out dquery, Out dkey, Out dvalue,
                     Out dbq, Out dbk, Out dbv, Out dbo) {
  const MultiHead given(op);
  const DType dtype = given.query.dtype;
  const auto saved = [&](std::string_view name, DType its_dtype, const Shape& shape) {
    const Arg one = op.tensor(name);
    op.check_tensor(one, {its_dtype}, {shape});
    return *one;
  };
  const Tensor q = saved("query_res", dtype, given.queries),
               k = saved("key_res", dtype, given.keys), v = saved("value_res", dtype, given.keys),
               softmax = saved("attn_scores", given.softmax_dtype, given.scores),
               kept = saved("attn_res", dtype, given.scores),
               context = saved("context", dtype, given.query.shape),
               dy = saved("y_grad", dtype, given.query.shape);
  const Size width = given.query.shape[1];
  const std::array dweights{&dwq, &dwk, &dwv, &dwo}, dbiases{&dbq, &dbk, &dbv, &dbo};
  for (Output* one : dweights) Op::result(*one, dtype, {width, width});
  for (Output* one : dbiases) Op::result(*one, dtype, {1, width});
  Op::result(dquery, dtype, given.query.shape);
  for (Output* one : {&dkey, &dvalue}) Op::result(*one, dtype, given.key.shape);
  if (op.traces()) return;

  const auto through = [&](size_t which, const Tensor& input, const Tensor& grad) {
    *dweights.at(which) = grad.t().mm(input);
    *dbiases.at(which) = grad.sum(0);
    return grad.mm(*given.projections[which].weight);
  };
  const Tensor dheads = split_heads(op, through(3, context, dy), given.queries);
  const Tensor dsoftmax =
      sampling::keep_by_bits(dheads.matmul(v.mT()), *given.bits, given.drop_prob);
  const Tensor dscores = sampling::through_softmax(dsoftmax, softmax).to(q.scalar_type());
  dquery = through(0, *given.query, join_heads(dscores.matmul(k)).mul_(given.scale));
  dkey = through(1, *given.key, join_heads(dscores.mT().matmul(q)));
  dvalue = through(2, *given.value, join_heads(kept.mT().matmul(dheads)));
}

}  // namespace

const Operator kMultiHead({
    .schema = "npu_multi_head_attention(Tensor query, Tensor key, Tensor value, Tensor "
              "query_weight, Tensor key_weight, Tensor value_weight, Tensor attn_mask, Tensor "
              "out_proj_weight, Tensor? query_bias, Tensor? key_bias, Tensor? value_bias, Tensor? "
              "out_proj_bias, Tensor? dropout_mask, int attn_head_num, int attn_dim_per_head, int "
              "src_len, int tgt_len, float dropout_prob, bool softmax_use_float) -> (Tensor, "
              "Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    .summary =
        "Attention with its projections, on `[batch * tokens, heads * size]`. The four sizes "
        "are multiples of 16, and `attn_mask` is added to the scores. It returns the "
        "output, the dropout mask's bits, the heads of the scaled query, the key and the "
        "value, the softmax before and after dropout, and the input of the last projection.",
    .examples = "*[half(16 * n, 256)] * 3, *half(3, 256, 256) / 32, half(16), half(256, 256) / 32, "
                "*[None] * 4, ints(256, 512 * n).byte(), 16, 16, 16, 16, 0.25, True",
    .body = multi_head,
    .form = Form::kComposite,
    .deprecated = "",
});

const Operator kMultiHeadGrad({
    .schema =
        "npu_multi_head_attention_backward(Tensor query, Tensor key, Tensor value, Tensor "
        "query_weight, Tensor key_weight, Tensor value_weight, Tensor out_proj_weight, "
        "Tensor? query_bias, Tensor? key_bias, Tensor? value_bias, Tensor? out_proj_bias, "
        "Tensor query_res, Tensor key_res, Tensor value_res, Tensor attn_scores, Tensor "
        "attn_res, Tensor context, Tensor y_grad, Tensor dropout_mask, int attn_head_num, int "
        "attn_dim_per_head, int src_len, int tgt_len, float dropout_prob, bool "
        "softmax_use_float) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, "
        "Tensor, Tensor, Tensor, Tensor)",
    .summary = "The gradients of the four weights, the three inputs and the four biases, the last "
               "as rows.",
    .examples = "*[half(16, 256)] * 3, *[half(256, 256) / 32] * 4, *[None] * 4, "
                "*[half(1, 16, 16, 16)] * 3, full(1, 16, 16, 16) / 16, half(1, 16, 16, 16), "
                "*half(2, 16, 256), ints(256, 512).byte(), 16, 16, 16, 16, 0.25, True",
    .body = multi_head_grad,
});

}  // namespace anynpu::backend::encoder
