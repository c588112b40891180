#pragma once

#include <array>
#include <cmath>
#include <string_view>

#include "ops/core/dispatch.h"
#include "ops/core/for_each.h"
#include "runtime/status.h"

namespace anynpu::ops {

// The gated delta rule (Yang, Kautz and Hatamizadeh, arXiv 2412.06464). The rows of a state do not
// depend on each other, so a step takes one row through all tokens of one sequence, in float32.
struct DeltaRule {
  static constexpr std::string_view kName = "DeltaRule";
  static constexpr int64_t kMaxKeyWidth = 512;

  int64_t count = 0;  // sequences * heads * value_width
  int64_t heads = 0;
  int64_t key_heads = 0;
  int64_t key_width = 0;
  int64_t value_width = 0;
  float scale = 1;
  const BFloat16* query = nullptr;  // [tokens, key_heads, key_width]
  const BFloat16* key = nullptr;
  const BFloat16* value = nullptr;  // [tokens, heads, value_width]
  const BFloat16* beta = nullptr;   // [tokens, heads], or null for ones.
  const float* g = nullptr;         // [tokens, heads], or null.
  const float* gk = nullptr;        // [tokens, heads, key_width], or null.
  const int64_t* ends = nullptr;    // [sequences], at most the tokens.
  // The state that each token leaves, or -1. If null, a sequence keeps one, of its own number.
  const int64_t* slots = nullptr;
  const int32_t* accepted = nullptr;  // A sequence starts from the slot of this token, from 1.
  FloatArray states;                  // [slots, heads, value_width, key_width]
  int64_t state_stride = 0;
  BFloat16* out = nullptr;  // As value.
  Reporter report;

  using Row = std::array<float, kMaxKeyWidth>;

  ANYNPU_HOST_DEVICE void operator()(int64_t i) const {
    const int64_t sequence = i / (heads * value_width), place = i % (heads * value_width);
    const int64_t begin = sequence > 0 ? ends[sequence - 1] : 0, end = ends[sequence];
    if (begin >= end) return;
    const int64_t first = accepted != nullptr ? accepted[sequence] : 1;
    if (first < 1 || first > end - begin) {
      report(first, end - begin + 1);
      return;
    }
    const int64_t source = slots != nullptr ? slots[begin + first - 1] : sequence;
    if (source < 0) return;

    Row row;
    for (int64_t d = 0; d < key_width; ++d) row[d] = states[offset(source, place) + d];
    for (int64_t token = begin; token < end; ++token) {
      advance(row, token * heads + place / value_width, place % value_width);
      if (slots != nullptr && slots[token] >= 0) store(row, slots[token], place);
    }
    if (slots == nullptr) store(row, sequence, place);
  }

  ANYNPU_HOST_DEVICE int64_t offset(int64_t slot, int64_t place) const {
    return slot * state_stride + place * key_width;
  }

  ANYNPU_HOST_DEVICE void store(const Row& row, int64_t slot, int64_t place) const {
    for (int64_t d = 0; d < key_width; ++d) states.set(offset(slot, place) + d, row[d]);
  }

  // `head` counts the heads of all tokens.
  ANYNPU_HOST_DEVICE void advance(Row& row, int64_t head, int64_t column) const {
    const int64_t shared = head / (heads / key_heads) * key_width;
    const float decay = g != nullptr ? expf(g[head]) : 1;
    float recalled = 0;
    for (int64_t d = 0; d < key_width; ++d) {
      row[d] *= gk != nullptr ? decay * expf(gk[head * key_width + d]) : decay;
      recalled += row[d] * static_cast<float>(key[shared + d]);
    }
    const float change = (static_cast<float>(value[head * value_width + column]) - recalled) *
                         (beta != nullptr ? static_cast<float>(beta[head]) : 1);
    float sum = 0;
    for (int64_t d = 0; d < key_width; ++d) {
      row[d] += change * static_cast<float>(key[shared + d]);
      sum += row[d] * static_cast<float>(query[shared + d]);
    }
    out[head * value_width + column] = BFloat16(sum * scale);
  }
};

}  // namespace anynpu::ops
