#pragma once

#include <torch/library.h>

#include <string_view>

// PyTorch and its libraries assume that every accelerator has CUDA's kernels. These supply what
// the CPU lacks, as compositions of other npu operators.
namespace anynpu::backend {

void register_host_kernels(torch::Library& aten);

void register_host_products(torch::Library& aten);
void register_host_rnn_cells(torch::Library& aten);
void register_host_zeros(torch::Library& aten);

// What an out= overload does with the result.
at::Tensor& write_out(std::string_view op, at::Tensor& out, const at::Tensor& result);

template <class Function>
void register_on_npu(torch::Library& aten, const char* name, Function function) {
  aten.impl(name, torch::dispatch(c10::DispatchKey::PrivateUse1, std::move(function)));
}

}  // namespace anynpu::backend
