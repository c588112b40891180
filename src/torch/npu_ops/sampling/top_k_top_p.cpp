#include <ATen/TensorOperators.h>

#include <cmath>

#include "ops/core/limits.h"
#include "runtime/rule_table.h"
#include "torch/npu_ops/core/indices.h"
#include "torch/npu_ops/core/record.h"

namespace anynpu::backend::sampling {
namespace {

void top_k_top_p(Op& op, In logits, In p, In k, Out y) {
  op.check_tensor(logits, kFloats);
  op.check_rank(logits, 2);
  op.check_optional(p, kFloats, {{logits.shape[0]}});
  op.check_optional(k, {kInt32}, {{logits.shape[0]}});
  ops::limit_to_dtype_of(op, p, logits);
  // Only a warning, so it is given where reading k needs no wait.
  const bool readable =
      !op.traces() && !logits.shape.empty() && k.present() && op.on_host() && op.stream().query();
  const int64_t largest = readable ? op.read(k->max()).front() : 0;
  op.limit(rules::kTopKSize, largest <= 1024, "k is ", largest);
  Op::result(y, logits.dtype, logits.shape);
  if (op.traces()) return;

  y = *logits;
  if (logits.shape.empty() || (!p.present() && !k.present())) return;
  const auto [sorted, order] = logits->sort(/*stable=*/std::optional(true), /*dim=*/1);
  if (k.present()) {
    const int64_t words = logits.shape[1];
    const Tensor kept = checked_indices(op, *k, {.low = 1, .bound = words + 1},
                                        "k must be from 1 to below {bound}, got {value}");
    sorted.masked_fill_(sorted < sorted.gather(1, words - kept.unsqueeze(1)), -INFINITY);
  }
  if (p.present()) {
    const Tensor dropped =
        sorted.softmax(1, at::kFloat).cumsum(1) <= 1 - p->to(at::kFloat).unsqueeze(1);
    dropped.select(1, -1).zero_();
    sorted.masked_fill_(dropped, -INFINITY);
  }
  y = logits->new_empty(logits->sizes()).scatter_(1, order, sorted);
}

}  // namespace

const Operator kTopKTopP({
    .schema = "npu_top_k_top_p(Tensor logits, Tensor? p=None, Tensor? k=None) -> Tensor",
    .summary = "Sets dropped logits to -inf. Ties with the k-th largest stay.",
    .examples = "half(n, 32), full(n).half() / 2, ints(8, n) + 1",
    .body = top_k_top_p,
    .chips = kFromA2,
    .base_formats = kAllFamilies,
});

}  // namespace anynpu::backend::sampling
