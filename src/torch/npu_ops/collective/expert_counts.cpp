#include "torch/npu_ops/collective/expert_counts.h"

#include <numeric>

#include "runtime/rule_table.h"
#include "torch/npu_ops/collective/group.h"
#include "torch/npu_ops/matmul/layer.h"

namespace anynpu::backend::collective {
namespace {

int64_t total_of(Ints counts) { return std::reduce(counts.begin(), counts.end()); }

// For each expert, its rows of each rank.
std::vector<Tensors> cut_rows(const Tensor& rows, Ints counts, int64_t ranks, bool by_rank) {
  const int64_t experts = std::ssize(counts) / ranks;
  std::vector<Tensors> parts(experts, Tensors(ranks));
  for (int64_t i = 0, begin = 0; i < std::ssize(counts); ++i) {
    const int64_t rank = by_rank ? i / experts : i % ranks;
    const int64_t expert = by_rank ? i % experts : i / ranks;
    const int64_t count = counts[(rank * experts) + expert];
    parts[expert][rank] = rows.narrow(0, begin, count);
    begin += count;
  }
  return parts;
}

Tensor multiply_by_expert(const Tensor& rows, const Tensor& weights, Ints counts) {
  const Tensor y = rows.new_empty({rows.size(0), weights.size(2)});
  const int64_t experts = weights.size(0);
  for (int64_t expert = 0, begin = 0; expert < experts; ++expert) {
    int64_t count = 0;
    for (int64_t i = expert; i < std::ssize(counts); i += experts) count += counts[i];
    if (count == 0) continue;
    matmul::multiply_into(y.narrow(0, begin, count), rows.narrow(0, begin, count), weights[expert]);
    begin += count;
  }
  return y;
}

}  // namespace

ExpertCounts::ExpertCounts(Op& op, Size rows, const Shape& weights)
    : op_(op), ranks_(op.arguments()["ep_world_size"].toInt()) {
  const Size experts = weights[0];
  op.check(experts > 0, "gmm_weight must have an expert, got shape ", weights);
  op.check_between("ep_world_size", ranks_, 1, INT32_MAX);
  check_comm_mode(op);
  sent_ = check_counts("send_counts", experts);
  received_ = check_counts("recv_counts", experts);
  op.check(rows == total_of(sent_), "send_counts must sum to the ", rows, " rows of gmm_x, got ",
           total_of(sent_));
  op.limit(rules::kHcclMatmulForm,
           experts <= 32 && experts * ranks_ <= 256 && weights[1] < 65536 && weights[2] < 65536,
           "gmm_weight has shape ", weights, " on ", ranks_, " ranks");
}

std::vector<int64_t> ExpertCounts::check_counts(std::string_view argument, Size experts) const {
  const Ints counts = op_.integers(argument);
  op_.check(std::ssize(counts) == experts * ranks_, argument, " needs ", experts,
            " entries for each of ", ranks_, " ranks, got ", counts.size());
  for (const int64_t count : counts) op_.check_between(argument, count, 0, INT32_MAX);
  return {counts.begin(), counts.end()};
}

int64_t ExpertCounts::received_rows() const { return total_of(received_); }

// One collective for each expert, so that rows land in place and the ranks compare every count.
Tensor ExpertCounts::exchange(const Tensor& rows, bool towards_experts) const {
  const auto group = find_group(op_, "hcom", "ep_world_size");
  const Tensor arrived = rows.new_empty({received_rows(), rows.size(1)});
  const auto inputs = cut_rows(rows, sent_, ranks_, towards_experts);
  const auto outputs = cut_rows(arrived, received_, ranks_, !towards_experts);
  for (size_t i = 0; i < inputs.size(); ++i) {
    hccl::all_to_all(
        *group, outputs[i], inputs[i],
        in_order(concat("expert ", i, " of ", inputs.size(), ", width ", rows.size(1))));
  }
  return arrived;
}

Tensor ExpertCounts::to_experts(const Tensor& rows) const { return exchange(rows, true); }

Tensor ExpertCounts::to_tokens(const Tensor& rows) const { return exchange(rows, false); }

Tensor ExpertCounts::multiply_received(const Tensor& rows, const Tensor& weights) const {
  return multiply_by_expert(rows, weights, received_);
}

Tensor ExpertCounts::multiply_to_send(const Tensor& rows, const Tensor& weights) const {
  return multiply_by_expert(rows, weights, sent_);
}

}  // namespace anynpu::backend::collective
