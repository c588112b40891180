#pragma once

#include "torch/npu_ops/matmul/layer.h"

// Layer::apply() in one kernel, which reads an integer weight as it lies.
namespace anynpu::backend::matmul {

bool fits_quantized_product(const Layer& layer, const Tensor& x);
Tensor quantized_product(const Layer& layer, const Tensor& x, DType result,
                         const Tensor& token_scale);

// On the host, for a layer that fits: these columns of Layer::matrix(), in the start of `buffer`.
Tensor expand_columns(const Layer& layer, int64_t first, int64_t count, const Tensor& buffer);

}  // namespace anynpu::backend::matmul
