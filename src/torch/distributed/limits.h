#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <string_view>

// What HCCL refuses of the tensors that torch.distributed hands it, and our transports could carry.
namespace anynpu::hccl {

enum class Layout : uint8_t {
  kDense,       // Without gaps or overlaps, in any order of the axes.
  kContiguous,  // As it lies in memory: also where Ascend does not check, and moves the wrong
                // bytes.
};

// Applies the chip rules on layouts and on the dtypes that can be sent.
void check_carried(std::string_view op, at::TensorList tensors, Layout layout);

void check_scattered_sizes(at::TensorList inputs, const at::Tensor& output);

}  // namespace anynpu::hccl
