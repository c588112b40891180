#pragma once

#include <cstdint>
#include <string_view>

#include "ops/core/dispatch.h"
#include "ops/core/for_each.h"
#include "ops/moe/kernels/slots.h"

// Small steps on index arrays that several operators share. All of them are ForEach kernels.
namespace anynpu::ops::moe {

using ops::run_on_host;

ANYNPU_HOST_DEVICE inline bool within(int64_t index, int64_t count) {
  return index >= 0 && index < count;
}

// How many of the ascending values are below `bound`. Unsorted values give some count up to `size`.
template <class Values>
ANYNPU_HOST_DEVICE int64_t count_below(const Values& values, int64_t size, int64_t bound) {
  int64_t low = 0;
  while (low < size) {
    const int64_t middle = low + (size - low) / 2;
    if (values[middle] < bound) {
      low = middle + 1;
    } else {
      size = middle;
    }
  }
  return low;
}

// out[i] is the number of sorted keys below first_key + i.
struct CountBelow {
  static constexpr std::string_view kName = "moe::CountBelow";

  int64_t count = 0;
  const int32_t* sorted_keys = nullptr;
  int64_t size = 0;
  int64_t first_key = 0;
  int32_t* out = nullptr;

  ANYNPU_HOST_DEVICE void operator()(int64_t i) const {
    out[i] = static_cast<int32_t>(count_below(sorted_keys, size, first_key + i));
  }
};

// Sets values of 2 or 4 bytes to `bits`.
struct Fill {
  static constexpr std::string_view kName = "moe::Fill";

  int64_t count = 0;
  void* out = nullptr;
  int64_t size = 4;
  int32_t bits = 0;

  ANYNPU_HOST_DEVICE void operator()(int64_t i) const {
    if (size == 4) {
      static_cast<int32_t*>(out)[i] = bits;
    } else {
      static_cast<int16_t*>(out)[i] = static_cast<int16_t>(bits);
    }
  }
};

// to[targets[i]] = from[sources[i]], where an absent array stands for i itself. A source out of
// range gives zero, and a target out of range is skipped.
struct MoveValues {
  static constexpr std::string_view kName = "moe::MoveValues";

  int64_t count = 0;
  ValueCopy copy;
  IntArray sources;
  int64_t source_count = 0;
  IntArray targets;
  int64_t target_count = 0;

  ANYNPU_HOST_DEVICE void operator()(int64_t i) const {
    const int64_t source = sources ? sources[i] : i;
    const int64_t target = targets ? targets[i] : i;
    if (within(target, target_count)) copy(target, within(source, source_count) ? source : -1);
  }
};

}  // namespace anynpu::ops::moe
