#pragma once

#include "ops/matmul/product.h"
#include "torch/npu_ops/matmul/layer.h"

// PyTorch's tensors as the operands of our own grouped products.
namespace anynpu::backend::matmul {

// Whether they run here, for rows of `rows` and a [groups, K, N] weight like this one.
bool fits_gpu_product(const TorchCall& call, int64_t rows, const Tensor& weight);
// Likewise for a [left_width, right_width] result of this dtype for each group.
bool fits_gpu_outer_product(const TorchCall& call, c10::ScalarType dtype, int64_t rows,
                            int64_t left_width, int64_t right_width);

inline constexpr int64_t kRowAlignment = 16;  // In bytes.

inline bool starts_aligned(const Tensor& tensor) {
  return reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % kRowAlignment == 0;
}

// With rows that are contiguous and aligned.
Tensor with_aligned_rows(const Tensor& matrix);

// Whether the kernels can take the runs of inputs that share a scale.
bool has_gpu_runs(const Layer& layer);
// A scale or an offset of an integer weight, as a kernel reads it: with a value for each output.
const void* weight_parameter(TorchCall& call, Tensor values, int64_t outputs);

// A matrix, or those of its rows that the int32 `picked` names.
struct Rows {
  Tensor matrix;
  Tensor picked;

  int64_t count() const { return picked.defined() ? picked.size(0) : matrix.size(0); }
};

// Each may be undefined: floats of [groups, N], a float32 for each row, and floats or int32 of
// [groups, N].
ops::GroupedMatmul with_factors(TorchCall& call, const Tensor& scale, const Tensor& row_scale,
                                const Tensor& bias);

// Completes `product` from the operands and launches it. Its other pointers must be those of
// tensors that the call holds. `ends` are int32.
void gpu_product(TorchCall& call, const Rows& x, const Tensor& weight, const Tensor& ends,
                 const Tensor& y, ops::GroupedMatmul product = {});

// The same for Layer::apply() on a matrix. Without `ends`, the layer is one expert.
bool fits_gpu_layer(const TorchCall& call, const Tensor& x, const Layer& layer, DType result);
void gpu_layer(TorchCall& call, const Tensor& x, const Layer& layer, const Tensor& token_scale,
               const Tensor& ends, const Tensor& y);

// y[group] = left^T @ right. `y` may be contiguous or transposed.
void gpu_outer_product(TorchCall& call, const Rows& left, const Rows& right, const Tensor& ends,
                       const Tensor& y);

}  // namespace anynpu::backend::matmul
