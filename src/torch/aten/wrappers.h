#pragma once

#include <torch/library.h>

#include <initializer_list>
#include <span>

#include "runtime/export.h"
#include "torch/forward/forwarder.h"

// Standard operators that take or give something else on Ascend than in PyTorch. Each is a Wrapper
// around the stock operator.
namespace anynpu::backend {

void register_wrappers(torch::Library& aten);

void register_side_results(torch::Library& aten);
void register_accepted_arguments(torch::Library& aten);
void register_batch_norm(torch::Library& aten);

// Of the indices that max_pool2d_with_indices, its 3-D form or adaptive_max_pool3d gives.
ANYNPU_API c10::ScalarType pooling_indices_dtype(std::string_view op);

// The names are those of overloads, such as "gelu.out".
using Overloads = std::initializer_list<const char*>;

// Puts the wrapper around the forwarder.
void wrap_forwarders(torch::Library& aten, Overloads names, Wrapper wrapper);
// Puts it around the kernel that PyTorch has for the key `stock`.
void wrap_stock_kernels(torch::Library& aten, Overloads names, c10::DispatchKey npu_key,
                        c10::DispatchKey stock, Wrapper wrapper);

// Null if this overload has no such argument.
c10::IValue* find_argument(const c10::OperatorHandle& op, torch::jit::Stack& stack,
                           std::string_view name);

inline std::span<c10::IValue> results_on(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  return std::span(stack).last(op.schema().returns().size());
}

}  // namespace anynpu::backend
