#pragma once

#include "torch/npu_ops/sparse/batch.h"

namespace anynpu::backend::sparse {

// What attention's scores are made of: the arguments query, key, their rope parts and
// scale_value. The constructor checks those, and the members after prepare() need a real call.
struct Scores {
  Scores(Op& op, const Batch& sequences);

  // About how many values the scores take for each key of a query.
  int64_t width() const { return query.shape[-1] + query.shape[-2]; }

  void prepare();
  // In float32, with their rope parts: [queries, N, D] and [queries, keys, D].
  Tensor queries(Range chunk) const;
  Tensor keys(const Selection& selection) const;

  const Batch& batch;
  Arg query, key, query_rope, key_rope;
  double scale;
};

// [queries, N, keys], with -inf where there is no key.
Tensor selected_scores(const Tensor& queries, const Tensor& keys, double scale,
                       const Selection& selection);

// A statistic as [queries, N].
inline Tensor by_query(In statistic) { return statistic->reshape({-1, statistic->size(-1)}); }
// Turns a chunk's scores into its weights.
Tensor softmax_by(const Tensor& scores, const attention::Statistics& statistics, Range chunk);

}  // namespace anynpu::backend::sparse
