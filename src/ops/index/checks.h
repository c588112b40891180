#pragma once

#include <cstdint>
#include <string_view>

#include "ops/core/dispatch.h"
#include "ops/core/for_each.h"
#include "runtime/status.h"

// Kernels that report indices which are out of range, for work that cannot look at them itself.
namespace anynpu::ops {

// Each value must be from `low` up to below `bound`, or be `allowed`.
struct CheckRange {
  static constexpr std::string_view kName = "CheckRange";

  int64_t count = 0;
  IntArray values;
  int64_t low = 0;
  int64_t bound = 0;
  int64_t allowed = low;
  int64_t* safe = nullptr;  // If set, gets the values, with `otherwise` for those out of range.
  int64_t otherwise = low;
  Reporter report;

  ANYNPU_HOST_DEVICE void operator()(int64_t i) const {
    const int64_t value = values[i];
    const bool within = value >= low && value < bound;
    if (!within && (value != allowed || allowed == low)) report(value, bound);
    if (safe != nullptr) safe[i] = within ? value : otherwise;
  }
};

// The values must not decrease, and must be from `least` to `most`.
struct CheckAscending {
  static constexpr std::string_view kName = "CheckAscending";

  int64_t count = 0;
  IntArray values;
  int64_t least = 0;
  int64_t most = 0;
  Reporter report;

  ANYNPU_HOST_DEVICE void operator()(int64_t i) const {
    if (values[i] < (i > 0 ? values[i - 1] : least) || values[i] > most) report(values[i], most);
  }
};

// The cumulative ends of groups, from their sizes or their ends. Whatever the list holds, the
// result does not decrease and stays within [0, total], so no kernel that trusts it goes astray.
struct GroupEnds {
  static constexpr std::string_view kName = "GroupEnds";

  int64_t count = 0;  // Of groups.
  IntArray list;
  bool holds_sizes = false;
  int64_t total = 0;
  int32_t* ends = nullptr;
  Reporter report;

  ANYNPU_HOST_DEVICE void operator()(int64_t group) const {
    int64_t end = 0;
    bool sound = true;
    for (int64_t i = 0; i <= group; ++i) {
      const int64_t entry = list[i];
      const int64_t base = holds_sizes ? end : 0;
      const bool fits = entry >= end - base && entry <= total - base;
      if (!fits && sound && i == group) report(entry, total);
      sound &= fits;
      end = fits ? base + entry : end;
    }
    ends[group] = static_cast<int32_t>(end);
  }
};

}  // namespace anynpu::ops
