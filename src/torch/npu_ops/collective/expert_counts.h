#pragma once

#include <vector>

#include "torch/npu_ops/core/op.h"

namespace anynpu::backend::collective {

// How many rows go between this rank and each expert of each rank, as the host knows them.
//
// A list of counts has an entry for each rank and then each of a rank's experts. The rows that it
// counts lie in that order where the tokens live, and by expert and then rank where the experts do.
class ExpertCounts {
 public:
  // Checks the lists, for `rows` of gmm_x and weights of [experts, K, N].
  ExpertCounts(Op& op, Size rows, const Shape& weights);

  int64_t received_rows() const;

  Tensor to_experts(const Tensor& rows) const;
  Tensor to_tokens(const Tensor& rows) const;

  // Each expert's rows by its weight: those that have arrived, or those that will leave.
  Tensor multiply_received(const Tensor& rows, const Tensor& weights) const;
  Tensor multiply_to_send(const Tensor& rows, const Tensor& weights) const;

 private:
  std::vector<int64_t> check_counts(std::string_view argument, Size experts) const;
  Tensor exchange(const Tensor& rows, bool towards_experts) const;

  Op& op_;
  int64_t ranks_;
  std::vector<int64_t> sent_, received_;
};

}  // namespace anynpu::backend::collective
