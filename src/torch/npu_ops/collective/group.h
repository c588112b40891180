#pragma once

#include <initializer_list>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "torch/distributed/collectives.h"
#include "torch/npu_ops/core/op.h"

// What the operators with a collective share. None of them reads a value on the host.
namespace anynpu::backend::collective {

// The communicator that `argument` names, and that `size_argument`, if any, gives the size of.
// Only for a call that runs: a trace may come before the group exists.
std::shared_ptr<hccl::Communicator> find_group(const Op& op, std::string_view argument,
                                               std::string_view size_argument = {});

// On the current stream. Ranks whose `terms` differ get an error.
inline hccl::Launch in_order(std::string terms = {}) {
  return {.async = false, .terms = std::move(terms)};
}

// The rows of all ranks.
Tensor gather_rows(hccl::Communicator& group, const Tensor& rows, std::string terms = {});
// This rank's share of the rows, summed over the ranks.
Tensor scatter_sums(hccl::Communicator& group, const Tensor& rows);

// It only chooses the Ascend cores that communicate.
void check_comm_mode(const Op& op);

// Calls another of our operators. Arguments that are left out, or None, have their defaults.
Tensors call_operator(std::string_view name,
                      std::initializer_list<std::pair<std::string_view, c10::IValue>> arguments);

}  // namespace anynpu::backend::collective
