#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "ops/core/for_each.h"
#include "runtime/status.h"

// What keeps indices that are out of range from kernels that would trust them.
namespace anynpu::ops {

// The values that a list of indices may hold.
struct IndexRange {
  int64_t low = 0;
  int64_t end = 0;
  int64_t bound = 0;     // For the message.
  int64_t exempt = 0;    // Is allowed too.
  bool offsets = false;  // They must also start at 0, and never decrease.
};

struct IndexList {
  const void* data = nullptr;
  int64_t count = 0;
  int64_t stride = 1;
  int64_t width = 8;  // In bytes: of int64, int32 or uint8.
  IndexRange range;

  ANYNPU_HOST_DEVICE int64_t operator[](int64_t i) const {
    if (width == 8) return static_cast<const int64_t*>(data)[i * stride];
    if (width == 4) return static_cast<const int32_t*>(data)[i * stride];
    return static_cast<const uint8_t*>(data)[i * stride];
  }

  ANYNPU_HOST_DEVICE bool is_valid(int64_t i) const {
    const int64_t value = (*this)[i];
    if (range.offsets && (i == 0 ? value != 0 : value < (*this)[i - 1])) return false;
    return (value >= range.low && value < range.end) || value == range.exempt;
  }
};

// Copies a few lists of indices. It reports an invalid index, and writes a valid one in its place.
struct ScreenIndices {
  static constexpr std::string_view kName = "ScreenIndices";

  struct Part {
    IndexList list;
    void* safe = nullptr;  // Dense. For offsets it holds a copy already, which is kept or replaced.
    Reporter report;

    ANYNPU_HOST_DEVICE void set(int64_t i, int64_t value) const {
      if (list.width == 8) {
        static_cast<int64_t*>(safe)[i] = value;
      } else if (list.width == 4) {
        static_cast<int32_t*>(safe)[i] = static_cast<int32_t>(value);
      } else {
        static_cast<uint8_t*>(safe)[i] = static_cast<uint8_t>(value);
      }
    }

    ANYNPU_HOST_DEVICE void screen(int64_t i) const {
      const int64_t value = list[i];
      const bool valid = list.is_valid(i);
      if (!valid) report(value, list.range.bound);
      if (!list.range.offsets) return set(i, valid ? value : list.range.low);
      if (valid) return;
      for (int64_t j = 0; j < list.count; ++j) set(j, j == 0 ? 0 : list.range.end - 1);
    }
  };

  int64_t count = 0;  // Of the longest list.
  std::array<Part, 2> parts;

  ANYNPU_HOST_DEVICE void operator()(int64_t i) const {
    if (i < parts[0].list.count) parts[0].screen(i);
    if (i < parts[1].list.count) parts[1].screen(i);
  }
};

// A small index_copy_ that checks its own indices. A decode step is made of kernels as small as
// this one, and would feel another launch for each write to its cache.
struct CopySlices {
  static constexpr std::string_view kName = "CopySlices";
  static constexpr int kMaxRank = 5;

  int32_t count = 0;  // Of the source's elements.
  int dim = 0;
  std::array<uint32_t, kMaxRank> sizes{1, 1, 1, 1, 1};  // Of the source.
  std::array<int64_t, kMaxRank> source_strides{};
  std::array<int64_t, kMaxRank> target_strides{};
  const void* source = nullptr;
  void* target = nullptr;
  int64_t width = 0;  // Of an element: 1, 2, 4 or 8 bytes.
  const int64_t* index = nullptr;
  int64_t bound = 0;
  Reporter report;

  ANYNPU_HOST_DEVICE void operator()(int64_t i) const {
    auto rest = static_cast<uint32_t>(i);
    int64_t from = 0, to = 0, slice = 0;
    for (int axis = kMaxRank - 1; axis >= 0; --axis) {
      const uint32_t at = rest % sizes[axis];
      rest /= sizes[axis];
      if (axis == dim) slice = index[at];
      from += at * source_strides[axis];
      to += (axis == dim && slice >= 0 && slice < bound ? slice : at) * target_strides[axis];
    }
    if (slice < 0 || slice >= bound) return report(slice, bound);
    switch (width) {
      case 1: return move<uint8_t>(from, to);
      case 2: return move<uint16_t>(from, to);
      case 4: return move<uint32_t>(from, to);
      default: return move<uint64_t>(from, to);
    }
  }

  template <class T>
  ANYNPU_HOST_DEVICE void move(int64_t from, int64_t to) const {
    static_cast<T*>(target)[to] = static_cast<const T*>(source)[from];
  }
};

}  // namespace anynpu::ops
