#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <string_view>
#include <vector>

// What all collectives and messages need of their tensors.
namespace anynpu::hccl {

using Tensors = std::vector<at::Tensor>;

// Returns their device.
int check_tensors(std::string_view op, const Tensors& inputs, const Tensors& outputs);

// Refuses outputs that overlap. Replaces an input that overlaps one by a copy, unless `in_place`
// holds for its position.
void separate(std::string_view op, Tensors& inputs, const Tensors& outputs,
              c10::function_ref<bool(size_t)> in_place);

// PyTorch would hand a collective copies of lazy views and zero tensors, and drop what it writes.
void let_lazy_views_through();

}  // namespace anynpu::hccl
