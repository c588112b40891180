#pragma once

#include "torch/npu_ops/matmul/layer.h"

// Layer::apply() in one kernel, which reads an integer weight as it lies.
namespace anynpu::backend::matmul {

bool fits_quantized_product(const Layer& layer, const Tensor& x);
Tensor quantized_product(const Layer& layer, const Tensor& x, DType result,
                         const Tensor& token_scale);

}  // namespace anynpu::backend::matmul
