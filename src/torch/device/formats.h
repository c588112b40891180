#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

// Storage formats. A format is a label on a storage, and an internal one also pads it to the size
// that it has on the chip. The elements always stay in logical order, so kernels need not know.
namespace anynpu::backend {

// Throws for a number that names no format.
void check_format(int64_t format);
bool is_internal(int64_t format);
bool is_fractal_nz(int64_t format);

// For memory that is not ours, the default for the tensor's rank.
int64_t format_of(const at::Tensor& tensor);

// Labels the tensor's storage, padding it as the format would pad a tensor of `sizes`.
void set_format(const at::Tensor& tensor, int64_t format, c10::IntArrayRef sizes);

// Storages are copied as tensors of bytes. If that is what these are, the label goes along.
void carry_format_with_storage(const at::Tensor& dst, const at::Tensor& src);

}  // namespace anynpu::backend
