#pragma once

#include <cstdint>
#include <string_view>

#include "ops/core/for_each.h"
#include "ops/core/half.h"

// What surrounds a grouped matrix product whose group sizes stay on the device.
namespace anynpu::ops {

// Zeroes the rows after the last group. There are usually none, so a few lanes share them.
struct ClearSpareRows {
  static constexpr std::string_view kName = "ClearSpareRows";

  int64_t count = int64_t{1} << 16;  // Of lanes.
  const int32_t* last_end = nullptr;
  int64_t rows = 0;
  int64_t row_words = 0;
  uint64_t* out = nullptr;

  ANYNPU_HOST_DEVICE void operator()(int64_t lane) const {
    for (int64_t i = *last_end * row_words + lane; i < rows * row_words; i += count) out[i] = 0;
  }
};

// Zeroes the matrix of each group that is empty.
struct ClearEmptyGroups {
  static constexpr std::string_view kName = "ClearEmptyGroups";
  static constexpr int64_t kLanesPerGroup = 2048;

  int64_t count = 0;  // Of lanes.
  const int32_t* ends = nullptr;
  int64_t group_words = 0;
  uint64_t* out = nullptr;

  ANYNPU_HOST_DEVICE void operator()(int64_t lane) const {
    const int64_t group = lane / kLanesPerGroup;
    if (ends[group] != (group > 0 ? ends[group - 1] : 0)) return;
    for (int64_t i = lane % kLanesPerGroup; i < group_words; i += kLanesPerGroup) {
      out[group * group_words + i] = 0;
    }
  }
};

}  // namespace anynpu::ops
