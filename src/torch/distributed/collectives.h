#pragma once

#include <vector>

#include "torch/distributed/communicator.h"
#include "torch/distributed/reductions.h"

// HCCL's collectives on npu tensors: the checks and chip rules, then a job for the communicator.
// Where there is a list for the ranks, it has a tensor for each, and sizes may differ.
namespace anynpu::hccl {

Pending broadcast(Communicator& group, const at::Tensor& tensor, int64_t root, const Launch& how);
Pending all_reduce(Communicator& group, const Tensors& tensors, const ReduceOp& op,
                   const Launch& how);
Pending reduce(Communicator& group, const at::Tensor& tensor, const ReduceOp& op, int64_t root,
               const Launch& how);

Pending all_gather(Communicator& group, const Tensors& outputs, const at::Tensor& input,
                   const Launch& how);
Pending reduce_scatter(Communicator& group, const at::Tensor& output, const Tensors& inputs,
                       const ReduceOp& op, const Launch& how);
// One collective for each pair of an output and an input.
Pending all_gather_into_tensor(Communicator& group, const Tensors& outputs, const Tensors& inputs,
                               const Launch& how);
Pending reduce_scatter_tensor(Communicator& group, const Tensors& outputs, const Tensors& inputs,
                              const ReduceOp& op, const Launch& how);

// Only the root has the list.
Pending gather(Communicator& group, const Tensors& outputs, const at::Tensor& input, int64_t root,
               const Launch& how);
Pending scatter(Communicator& group, const at::Tensor& output, const Tensors& inputs, int64_t root,
                const Launch& how);

Pending all_to_all(Communicator& group, const Tensors& outputs, const Tensors& inputs,
                   const Launch& how);
// Splits count along the first axis. Without any, the parts are equal.
Pending all_to_all_single(Communicator& group, const at::Tensor& output, const at::Tensor& input,
                          c10::IntArrayRef output_splits, c10::IntArrayRef input_splits,
                          const Launch& how);

Pending barrier(Communicator& group, int device, const Launch& how);

Pending pass(Communicator& group, const Message& message);
// The messages may be in any order, and go to this rank itself.
std::vector<Pending> pass_together(Communicator& group, std::vector<Message> messages);

}  // namespace anynpu::hccl
