// FloydNet's attention: the pair (i, k) attends to each pivot j, through the pairs (i, j) and (j,
// k).

#include "runtime/rule_table.h"
#include "torch/npu_ops/attention/chunks.h"
#include "torch/npu_ops/core/record.h"

namespace anynpu::backend::attention {
namespace {

// Keys or values, or their gradients, in float32.
struct Pivots {
  Tensor first;   // [B, H, i, j, D]
  Tensor second;  // [B, H, k, j, D]

  static Pivots of(In ij, In jk) {
    return {ij->to(at::kFloat), jk->transpose(2, 3).to(at::kFloat).contiguous()};
  }
  Pivots zeros() const {
    return {first.new_zeros(first.sizes()), second.new_zeros(second.sizes())};
  }

  // `rows` is [B, H, i, k, D] and `weights` is [B, H, i, k, j], both for a chunk of i.
  Tensor dot(const Tensor& rows, Range chunk) const {
    return rows.matmul(part_of(first, 2, chunk).mT())
        .add_(rows.transpose(2, 3).matmul(second.mT()).transpose(2, 3));
  }
  Tensor mix(const Tensor& weights, Range chunk) const {
    return weights.matmul(part_of(first, 2, chunk))
        .add_(weights.transpose(2, 3).matmul(second).transpose(2, 3));
  }
  void add(const Tensor& weights, const Tensor& rows, Range chunk) const {
    part_of(first, 2, chunk).add_(weights.mT().matmul(rows));
    second.add_(weights.transpose(2, 3).mT().matmul(rows.transpose(2, 3)));
  }
};

// The plan of both passes.
struct FloydInputs {
  explicit FloydInputs(Op& call) : op(call) {
    op.check_tensor(query, kHalves);
    op.check_rank(query, 5);
    op.check_rank(key_ij, 5);
    const Shape& shape = query.shape;
    const Size pivots = key_ij.shape[3];
    op.check(!shape.empty() && pivots > 0, query, " and ", key_ij, " must not be empty");
    for (const Arg* each : {&key_ij, &value_ij})
      op.check_tensor(*each, {query.dtype}, {shape.with_size(3, pivots)});
    for (const Arg* each : {&key_jk, &value_jk})
      op.check_tensor(*each, {query.dtype}, {shape.with_size(2, pivots)});
    op.check_optional(mask, {kBool, kUInt8}, {{shape[0], 1, shape[2], 1, pivots}});
    op.limit(rules::kFusedForm,
             op.traces() || (shape[2] % 16 == 0 && shape[3] % 128 == 0 && pivots % 128 == 0 &&
                             (shape[4] == 32 || shape[4] == 64 || shape[4] == 128)),
             "it takes [B, H, N, M, D] with N a multiple of 16, M and the pivots multiples of 128, "
             "and D 32, 64 or 128, got ",
             query, " and ", key_ij);
  }

  std::vector<Range> runs() const {
    return chunks(op, query.shape[2], key_jk.shape.before(4).numel());
  }
  Tensor hide(const Tensor& scores, Range chunk, double value) const {
    return mask.present() ? scores.masked_fill_(part_of(*mask, 2, chunk).ne(0), value) : scores;
  }
  // A pair whose pivots are all hidden weighs them equally.
  Tensor scores(const Tensor& rows, const Pivots& keys, Range chunk) const {
    return hide(keys.dot(rows, chunk).mul_(scale), chunk, -kLargest);
  }

  Op& op;
  Arg query = op.tensor("query_ik"), mask = op.tensor("atten_mask");
  Arg key_ij = op.tensor("key_ij"), value_ij = op.tensor("value_ij");
  Arg key_jk = op.tensor("key_jk"), value_jk = op.tensor("value_jk");
  double scale = op.arguments()["scale_value"].toDouble();
};

void floyd_attention(Op& op, Out max, Out sum, Out out) {
  const FloydInputs in(op);
  for (Output* each : {&max, &sum}) Op::result(*each, kFloat32, in.query.shape.with_size(4, 8));
  Op::result(out, in.query.dtype, in.query.shape);
  if (op.traces()) return;

  for (Output* each : {&max, &sum}) *each = in.query->new_empty(plain(each->shape), at::kFloat);
  out = in.query->new_empty(in.query->sizes());
  const Pivots keys = Pivots::of(in.key_ij, in.key_jk);
  const Pivots values = Pivots::of(in.value_ij, in.value_jk);
  for (const Range chunk : in.runs()) {
    const Tensor weights = in.scores(part_of(*in.query, 2, chunk).to(at::kFloat), keys, chunk);
    const Tensor largest = weights.amax(4, /*keepdim=*/true);
    const Tensor total = weights.sub_(largest).exp_().sum(4, /*keepdim=*/true);
    part_of(*max, 2, chunk).copy_(largest);
    part_of(*sum, 2, chunk).copy_(total);
    part_of(*out, 2, chunk).copy_(values.mix(weights, chunk).div_(total));
  }
}

void floyd_attention_grad(Op& op, Out dquery, Out dkey_ij, Out dvalue_ij, Out dkey_jk,
                          Out dvalue_jk) {
  const FloydInputs in(op);
  const Arg grad = op.tensor("grad_output"), out = op.tensor("attention_out");
  const Arg max = op.tensor("softmax_max"), sum = op.tensor("softmax_sum");
  const DType dtype = in.query.dtype;
  for (const Arg* each : {&grad, &out}) op.check_tensor(*each, {dtype}, {in.query.shape});
  for (const Arg* each : {&max, &sum})
    op.check_tensor(*each, {kFloat32}, {in.query.shape.with_size(4, 8)});
  Op::result(dquery, dtype, in.query.shape);
  for (Output* each : {&dkey_ij, &dvalue_ij}) Op::result(*each, dtype, in.key_ij.shape);
  for (Output* each : {&dkey_jk, &dvalue_jk}) Op::result(*each, dtype, in.key_jk.shape);
  if (op.traces()) return;

  dquery = in.query->new_empty(in.query->sizes());
  const Pivots keys = Pivots::of(in.key_ij, in.key_jk), key_grads = keys.zeros();
  const Pivots values = Pivots::of(in.value_ij, in.value_jk), value_grads = values.zeros();
  for (const Range chunk : in.runs()) {
    const Tensor rows = part_of(*in.query, 2, chunk).to(at::kFloat);
    const Tensor dy = part_of(*grad, 2, chunk).to(at::kFloat);
    const Tensor weights = in.scores(rows, keys, chunk)
                               .sub_(part_of(*max, 2, chunk).narrow(4, 0, 1))
                               .exp_()
                               .div_(part_of(*sum, 2, chunk).narrow(4, 0, 1));
    const Tensor score_grad = values.dot(dy, chunk)
                                  .sub_(dy.mul(part_of(*out, 2, chunk)).sum(4, /*keepdim=*/true))
                                  .mul_(weights)
                                  .mul_(in.scale);
    in.hide(score_grad, chunk, 0);
    part_of(*dquery, 2, chunk).copy_(keys.mix(score_grad, chunk));
    key_grads.add(score_grad, rows, chunk);
    value_grads.add(weights, dy, chunk);
  }
  dkey_ij = key_grads.first;
  dvalue_ij = value_grads.first;
  dkey_jk = key_grads.second.transpose(2, 3);
  dvalue_jk = value_grads.second.transpose(2, 3);
}

}  // namespace

const Operator kFloydAttentionGrad({
    .schema = "npu_fused_floyd_attention_backward(Tensor grad_output, Tensor query_ik, Tensor "
              "key_ij, Tensor value_ij, Tensor key_jk, Tensor value_jk, Tensor attention_out, "
              "Tensor softmax_max, Tensor softmax_sum, *, Tensor? atten_mask=None, float "
              "scale_value=1.) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    .summary = "The gradients of the five inputs.",
    .examples = "*(half(n, 1, 2, 2, 4).to(torch.float16) for _ in range(7)), full(n, 1, 2, 2, 8), "
                "full(n, 1, 2, 2, 8), scale_value=0.25",
    .body = floyd_attention_grad,
    .chips = kA2 | kA3,
    .base_formats = kAllFamilies,
});

const Operator kFloydAttention({
    .schema = "npu_fused_floyd_attention(Tensor query_ik, Tensor key_ij, Tensor value_ij, Tensor "
              "key_jk, Tensor value_jk, *, Tensor? atten_mask=None, float scale_value=1.) -> "
              "(Tensor, Tensor, Tensor)",
    .summary = "Each pair `(i, k)` attends to the pivots `j`, with keys `key_ij + key_jk` and "
               "values likewise. Returns `softmax_max`, `softmax_sum` and the output.",
    .examples = "*(half(n, 1, 2, 2, 4).to(torch.float16) for _ in range(5))",
    .body = floyd_attention,
    .chips = kA2 | kA3,
    .gradient = {.inputs = "query_ik key_ij value_ij key_jk value_jk",
                 .results = "2",
                 .saves = "query_ik key_ij value_ij key_jk value_jk atten_mask 0 1 2",
                 .formula = [](const Saved& s) -> Tensors {
                   return kFloydAttentionGrad({s.grad(), s["query_ik"], s["key_ij"], s["value_ij"],
                                               s["key_jk"], s["value_jk"], s.result(2), s.result(0),
                                               s.result(1), s["atten_mask"], s["scale_value"]});
                 }},
    .base_formats = kAllFamilies,
});

}  // namespace anynpu::backend::attention
