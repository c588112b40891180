#pragma once

#include <cstdint>

#include "ops/core/half.h"
#include "runtime/status.h"

namespace anynpu::ops::moe {

// Which rows of a permuted tensor belong to each token.
//
// A slot is one of a token's choices of expert. Slots are numbered token by token, and `dst` gives
// each a place in the sorted order. The tensor holds `rows` places from `start` on, and a slot
// within them is live. This one test covers truncation, expert parallelism and -1. Any other place
// must be below `places`.
struct Slots {
  const int32_t* dst = nullptr;
  int64_t tokens = 0;
  int64_t topk = 1;
  int64_t start = 0;
  int64_t rows = 0;
  uint32_t places = INT32_MAX;
  bool choice_major = false;  // `dst` is [topk, tokens] rather than [tokens, topk].
  // [tokens + 1]. If set, first() of each; `topk` is their mean, rounded down.
  const int32_t* offsets = nullptr;
  Reporter report;

  // A token's slots are those from first(token) up to first(token + 1).
  ANYNPU_HOST_DEVICE int64_t first(int64_t token) const {
    return offsets != nullptr ? offsets[token] : token * topk;
  }

  ANYNPU_HOST_DEVICE int32_t place(int64_t token, int64_t slot) const {
    return dst[choice_major ? (slot - token * topk) * tokens + token : slot];
  }

  // -1 if the tensor does not hold that place.
  ANYNPU_HOST_DEVICE int32_t row_at(int32_t place) const {
    const int64_t row = place - start;
    return row >= 0 && row < rows ? static_cast<int32_t>(row) : -1;
  }

  ANYNPU_HOST_DEVICE bool is_stray(int32_t place) const {
    return static_cast<uint32_t>(place) + 1 > places;
  }

  // Reports a stray place.
  ANYNPU_HOST_DEVICE int32_t row(int64_t token, int64_t slot) const {
    const int32_t found = place(token, slot);
    if (is_stray(found)) report(found, places);
    return row_at(found);
  }
};

// Moves single values of 2 or 4 bytes, such as probabilities, bit for bit.
struct ValueCopy {
  const void* from = nullptr;
  void* to = nullptr;  // Null for no copy.
  int64_t size = 4;

  ANYNPU_HOST_DEVICE explicit operator bool() const { return to != nullptr; }

  // A negative `source` gives zero.
  ANYNPU_HOST_DEVICE void operator()(int64_t target, int64_t source) const {
    if (size == 4) {
      static_cast<uint32_t*>(to)[target] =
          source < 0 ? 0 : static_cast<const uint32_t*>(from)[source];
    } else {
      static_cast<uint16_t*>(to)[target] =
          source < 0 ? 0 : static_cast<const uint16_t*>(from)[source];
    }
  }
};

}  // namespace anynpu::ops::moe
