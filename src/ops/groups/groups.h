#pragma once

#include <cstdint>
#include <string_view>

#include "ops/core/for_each.h"
#include "ops/core/half.h"

// What surrounds a grouped matrix product whose group sizes stay on the device.
namespace anynpu::ops {

// The cumulative ends of groups, from their sizes or their ends. Whatever the list holds, the
// result does not decrease and stays within [0, total], so no kernel that trusts it goes astray.
struct GroupEnds {
  static constexpr std::string_view kName = "GroupEnds";

  int64_t count = 0;  // Of groups.
  const int64_t* list = nullptr;
  bool holds_sizes = false;
  int64_t total = 0;
  int32_t* ends = nullptr;

  ANYNPU_HOST_DEVICE void operator()(int64_t group) const {
    int64_t end = 0;
    for (int64_t i = 0; i <= group; ++i) {
      const int64_t entry = list[i] < 0 ? 0 : (list[i] < total ? list[i] : total);
      end = holds_sizes ? end + entry : (end < entry ? entry : end);
    }
    ends[group] = static_cast<int32_t>(end < total ? end : total);
  }
};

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
