// Attention for training in HiFloat8. Each block of tokens of each head has a scale, and the
// weights and the scores' gradients are rounded to 8 bits too.

#include "ops/cast/cast.h"
#include "torch/npu_ops/attention/arguments.h"
#include "torch/npu_ops/attention/chunks.h"
#include "torch/npu_ops/core/record.h"

namespace anynpu::backend::attention {
namespace {

// A call keeps what its kernels use until it ends, so each of these has one of its own.
Tensor hifloat8_values(const Op& op, const Tensor& codes) {
  TorchCall call(op.name(), codes);
  ops::Tensor values;
  ops::decode_hifloat8(call, call.dense("the codes", codes), kFloat32, values);
  return call.made(values);
}

// The values as they are after a scaled trip through HiFloat8.
Tensor through_hifloat8(const Op& op, const Tensor& values, In scale) {
  TorchCall call(op.name(), values);
  ops::Tensor codes;
  ops::encode_hifloat8(
      call, call.dense("the values", scale.present() ? values.mul(*scale) : values), kUInt8, codes);
  const Tensor rounded = hifloat8_values(op, call.made(codes));
  return scale.present() ? rounded.div_(*scale) : rounded;
}

// Codes, with a scale for each `block` tokens of a head.
struct BlockCodes {
  Arg codes, scales;
  int64_t block;
  Shape shape;  // [B, N, S, D]
};

// The plan of both passes. Its tensors are float32 [B, Nkv, G, S, D], where G is 1 for the keys.
class CodedAttention {
 public:
  CodedAttention(Op& op, const std::array<int64_t, 3>& blocks)
      : op_(op), layout_(check_layout(op, {"BSND", "BNSD", "BSH", "SBH"})) {
    const MaybeInt dtype = op.arguments()["query_dtype"].toOptional<int64_t>();
    op.check(dtype && dtype_named(*dtype) == kHiFloat8,
             "In FP8 mode, query_dtype must be provided and shall only be set to hifloat8");
    query = operand("query", "d_scale_q", op.arguments()["head_num"].toInt(), blocks[0]);
    const Size key_heads = layout_.heads_of(op, op.tensor("key"), query.shape[3]);
    key = operand("key", "d_scale_k", key_heads, blocks[1]);
    value = operand("value", "d_scale_v", key_heads, blocks[2]);
    check_operands(op, query.shape, key.shape, value.shape);
    op.check_optional(weight_scale, {kFloat32}, {{1}});
  }

  BlockCodes operand(std::string_view codes, std::string_view scales, Size heads,
                     int64_t block) const {
    BlockCodes one{op_.tensor(codes), op_.tensor(scales), block};
    op_.check_tensor(one.codes, {kUInt8});
    one.shape = layout_.check(op_, one.codes, heads);
    op_.check(!one.shape.empty(), codes, " must not be empty, got shape ", one.codes.shape);
    op_.check_tensor(one.scales, {kFloat32},
                     {{one.shape[0], heads, (one.shape[2] + block - 1) / block, 1}});
    return one;
  }

  Shape out_shape() const { return layout_.shape_of(query.shape.with_size(3, value.shape[3])); }
  Shape statistics_shape() const { return query.shape.with_size(3, 1); }
  std::vector<Range> runs() const {
    return chunks(op_, query.shape[2], query.shape.before(2).numel() * key.shape[2]);
  }

  Tensor grouped(const Tensor& heads) const { return heads.unflatten(1, {key.shape[1], -1}); }
  Tensor heads_of(In tensor) const { return grouped(layout_.view(*tensor, query.shape[1])); }
  Tensor restore(const Tensor& groups) const { return layout_.restore(groups.flatten(1, 2)); }
  Tensor values_of(const BlockCodes& one) const {
    const Tensor scales = one.scales->expand({-1, -1, -1, one.block}).flatten(2).unsqueeze(3);
    return grouped(hifloat8_values(op_, layout_.view(*one.codes, one.shape[1]))
                       .mul_(scales.narrow(2, 0, one.shape[2])));
  }

 private:
  Op& op_;
  Layout layout_;

 public:
  BlockCodes query{}, key{}, value{};
  Arg weight_scale = op_.tensor("p_scale");
};

// The rows of all heads of a group, times a matrix that they share.
Tensor times_shared(const Tensor& rows, const Tensor& matrix) {
  return rows.flatten(2, 3).matmul(matrix.squeeze(2)).unflatten(2, {rows.size(2), rows.size(3)});
}

// The sum over a group's heads of left^T @ right.
Tensor summed_product(const Tensor& left, const Tensor& right) {
  return left.flatten(2, 3).mT().matmul(right.flatten(2, 3)).unsqueeze(2);
}

void hifloat8_attention(Op& op, Out out, Out max, Out sum, Out weights_out, Size& /*seed*/,
                        Size& /*offset*/, Size& scores) {
  const CodedAttention in(op, {128, 256, 512});
  Op::result(out, kBFloat16, in.out_shape());
  for (Output* each : {&max, &sum}) Op::result(*each, kFloat32, in.statistics_shape());
  Op::or_empty(weights_out, kBFloat16);
  scores = in.query.shape.before(3).numel() * in.key.shape[2];
  if (op.traces()) return;

  const Tensor query = in.values_of(in.query).mul_(op.arguments()["scale"].toDouble());
  const Tensor key = in.values_of(in.key), value = in.values_of(in.value);
  out = query.new_empty(plain(out.shape), at::kBFloat16);
  for (Output* each : {&max, &sum}) *each = query.new_empty(plain(each->shape));
  for (const Range chunk : in.runs()) {
    const Tensor weights = times_shared(part_of(query, 3, chunk), key.mT());
    const Tensor largest = weights.amax(4, /*keepdim=*/true);
    const Tensor total = weights.sub_(largest).exp_().sum(4, /*keepdim=*/true);
    part_of(in.grouped(*max), 3, chunk).copy_(largest);
    part_of(in.grouped(*sum), 3, chunk).copy_(total);
    part_of(in.heads_of(out), 3, chunk)
        .copy_(times_shared(through_hifloat8(op, weights, in.weight_scale), value).div_(total));
  }
}

void hifloat8_attention_grad(Op& op, Out dquery, Out dkey, Out dvalue, Out dbias, Out dquery_rope,
                             Out dkey_rope, Out dsink) {
  constexpr int64_t kBlock = 512;
  const CodedAttention in(op, {kBlock, kBlock, kBlock});
  const BlockCodes grad = in.operand("dy", "d_scale_dy", in.query.shape[1], kBlock);
  const Arg out = op.tensor("attention_in"), grad_scale = op.tensor("ds_scale");
  const Arg max = op.tensor("softmax_max"), sum = op.tensor("softmax_sum");
  op.check_shape(grad.codes, in.out_shape());
  op.check_tensor(out, {kBFloat16}, {in.out_shape()});
  for (const Arg* each : {&max, &sum}) op.check_tensor(*each, {kFloat32}, {in.statistics_shape()});
  op.check_optional(grad_scale, {kFloat32}, {{1}});
  Op::result(dquery, kBFloat16, in.query.codes.shape);
  Op::result(dkey, kBFloat16, in.key.codes.shape);
  Op::result(dvalue, kBFloat16, in.value.codes.shape);
  Op::or_empty(dbias, kBFloat16);
  for (Output* each : {&dquery_rope, &dkey_rope}) Op::result(*each, kBFloat16, {});
  Op::or_empty(dsink, kFloat32);
  if (op.traces()) return;

  for (Output* each : {&dquery_rope, &dkey_rope}) *each = out->new_zeros({});
  const double scale = op.arguments()["scale_value"].toDouble();
  const Tensor query = in.values_of(in.query).mul_(scale), dy = in.values_of(grad);
  const Tensor key = in.values_of(in.key), value = in.values_of(in.value);
  const Tensor mean = dy.mul(in.heads_of(out)).sum(4, /*keepdim=*/true);
  const Tensor key_grads = key.new_zeros(key.sizes()), value_grads = value.new_zeros(value.sizes());
  dquery = out->new_empty(plain(dquery.shape));
  for (const Range chunk : in.runs()) {
    const Tensor rows = part_of(query, 3, chunk), grads = part_of(dy, 3, chunk);
    const Tensor weights = times_shared(rows, key.mT())
                               .sub_(part_of(in.grouped(*max), 3, chunk))
                               .exp_()
                               .div_(part_of(in.grouped(*sum), 3, chunk));
    const Tensor score_grad = through_hifloat8(
        op, times_shared(grads, value.mT()).sub_(part_of(mean, 3, chunk)).mul_(weights),
        grad_scale);
    part_of(in.heads_of(dquery), 3, chunk).copy_(times_shared(score_grad, key).mul_(scale));
    key_grads.add_(summed_product(score_grad, rows));
    value_grads.add_(summed_product(through_hifloat8(op, weights, in.weight_scale), grads));
  }
  dkey = in.restore(key_grads);
  dvalue = in.restore(value_grads);
}

}  // namespace

const Operator kQuantFusionAttention({
    .schema =
        "npu_quant_fusion_attention(Tensor query, Tensor key, Tensor value, int head_num, str "
        "input_layout, *, Tensor d_scale_q, Tensor d_scale_k, Tensor d_scale_v, Tensor? "
        "p_scale=None, float scale=1., int? query_dtype=None) -> (Tensor, Tensor, Tensor, "
        "Tensor, SymInt, SymInt, SymInt)",
    .summary = "Attention to HiFloat8 codes, with a scale for each 128 queries, 256 keys and 512 "
               "values of a head. The weights times `p_scale` are rounded to HiFloat8. Returns "
               "what `npu_fusion_attention` does.",
    .examples = "*(ints(24, n, 3, 2, 4).byte() for _ in 'qkv'), 2, 'BSND', **{f'd_scale_{x}': "
                "full(n, 2, 1, 1) for x in 'qkv'}, query_dtype=290",
    .body = hifloat8_attention,
    .chips = k950,
    .base_formats = kAllFamilies,
});

const Operator kQuantFusionAttentionGrad({
    .schema = "npu_quant_fusion_attention_backward(Tensor query, Tensor key, Tensor value, Tensor "
              "dy, int head_num, str input_layout, Tensor d_scale_q, Tensor d_scale_k, Tensor "
              "d_scale_v, Tensor d_scale_dy, *, Tensor? p_scale=None, Tensor? ds_scale=None, "
              "Tensor? softmax_max=None, Tensor? softmax_sum=None, Tensor? attention_in=None, "
              "float scale_value=1., int? query_dtype=None) -> (Tensor, Tensor, Tensor, Tensor, "
              "Tensor, Tensor, Tensor)",
    .summary = "The gradients of `query`, `key` and `value`, and four placeholders. All scales are "
               "for 512 tokens. The scores' gradients times `ds_scale` are rounded to HiFloat8.",
    .examples = "*(ints(24, n, 3, 2, 4).byte() for _ in 'qkvy'), 2, 'BSND', *(full(n, 2, 1, 1) for "
                "_ in 'qkvy'), softmax_max=full(n, 2, 3, 1), softmax_sum=full(n, 2, 3, 1), "
                "attention_in=half(n, 3, 2, 4).bfloat16(), scale_value=0.1, query_dtype=290",
    .body = hifloat8_attention_grad,
    .chips = k950,
    .base_formats = kAllFamilies,
});

}  // namespace anynpu::backend::attention
