#pragma once

#include <cstdint>
#include <string_view>

#include "ops/core/for_each.h"
#include "runtime/status.h"

namespace anynpu::ops {

// Reports a row of a mask's top left corner that is not set exactly where the column is larger.
struct CheckTriangle {
  static constexpr std::string_view kName = "CheckTriangle";
  static constexpr int64_t kRun = 16;  // The columns of a step.

  int64_t count = 0;
  int64_t runs = 0;  // In a row.
  const uint8_t* mask = nullptr;
  int64_t row_stride = 0;
  Reporter report;

  ANYNPU_HOST_DEVICE void operator()(int64_t step) const {
    const auto row = static_cast<int32_t>(step) / static_cast<int32_t>(runs);
    const auto first = static_cast<int32_t>((step - row * runs) * kRun);
    const uint8_t* values = mask + row * row_stride + first;
    int differ = 0;
    for (int32_t i = 0; i < kRun; ++i) differ |= int{(values[i] != 0) != (first + i > row)};
    if (differ != 0) report(row, first);
  }
};

}  // namespace anynpu::ops
