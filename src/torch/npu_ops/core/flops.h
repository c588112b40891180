#pragma once

#include <array>
#include <cstdint>

#include "runtime/export.h"
#include "torch/npu_ops/core/arguments.h"

// Counts the floating-point operations of products, convolutions and attention on npu, in all
// threads. It costs nothing while it is stopped.
namespace anynpu::backend {

// For Record::flops. Its arguments have not been checked yet, so it may throw.
int64_t product_flops(const at::Tensor& left, const at::Tensor& right);
// B N Sq Sk (Dq + Dv), as torch_npu counts it: without the factor 2, and whatever the mask.
int64_t attention_flops(const Arguments& args, int64_t key_length);

ANYNPU_API void start_counting_flops();
// Also ends a pause, and zeroes the counts.
ANYNPU_API void stop_counting_flops();
ANYNPU_API void pause_counting_flops(bool paused);

// What ran outside pauses, and all that ran.
ANYNPU_API std::array<int64_t, 2> counted_flops();

}  // namespace anynpu::backend
