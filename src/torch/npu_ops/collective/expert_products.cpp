// The experts' products with the all-to-all before or after them, by counts that the host has.

#include <numeric>

#include "runtime/rule_table.h"
#include "torch/npu_ops/collective/group.h"
#include "torch/npu_ops/core/record.h"
#include "torch/npu_ops/matmul/layer.h"

namespace anynpu::backend::collective {
namespace {

// A list of counts has an entry for each rank and then each of a rank's experts. The rows that it
// counts lie in that order where the tokens live, and by expert and then rank where the experts do.
enum class RowOrder : uint8_t { kByRank, kByExpert };

// For each expert, its rows of each rank.
std::vector<Tensors> cut_rows(const Tensor& rows, Ints counts, int64_t ranks, RowOrder order) {
  const int64_t experts = std::ssize(counts) / ranks;
  std::vector<Tensors> parts(experts, Tensors(ranks));
  for (int64_t i = 0, begin = 0; i < std::ssize(counts); ++i) {
    const bool by_rank = order == RowOrder::kByRank;
    const int64_t rank = by_rank ? i / experts : i % ranks;
    const int64_t expert = by_rank ? i % experts : i / ranks;
    const int64_t count = counts[(rank * experts) + expert];
    parts[expert][rank] = rows.narrow(0, begin, count);
    begin += count;
  }
  return parts;
}

class ExpertExchange {
 public:
  // Also declares and computes the shared expert's result.
  ExpertExchange(Op& op, Out shared)
      : op_(op),
        x_(op.tensor("gmm_x")),
        weight_(op.tensor("gmm_weight")),
        ranks_(op.arguments()["ep_world_size"].toInt()),
        transposes_(op.arguments()["trans_gmm_weight"].toBool()) {
    op.check_tensor(x_, kHalves);
    op.check_rank(x_, 2);
    op.check_tensor(weight_, {x_.dtype});
    op.check_rank(weight_, 3);
    const Size experts = weight_.shape[0], inner = x_.shape[1];
    op.check(experts > 0 && weight_.shape[transposes_ ? 2 : 1] == inner, "gmm_weight must be ",
             transposes_ ? "[experts, N, K]" : "[experts, K, N]", " with K = ", inner,
             ", got shape ", weight_.shape);
    op.check_between("ep_world_size", ranks_, 1, INT32_MAX);
    check_comm_mode(op);
    sent_ = check_counts("send_counts");
    received_ = check_counts("recv_counts");
    op.check(x_.shape[0] == total(sent_), "send_counts must sum to the ", x_.shape[0],
             " rows of gmm_x, got ", total(sent_));
    op.limit(rules::kHcclMatmulForm,
             experts <= 32 && experts * ranks_ <= 256 && inner < 65536 && columns() < 65536,
             "gmm_weight has shape ", weight_.shape, " on ", ranks_, " ranks");
    multiply_shared(shared);
  }

  const Arg& x() const { return x_; }
  Size columns() const { return weight_.shape[transposes_ ? 1 : 2]; }
  int64_t received_rows() const { return total(received_); }

  // One collective for each expert, so that rows land in place and the ranks compare every count.
  Tensor exchange(const Tensor& rows, RowOrder from, RowOrder to) const {
    const auto group = find_group(op_, "hcom", "ep_world_size");
    const Tensor arrived = rows.new_empty({received_rows(), rows.size(1)});
    const auto inputs = cut_rows(rows, sent_, ranks_, from);
    const auto outputs = cut_rows(arrived, received_, ranks_, to);
    for (size_t i = 0; i < inputs.size(); ++i) {
      hccl::all_to_all(
          *group, outputs[i], inputs[i],
          in_order(concat("expert ", i, " of ", inputs.size(), ", width ", rows.size(1))));
    }
    return arrived;
  }

  Tensor multiply_received(const Tensor& rows) const { return multiply(rows, received_); }
  Tensor multiply_to_send() const { return multiply(*x_, sent_); }

 private:
  static int64_t total(Ints counts) { return std::reduce(counts.begin(), counts.end()); }

  std::vector<int64_t> check_counts(std::string_view argument) const {
    const Ints counts = op_.integers(argument);
    op_.check(std::ssize(counts) == weight_.shape[0] * ranks_, argument, " needs ",
              weight_.shape[0], " entries for each of ", ranks_, " ranks, got ", counts.size());
    for (const int64_t count : counts) op_.check_between(argument, count, 0, INT32_MAX);
    return {counts.begin(), counts.end()};
  }

  void multiply_shared(Out y) const {
    const Arg x = op_.tensor("mm_x"), weight = op_.tensor("mm_weight");
    op_.check(x.present() == weight.present(), "mm_x and mm_weight must be given together");
    if (!x.present()) return;
    const bool transposes = op_.arguments()["trans_mm_weight"].toBool();
    op_.check_tensor(x, kHalves);
    op_.check_rank(x, 2);
    op_.check_rank(weight, 2);
    const Size n = weight.shape[transposes ? 0 : 1];
    op_.check_tensor(weight, {x.dtype}, {transposes ? Shape{n, x.shape[1]} : Shape{x.shape[1], n}});
    Op::result(y, x.dtype, {x.shape[0], n});
    if (op_.traces()) return;
    y = x->new_empty(plain(y.shape));
    matmul::multiply_into(*y, *x, transposes ? weight->t() : *weight);
  }

  Tensor multiply(const Tensor& rows, Ints counts) const {
    const Tensor weights = transposes_ ? weight_->mT() : *weight_;
    const Tensor y = rows.new_empty({rows.size(0), weights.size(2)});
    const int64_t experts = weights.size(0);
    for (int64_t expert = 0, begin = 0; expert < experts; ++expert) {
      int64_t count = 0;
      for (int64_t rank = 0; rank < ranks_; ++rank) count += counts[(rank * experts) + expert];
      if (count == 0) continue;
      matmul::multiply_into(y.narrow(0, begin, count), rows.narrow(0, begin, count),
                            weights[expert]);
      begin += count;
    }
    return y;
  }

  Op& op_;
  Arg x_, weight_;
  int64_t ranks_;
  bool transposes_;
  std::vector<int64_t> sent_, received_;
};

void alltoallv_gmm(Op& op, Out y, Out shared, Out permuted) {
  const ExpertExchange plan(op, shared);
  const Arg& x = plan.x();
  const bool gives_rows = op.arguments()["permute_out_flag"].toBool();
  Op::result(y, x.dtype, {plan.received_rows(), plan.columns()});
  if (gives_rows) Op::result(permuted, x.dtype, {plan.received_rows(), x.shape[1]});
  if (op.traces()) return;

  const Tensor rows = plan.exchange(*x, RowOrder::kByRank, RowOrder::kByExpert);
  y = plan.multiply_received(rows);
  if (gives_rows) permuted = rows;
}

void gmm_alltoallv(Op& op, Out y, Out shared) {
  const ExpertExchange plan(op, shared);
  Op::result(y, plan.x().dtype, {plan.received_rows(), plan.columns()});
  if (op.traces()) return;

  y = plan.exchange(plan.multiply_to_send(), RowOrder::kByExpert, RowOrder::kByRank);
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
