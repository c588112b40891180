#pragma once

#include <cstdint>
#include <string_view>

#include "ops/core/dispatch.h"

namespace anynpu::ops {

struct RmsNorm {
  static constexpr std::string_view kName = "RmsNorm";

  int64_t rows = 0;
  int64_t width = 0;
  DType dtype = DType::kFloat32;
  const void* x = nullptr;
  FloatArray gamma;  // Of `dtype`, or float32.
  float gamma_offset = 0;
  float epsilon = 0;
  void* y = nullptr;
  float* rstd = nullptr;

  // If set, sum = x + residual takes the place of x.
  const void* residual = nullptr;
  void* sum = nullptr;

  // Unless `run` is 0, x has runs of so many rows, which start `run_stride` elements apart.
  int64_t run = 0, run_stride = 0;

  ANYNPU_HOST_DEVICE int64_t start_in_x(int64_t row) const {
    return run == 0 ? row * width : row / run * run_stride + row % run * width;
  }
};

// The rows are dealt into parts, each with its own sum for dgamma. These are added in a fixed
// order, so the result is the same on every run.
struct RmsNormGrad {
  static constexpr std::string_view kName = "RmsNormGrad";

  int64_t rows = 0;
  int64_t width = 0;
  DType dtype = DType::kFloat32;
  const void* dy = nullptr;
  const void* x = nullptr;
  const float* rstd = nullptr;
  FloatArray gamma;
  void* dx = nullptr;
  float* dgamma = nullptr;

  int64_t max_parts = 0;
  float* part_sums = nullptr;  // Scratch, [max_parts, width].
  float* row_dots = nullptr;   // Scratch, [rows].
};

void run_on_host(const RmsNorm& norm);
void run_on_host(const RmsNormGrad& grad);

}  // namespace anynpu::ops
