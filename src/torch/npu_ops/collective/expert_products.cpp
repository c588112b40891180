// The experts' products with the all-to-all before or after them, by counts that the host has.

#include "torch/npu_ops/collective/expert_counts.h"
#include "torch/npu_ops/core/record.h"
#include "torch/npu_ops/matmul/layer.h"

namespace anynpu::backend::collective {
namespace {

// Returns the weights as [experts, K, N].
Arg check_expert_weights(Op& op, In x) {
  const Arg weight = op.tensor("gmm_weight");
  const bool transposes = op.arguments()["trans_gmm_weight"].toBool();
  op.check_tensor(x, kHalves);
  op.check_rank(x, 2);
  op.check_tensor(weight, {x.dtype});
  op.check_rank(weight, 3);
  op.check(weight.shape[transposes ? 2 : 1] == x.shape[1], "gmm_weight must be ",
           transposes ? "[experts, N, K]" : "[experts, K, N]", " with K = ", x.shape[1],
           ", got shape ", weight.shape);
  return transposes ? op.describe(weight.name, weight->mT()) : weight;
}

void multiply_shared(Op& op, Out y) {
  const Arg x = op.tensor("mm_x"), weight = op.tensor("mm_weight");
  op.check(x.present() == weight.present(), "mm_x and mm_weight must be given together");
  if (!x.present()) return;
  const bool transposes = op.arguments()["trans_mm_weight"].toBool();
  op.check_tensor(x, kHalves);
  op.check_rank(x, 2);
  op.check_rank(weight, 2);
  const Size n = weight.shape[transposes ? 0 : 1];
  op.check_tensor(weight, {x.dtype}, {transposes ? Shape{n, x.shape[1]} : Shape{x.shape[1], n}});
  Op::result(y, x.dtype, {x.shape[0], n});
  if (op.traces()) return;
  y = x->new_empty(plain(y.shape));
  matmul::multiply_into(*y, *x, transposes ? weight->t() : *weight);
}

void alltoallv_gmm(Op& op, Out y, Out shared, Out permuted) {
  const Arg x = op.tensor("gmm_x"), weights = check_expert_weights(op, x);
  const ExpertCounts counts(op, x.shape[0], weights.shape);
  multiply_shared(op, shared);
  const bool gives_rows = op.arguments()["permute_out_flag"].toBool();
  Op::result(y, x.dtype, {counts.received_rows(), weights.shape[2]});
  if (gives_rows) Op::result(permuted, x.dtype, {counts.received_rows(), x.shape[1]});
  if (op.traces()) return;

  const Tensor rows = counts.to_experts(*x);
  y = counts.multiply_received(rows, *weights);
  if (gives_rows) permuted = rows;
}

void gmm_alltoallv(Op& op, Out y, Out shared) {
  const Arg x = op.tensor("gmm_x"), weights = check_expert_weights(op, x);
  const ExpertCounts counts(op, x.shape[0], weights.shape);
  multiply_shared(op, shared);
  Op::result(y, x.dtype, {counts.received_rows(), weights.shape[2]});
  if (!op.traces()) y = counts.to_tokens(counts.multiply_to_send(*x, *weights));
}

constexpr const char* kExchangeArguments =
    "(Tensor gmm_x, Tensor gmm_weight, str hcom, int ep_world_size, int[] send_counts, int[] "
    "recv_counts, *, Tensor? send_counts_tensor=None, Tensor? recv_counts_tensor=None, Tensor? "
    "mm_x=None, Tensor? mm_weight=None, bool trans_gmm_weight=False, bool trans_mm_weight=False, ";
constexpr std::string_view kExchangeExamples =
    "half(2 * n, 32), half(2, 32, 8), hcom, 2, [n, 0, n, 0], [1, 2, 3, 4], mm_x=half(n, 16), "
    "mm_weight=half(16, 8)";

}  // namespace

const Operator kAlltoallvGmm({
    .schema = {"npu_alltoallv_gmm", kExchangeArguments,
               "bool permute_out_flag=False, str? comm_mode=None) -> (Tensor, Tensor, Tensor)"},
    .summary = "Sends rows to their experts' ranks, orders them by expert and multiplies them by "
               "`gmm_weight`. Also gives `mm_x @ mm_weight`, and the ordered rows. Both lists of "
               "counts go by rank, then by expert.",
    .examples = kExchangeExamples,
    .body = alltoallv_gmm,
    .chips = kA3 | k950,
    .unsupported = "send_counts_tensor recv_counts_tensor",
});

const Operator kGmmAlltoallv({
    .schema = {"npu_gmm_alltoallv", kExchangeArguments, "str? comm_mode=None) -> (Tensor, Tensor)"},
    .summary = "The way back from `npu_alltoallv_gmm`, with its two lists swapped: multiplies rows "
               "that are ordered by expert, and sends them home. Also gives `mm_x @ mm_weight`.",
    .examples = kExchangeExamples,
    .body = gmm_alltoallv,
    .chips = kA3 | k950,
    .unsupported = "send_counts_tensor recv_counts_tensor",
});

}  // namespace anynpu::backend::collective
