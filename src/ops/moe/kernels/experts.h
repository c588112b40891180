#pragma once

#include <cstdint>
#include <string_view>

#include "ops/moe/kernels/indices.h"

namespace anynpu::ops::moe {

// Describes row i and ends expert i, as far as there are such.
struct DescribeRows {
  static constexpr std::string_view kName = "moe::DescribeRows";

  int64_t count = 0;
  int64_t rows = 0;
  int32_t topk = 1;
  int64_t experts = 0;
  const int32_t* slots = nullptr;  // Of each row.
  IntArray ids;
  FloatArray probs;
  int32_t* tokens = nullptr;
  float* row_probs = nullptr;
  int32_t* ends = nullptr;
  Reporter report;

  ANYNPU_HOST_DEVICE int64_t operator[](int64_t row) const { return ids[slots[row]]; }

  ANYNPU_HOST_DEVICE void operator()(int64_t i) const {
    if (i < rows) {
      tokens[i] = slots[i] / topk;
      row_probs[i] = probs[slots[i]];
      const bool is_extreme = i == 0 || i == rows - 1;
      if (ends != nullptr && is_extreme && !within((*this)[i], experts))
        report((*this)[i], experts);
    }
    if (i < experts) ends[i] = static_cast<int32_t>(count_below(*this, rows, i + 1));
  }
};

struct SumParts {
  static constexpr std::string_view kName = "moe::SumParts";

  int64_t count = 0;
  int64_t part_count = 0;
  const float* parts = nullptr;
  const int32_t* places = nullptr;
  FloatArray out;

  ANYNPU_HOST_DEVICE void operator()(int64_t slot) const {
    float sum = 0;
    for (int64_t part = 0; part < part_count; ++part) sum += parts[part * count + places[slot]];
    out.set(slot, sum);
  }
};

}  // namespace anynpu::ops::moe
