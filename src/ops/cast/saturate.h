#pragma once

#include <cstdint>
#include <string_view>

#include "ops/core/for_each.h"
#include "runtime/export.h"

namespace anynpu::ops {

// In place, on float16, bfloat16 or float32: infinity becomes the largest finite value of its sign,
// and NaN becomes 0. Either sets `overflowed`.
struct Saturate {
  static constexpr std::string_view kName = "Saturate";

  int64_t count = 0;
  void* data = nullptr;
  bool is_wide = false;
  uint32_t infinity = 0;  // Its bits.
  uint32_t* overflowed = nullptr;

  ANYNPU_HOST_DEVICE void operator()(int64_t i) const {
    is_wide ? mend(static_cast<uint32_t*>(data)[i], 0x7fffffffU)
            : mend(static_cast<uint16_t*>(data)[i], 0x7fffU);
  }

  template <class Bits>
  ANYNPU_HOST_DEVICE void mend(Bits& bits, uint32_t unsigned_part) const {
    const uint32_t magnitude = bits & unsigned_part;
    if (magnitude < infinity) return;
    bits = static_cast<Bits>(magnitude == infinity ? bits - 1 : 0);
    *static_cast<volatile uint32_t*>(overflowed) = 1;
  }
};

}  // namespace anynpu::ops
