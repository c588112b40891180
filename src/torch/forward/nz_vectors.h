#pragma once

#include <ATen/core/function_schema.h>
#include <ATen/core/ivalue.h>

#include "torch/device/storage.h"

// The rule nz-vector. A format belongs to no dtype, so the table of limits cannot hold it.
namespace anynpu::backend {

// Whether it is a FRACTAL_NZ matrix of one row or one column. It lies in this allocation.
inline bool is_nz_vector(const at::Tensor& tensor, const Allocation& allocation) {
  constexpr int8_t kFractalNz = 29;
  return allocation.format == kFractalNz && tensor.dim() >= 2 &&
         (tensor.size(-1) == 1 || tensor.size(-2) == 1);
}

// For a call that has such a tensor.
void check_nz_vectors(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> arguments);

}  // namespace anynpu::backend
