// The steps of BERT's self-attention.

#include <ATen/ops/layer_norm.h>
#include <ATen/ops/var_mean.h>

#include <array>

#include "ops/core/limits.h"
#include "torch/npu_ops/core/record.h"
#include "torch/npu_ops/encoder/heads.h"
#include "torch/npu_ops/sampling/dropout.h"

namespace anynpu::backend::encoder {
namespace {

// Returns the shape of the scores.
Shape check_layers(const Op& op, In query, In key, In value, double keep_prob) {
  op.check_tensor(query, kFloats);
  ops::limit_to_dtypes(op, query, {kFloat16});
  op.check_rank(query, 4);
  op.check_tensor(key, {query.dtype}, {query.shape});
  op.check_tensor(value, {query.dtype}, {query.shape});
  sampling::check_probability(op, "keep_prob", keep_prob);
  return query.shape.with_size(3, query.shape[2]);
}

void scored_attention(Op& op, In query, In key, In value, In mask, const at::Scalar& scale,
                      double keep_prob, Out y, Out softmax, Out bytes) {
  check_added_mask(op, mask, check_layers(op, query, key, value, keep_prob));
  // Scaled first, a product does not overflow in 16 bits.
  const Tensor scores = query->mul(scale.toDouble()).matmul(key->mT()).add(*mask);
  softmax = scores.softmax(-1).to(query->scalar_type());
  bytes = sampling::draw_bytes(softmax->sym_numel(), keep_prob, query->options());
  y = join_heads(sampling::keep_by_bytes(*softmax, *bytes, keep_prob).matmul(*value));
}

void attention_alone(Op& op, In query, In key, In value, In mask, const at::Scalar& scale,
                     double keep_prob, Out y) {
  Output softmax, bytes;
  scored_attention(op, query, key, value, mask, scale, keep_prob, y, softmax, bytes);
}

void scored_attention_grad(Op& op, In grad, In softmax, In query, In key, In value, In bytes,
                           const at::Scalar& scale, double keep_prob, Out dq, Out dk, Out dv) {
  const Shape scores = check_layers(op, query, key, value, keep_prob), &heads = query.shape;
  op.check_tensor(grad, {query.dtype});
  op.check(grad.numel() == query.numel(), grad, " must have as many elements as ", query);
  op.check_tensor(softmax, {query.dtype}, {scores});
  op.check_tensor(bytes, {kUInt8}, {{scores.numel()}});
  const double factor = scale.toDouble();
  const bool joins = op.name().ends_with("grad");
  for (Output* one : {&dq, &dk, &dv}) Op::result(*one, query.dtype, joins ? grad.shape : heads);
  if (op.traces()) return;

  const Tensor dheads = split_heads(op, *grad, heads);
  const Tensor dsoftmax = sampling::keep_by_bytes(dheads.matmul(value->mT()), *bytes, keep_prob);
  const Tensor dscores =
      sampling::through_softmax(dsoftmax, *softmax).mul_(factor).to(query->scalar_type());
  dq = dscores.matmul(*key);
  dk = dscores.mT().matmul(*query);
  dv = sampling::keep_by_bytes(*softmax, *bytes, keep_prob).mT().matmul(dheads);
  if (!joins) return;
  for (Output* one : {&dq, &dk, &dv}) *one = join_heads(**one);
}

void check_kernels(const Op& op, In x, std::array<const Arg*, 3> kernels) {
  op.check_tensor(x, kFloats);
  op.check_rank(x, 2);
  for (const Arg* one : kernels) op.check_tensor(*one, {x.dtype}, {{x.shape[1], x.shape[1]}});
}

void norm_and_project(Op& op, In x, In wq, In wk, In wv, In gamma, In beta, In bq, In bk, In bv,
                      int64_t seq_len, int64_t heads, double eps, OutList results) {
  const std::array kernels{&wq, &wk, &wv}, biases{&bq, &bk, &bv};
  check_kernels(op, x, kernels);
  const Size rows = x.shape[0], width = x.shape[1];
  for (const Arg* one : {&gamma, &beta, &bq, &bk, &bv}) op.check_optional(*one, kFloats, {{width}});
  op.check(seq_len > 0 && heads > 0 && width > 0 && rows % seq_len == 0 && width % heads == 0,
           "seq_len must divide the rows of ", x, " and num_heads its columns, got ", seq_len,
           " and ", heads);
  const Shape layer{rows / seq_len, heads, seq_len, width / heads};
  for (const Shape& shape : {x.shape, layer, layer, layer, Shape{rows}, Shape{rows}}) {
    Op::result(results.emplace_back(), x.dtype, shape);
  }
  if (op.traces() || rows == 0) return;

  const Tensor wide = x->to(at::kFloat);
  results[0] = at::layer_norm(wide, {width}, gamma->to(at::kFloat), beta->to(at::kFloat), eps)
                   .to(x->scalar_type());
  for (size_t i = 0; i < kernels.size(); ++i) {
    const Tensor product = results[0]->mm(**kernels.at(i));
    if (biases.at(i)->present()) product.add_(**biases.at(i));
    results[1 + i] = split_heads(op, product, layer);
  }
  std::tie(results[5], results[4]) = at::var_mean(wide, 1, /*unbiased=*/false);
}

void projections_grad(Op& op, In dq, In dk, In dv, In wq, In wk, In wv, In x, In residual,
                      OutList results) {
  const std::array kernels{&wq, &wk, &wv}, grads{&dq, &dk, &dv};
  check_kernels(op, x, kernels);
  for (const Arg* one : {&dq, &dk, &dv, &residual}) op.check_tensor(*one, {x.dtype}, {x.shape});
  const Shape row = x.shape.from(1);
  for (const Shape& shape : {x.shape, wq.shape, wq.shape, wq.shape, row, row, row}) {
    Op::result(results.emplace_back(), x.dtype, shape);
  }
  if (op.traces()) return;
  results[0] = residual->to(at::kFloat);
  for (size_t i = 0; i < kernels.size(); ++i) {
    const Tensor& grad = **grads.at(i);
    results[0] = results[0]->add(grad.mm((*kernels.at(i))->t()));
    results[1 + i] = x->t().mm(grad);
    results[4 + i] = grad.sum(0);
  }
}

constexpr const char* kScoreArguments =
    "(Tensor query_layer, Tensor key_layer, Tensor value_layer, Tensor attention_mask, Scalar "
    "scale, float keep_prob, bool query_transpose=False, bool key_transpose=False, bool "
    "bmm_score_transpose_a=False, bool bmm_score_transpose_b=False, bool value_transpose=False, "
    "bool dx_transpose=False) -> ";
constexpr const char* kScoreGradSignature =
    "(Tensor grad_output, Tensor softmax_output, Tensor query_layer, Tensor key_layer, Tensor "
    "value_layer, Tensor mask, Scalar scale, float keep_prob, bool query_transpose=False, bool "
    "key_transpose=False, bool value_transpose=False, bool dx_transpose=False) -> (Tensor, Tensor, "
    "Tensor)";
constexpr std::string_view kScoreTransposes =
    "query_transpose key_transpose bmm_score_transpose_a bmm_score_transpose_b value_transpose "
    "dx_transpose";
constexpr std::string_view kScoreExample = "*half(3, n, 2, 3, 4), half(n, 1, 3, 3), 0.5, 0.75";

}  // namespace

const Operator kScore({
    .schema = {"npu_fused_attention_score", kScoreArguments, "Tensor"},
    .summary = "`dropout(softmax(scale * query @ key.mT + attention_mask)) @ value`, from "
               "`[batch, heads, tokens, size]` to `[batch * tokens, heads * size]`.",
    .examples = kScoreExample,
    .body = attention_alone,
    .form = Form::kComposite,
    .unsupported = kScoreTransposes,
    .deprecated = "npu_fusion_attention",
});

const Operator kScoreAndSaved({
    .schema = {"npu_fused_attention_score_fwd", kScoreArguments, "(Tensor, Tensor, Tensor)"},
    .summary = "`npu_fused_attention_score`, its softmax, and a dropout mask with a byte for each "
               "score.",
    .examples = kScoreExample,
    .body = scored_attention,
    .form = Form::kComposite,
    .unsupported = kScoreTransposes,
});

const Operator kScoreBackward({
    .schema = {"npu_fused_attention_score_backward", kScoreGradSignature},
    .summary = "The gradients of the three layers: from `_backward` in their shape, and from "
               "`_grad` in that of `grad_output`.",
    .examples = "half(3 * n, 8), half(n, 2, 3, 3), *half(3, n, 2, 3, 4), ints(2, 18 * n).byte(), "
                "0.25, 0.75",
    .body = scored_attention_grad,
    .unsupported = "query_transpose key_transpose value_transpose dx_transpose",
});

const Operator kScoreGrad(kScoreBackward, {"npu_fused_attention_score_grad", kScoreGradSignature});

const Operator kNormAndProject({
    .schema =
        "npu_fused_attention_layernorm_qkv_fwd(Tensor x, Tensor kernel_query, Tensor "
        "kernel_key, Tensor kernel_value, Tensor gamma, Tensor beta, Tensor? bias_query=None, "
        "Tensor? bias_key=None, Tensor? bias_value=None, int seq_len=128, int num_heads=12, "
        "float eps=1e-05) -> Tensor[]",
    .summary = "The layer norm of `x`, each `norm @ kernel + bias` as "
               "`[batch, num_heads, seq_len, size]`, and the mean and variance of the rows of `x`.",
    .examples = "half(2 * n, 4), *half(3, 4, 4), half(4), half(4), half(4), None, None, 2, 2",
    .body = norm_and_project,
});

const Operator kProjectionsGrad({
    .schema = "npu_fused_attention_qkv_grad(Tensor grad_output_query, Tensor grad_output_key, "
              "Tensor grad_output_value, Tensor query_kernel, Tensor key_kernel, Tensor "
              "value_kernel, Tensor hidden_states, Tensor grad_output_ln) -> Tensor[]",
    .summary =
        "For the three `hidden_states @ kernel + bias`: the gradient of `hidden_states` plus "
        "`grad_output_ln`, and those of the kernels and the biases.",
    .examples = "*half(3, n, 4), *half(3, 4, 4), *half(2, n, 4)",
    .body = projections_grad,
});

}  // namespace anynpu::backend::encoder
