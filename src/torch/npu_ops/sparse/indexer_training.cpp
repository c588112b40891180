// The gradients of the lightning indexer: of its scores, and of the loss that it is trained by.

#include "torch/npu_ops/sparse/indexer_training.h"

#include <ATen/ops/bmm.h>
#include <ATen/ops/xlogy.h>

#include "torch/npu_ops/attention/arguments.h"
#include "torch/npu_ops/sparse/batch.h"
#include "torch/npu_ops/sparse/scores.h"

namespace anynpu::backend::sparse {
namespace {

struct IndexerInputs {
  Arg query, key, weights, indices;
};

// Declares the three gradients, and returns the number of indices for each query.
Size plan_indexer_grads(const Op& op, const Batch& batch, const IndexerInputs& in, Out dquery,
                        Out dkey, Out dweights) {
  op.check_tensor(in.query, kHalves);
  op.check_tensor(in.key, {in.query.dtype}, {batch.for_keys({1, in.query.shape[-1]})});
  op.check_tensor(in.weights, {in.query.dtype, kFloat32}, {batch.for_queries({batch.heads()})});
  Op::result(dquery, in.query.dtype, in.query.shape);
  Op::result(dkey, in.key.dtype, in.key.shape);
  Op::result(dweights, in.weights.dtype, in.weights.shape);
  return batch.check_indices(in.indices);
}

// Gives the gradient of a chunk's scores, [queries, keys], from them.
using ScoreGrad = c10::function_ref<Tensor(Range, const Selection&, const Tensor& scores)>;

// `widest` is the most values that `score_grad` needs for a key of a query.
void run_indexer_grads(Batch& batch, const IndexerInputs& in, int64_t widest, ScoreGrad score_grad,
                       Out dquery, Out dkey, Out dweights) {
  batch.place();
  const Tensor query = in.query->contiguous(), weights = in.weights->contiguous(),
               indices = in.indices->contiguous();
  dquery = query.new_empty(query.sizes());
  dweights = weights.new_empty(weights.sizes());
  dkey = query.new_zeros({batch.for_keys({}).numel(), query.size(-1)}, at::kFloat);
  const int64_t each = indices.size(-1) * (widest + query.size(-1) + query.size(-2));
  for (const Range chunk : batch.chunks(each)) {
    const Selection selection = batch.select(indices, chunk);
    const Tensor heads = batch.part(query, chunk).to(at::kFloat);
    const Tensor keys = selection.of(*in.key).to(at::kFloat);
    const Tensor weight = batch.part(weights, chunk).to(at::kFloat).unsqueeze(2);
    const Tensor active = at::bmm(heads, keys.mT()).relu_();
    const Tensor grad = score_grad(chunk, selection, at::bmm(weight.mT(), active).squeeze(1))
                            .masked_fill(selection.hidden(), 0)
                            .unsqueeze(1);
    const Tensor products = weight.mul(grad).masked_fill_(active.eq(0), 0);
    batch.part(*dweights, chunk).copy_(at::bmm(active, grad.mT()).squeeze(2));
    batch.part(*dquery, chunk).copy_(at::bmm(products, keys));
    selection.add_to(*dkey, at::bmm(products.mT(), heads));
  }
}

void lightning_indexer_grad(Op& op, Out dquery, Out dkey, Out dweights) {
  const IndexerInputs in{op.tensor("query"), op.tensor("key"), op.tensor("weights"),
                         op.tensor("sparse_indices")};
  const std::string_view layout = layout_named(op, "layout");
  Batch batch(op, {in.query, in.key, layout, layout, op.tensor("actual_seq_lengths_query"),
                   op.tensor("actual_seq_lengths_key")});
  const Size width = plan_indexer_grads(op, batch, in, dquery, dkey, dweights);
  const Arg dy = op.tensor("dy");
  op.check_tensor(dy, {in.query.dtype},
                  {batch.for_queries({1, width}), batch.for_queries({width})});
  if (op.traces()) return;

  const Tensor grads = dy->contiguous();
  const auto given = [&](Range chunk, const Selection& /*selection*/, const Tensor& /*scores*/) {
    return batch.part(grads, chunk).flatten(1).to(at::kFloat);
  };
  run_indexer_grads(batch, in, 1, given, dquery, dkey, dweights);
}

// The loss has its lengths in lists. In a trace, the result has no value.
Arg uploaded_ends(Op& op, std::string_view name, std::string_view layout, In tensor) {
  const Sizes ends = op.sizes(name);
  if (layout != "TND") {
    op.unsupported(name, !ends.empty(), "outside the layout TND");
    return {};
  }
  op.check_rank(tensor, 3);
  const attention::Lengths lengths = attention::Lengths::from_ends(op, name, ends, tensor.shape[0]);
  Arg uploaded{{.dtype = kInt32, .shape = {lengths.count}, .name = name}};
  if (op.traces()) return uploaded;
  std::vector<int64_t> values;
  for (const Range range : lengths.ranges()) values.push_back(range.end());
  uploaded.value = attention::upload(values, at::kInt, *tensor);
  return uploaded;
}

void limit_kl_loss(const Batch& batch, const Scores& attended, int64_t width) {
  const int64_t heads = attended.query.shape[-2], index_heads = batch.heads();
  batch.limit((heads == 32 || heads == 64 || heads == 128) && attended.query.shape[-1] == 512 &&
                  (!attended.query_rope.present() || attended.query_rope.shape[-1] == 64),
              "got ", attended.query, " and ", attended.query_rope);
  batch.limit(index_heads == 8 || index_heads == 16 || index_heads == 32 || index_heads == 64,
              "got ", index_heads, " heads in query_index");
  batch.limit(width % 1024 == 0 && width <= 8192, "got ", width, " indices for each query");
  const Shape& query = attended.query.shape;
  batch.limit(
      query.rank() == 3 || (query[0] <= 256 && query[1] <= 8192 && batch.capacity() <= 131072),
      "got ", attended.query, " and ", attended.key);
}

void indexer_kl_loss(Op& op, Out dquery, Out dkey, Out dweights, Out loss) {
  const IndexerInputs in{op.tensor("query_index"), op.tensor("key_index"), op.tensor("weights"),
                         op.tensor("sparse_indices")};
  const std::string_view layout = layout_named(op, "layout");
  Batch batch(
      op, {in.query, in.key, layout, layout, uploaded_ends(op, "actual_seq_qlen", layout, in.query),
           uploaded_ends(op, "actual_seq_klen", layout, in.key)});
  const Size width = plan_indexer_grads(op, batch, in, dquery, dkey, dweights);
  Scores attended(op, batch);
  op.check_tensor(attended.query, {in.query.dtype});
  const Shape statistics = batch.statistics_shape().with_size(-1, attended.query.shape[-2]);
  const Arg max = op.tensor("softmax_max"), sum = op.tensor("softmax_sum");
  op.check_tensor(max, kFloats, {statistics});
  op.check_tensor(sum, {kFloat32}, {statistics});
  Op::result(loss, kFloat32, {1});
  if (op.traces()) return;

  limit_kl_loss(batch, attended, width);
  attended.prepare();
  const attention::Statistics rows{by_query(max), by_query(sum)};
  loss = sum->new_zeros({1});
  const auto divergence = [&](Range chunk, const Selection& selection, const Tensor& scores) {
    const Tensor target =
        softmax_by(selected_scores(attended.queries(chunk), attended.keys(selection),
                                   attended.scale, selection),
                   rows, chunk)
            .sum(1);
    const Tensor total = target.sum(1, /*keepdim=*/true);
    target.div_(total.masked_fill(total.eq(0), 1));
    const Tensor logs = scores.masked_fill(selection.hidden(), -attention::kLargest).log_softmax(1);
    const Tensor terms = at::xlogy(target, target).sub_(target.mul(logs));
    loss->add_(terms.masked_fill_(selection.hidden(), 0).sum());
    return logs.exp().sub_(target);
  };
  run_indexer_grads(batch, in, attended.width(), divergence, dquery, dkey, dweights);
}

}  // namespace

const Operator kLightningIndexerGrad({
    .schema = "npu_lightning_indexer_grad(Tensor query, Tensor key, Tensor dy, Tensor "
              "sparse_indices, Tensor weights, Tensor? actual_seq_lengths_query=None, Tensor? "
              "actual_seq_lengths_key=None, str? layout=\"BSND\", int? sparse_mode=3, int? "
              "pre_tokens=9223372036854775807, int? next_tokens=9223372036854775807) -> (Tensor, "
              "Tensor, Tensor)",
    .summary = "The gradients of `query`, `key` and `weights`, from that of the selected scores.",
    .examples = "half(n, 3, 2, 16), half(n, 8, 1, 16), half(n, 3, 1, 4), ints(8, n, 3, 1, 4), "
                "half(n, 3, 2)",
    .body = lightning_indexer_grad,
    .chips = kFromA2,
    .base_formats = kAllFamilies,
});

const Operator kIndexerKlLoss({
    .schema =
        "npu_sparse_lightning_indexer_grad_kl_loss(Tensor query, Tensor key, Tensor query_index, "
        "Tensor key_index, Tensor weights, Tensor sparse_indices, Tensor softmax_max, Tensor "
        "softmax_sum, float scale_value, *, Tensor? query_rope=None, Tensor? key_rope=None, "
        "SymInt[]? actual_seq_qlen=None, SymInt[]? actual_seq_klen=None, str? layout='BSND', int? "
        "sparse_mode=3, int? pre_tokens=9223372036854775807, int? "
        "next_tokens=9223372036854775807, Tensor? sinks=None) -> (Tensor, Tensor, Tensor, Tensor)",
    .summary = "The KL divergence of the softmax of the indexer's scores from attention's weights, "
               "summed over the queries. Returns the gradients of `query_index`, `key_index` and "
               "`weights`, then the loss.",
    .examples = "*(half(n, *shape, 16) for shape in [(3, 2), (8, 1)] * 2), half(n, 3, 2), ints(8, "
                "n, 3, 1, 4), full(n, 1, 3, 2), full(n, 1, 3, 2), 0.25",
    .body = indexer_kl_loss,
    .chips = kFromA2,
    .unsupported = "sinks",
    .base_formats = kAllFamilies,
});

}  // namespace anynpu::backend::sparse
