#include "torch/npu_ops/sparse/scores.h"

#include <ATen/ops/bmm.h>
#include <ATen/ops/cat.h>

namespace anynpu::backend::sparse {

Scores::Scores(Op& op, const Batch& sequences)
    : batch(sequences),
      query(op.tensor("query")),
      key(op.tensor("key")),
      query_rope(op.tensor("query_rope")),
      key_rope(op.tensor("key_rope")),
      scale(op.arguments()["scale_value"].toDouble()) {
  const auto check_pair = [&](In rows, In keys) {
    op.check_tensor(rows, kHalves);
    op.check_rank(rows, batch.for_queries({1, 1}).rank());
    op.check(!rows.shape.empty(), "Tensor ", rows.name, " is empty, with shape ", rows.shape);
    op.check_tensor(rows, {query.dtype}, {batch.for_queries({query.shape[-2], rows.shape[-1]})});
    op.check_tensor(keys, {query.dtype}, {batch.for_keys({1, rows.shape[-1]})});
  };
  check_pair(query, key);
  if (query_rope.present() || key_rope.present()) check_pair(query_rope, key_rope);
}

void Scores::prepare() {
  query.value = query->contiguous();
  if (query_rope.present()) query_rope.value = query_rope->contiguous();
}

Tensor Scores::queries(Range chunk) const {
  const Tensor heads = batch.part(*query, chunk);
  return (query_rope.present() ? at::cat({heads, batch.part(*query_rope, chunk)}, 2) : heads)
      .to(at::kFloat);
}

Tensor Scores::keys(const Selection& selection) const {
  const Tensor rows = selection.of(*key);
  return (key_rope.present() ? at::cat({rows, selection.of(*key_rope)}, 2) : rows).to(at::kFloat);
}

Tensor selected_scores(const Tensor& queries, const Tensor& keys, double scale,
                       const Selection& selection) {
  return at::bmm(queries, keys.mT())
      .mul_(scale)
      .masked_fill_(selection.hidden().unsqueeze(1), -attention::kInfinity);
}

Tensor softmax_by(const Tensor& scores, const attention::Statistics& statistics, Range chunk) {
  const auto column = [&](const Tensor& all) {
    return all.narrow(0, chunk.begin, chunk.size).unsqueeze(2);
  };
  return scores.sub_(column(statistics.max)).exp_().div_(column(statistics.sum));
}

}  // namespace anynpu::backend::sparse
