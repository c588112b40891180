#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>

#include "torch/npu_ops/core/indices.h"
#include "torch/npu_ops/detection/boxes.h"

namespace anynpu::backend::detection {
namespace {

void normalize_batch(Op& op, In x, In seq_len, int64_t type, Out y) {
  op.check_rank(x, 3);
  op.check_tensor(x, kBoxDTypes);
  op.check_tensor(seq_len, kIndices, {{x.shape[0]}});
  op.check_between("normalize_type", type, 0, 1);
  Op::result(y, x.dtype, x.shape);
  if (op.traces() || x.shape.empty()) return;

  const Tensor lengths = checked_indices(op, *seq_len, {.low = 1, .bound = x.shape[2] + 1},
                                         "seq_len must be from 1 to below {bound}, got {value}")
                             .view({-1, 1, 1});
  const Tensor padding = at::arange(x->size(2), lengths.options()) >= lengths;
  const std::vector<int64_t> axes =
      type == 0 ? std::vector<int64_t>{2} : std::vector<int64_t>{1, 2};
  const Tensor values = x->to(at::kFloat), count = lengths * (type == 0 ? 1 : x->size(1));
  const Tensor centred = values - values.masked_fill(padding, 0).sum(axes, true) / count;
  const Tensor variance = centred.masked_fill(padding, 0).square_().sum(axes, true) / (count - 1);
  y = centred / (variance.sqrt_() + 1e-5);
}

}  // namespace

const Operator kNormalizeBatch({
    .schema = "npu_normalize_batch(Tensor self, Tensor seq_len, int normalize_type=0) -> Tensor",
    .summary = "Standardises features `[n, c, d]` by the mean and the sample deviation of their "
               "first `seq_len` frames: each feature alone, or with type 1 all together.",
    .examples = "full(n, 3, 8), ints(6, n) + 2",
    .body = normalize_batch,
});

}  // namespace anynpu::backend::detection
