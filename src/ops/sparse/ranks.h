#pragma once

#include <cstdint>
#include <string_view>

#include "ops/core/dispatch.h"
#include "ops/core/half.h"
#include "ops/sparse/places.h"

namespace anynpu::ops {

// The lightning indexer's score of each key for each query: the sum over the query's heads of
// weight * relu(query . key). It is written as a rank, an int64 that orders as the score does, and
// on a tie puts the earlier key above. The low half is the complement of the key's position.
struct RankKeys {
  static constexpr std::string_view kName = "RankKeys";
  static constexpr int kHeads = 16;  // A group, whose sums stay in registers.
  static constexpr int64_t kHidden = INT64_MIN;

  // [blocks, block_size, ...], dense within a block.
  struct Rows {
    FloatArray values;
    int64_t block_stride = 0;
  };

  int64_t count = 0;  // Queries times `width`.
  int64_t width = 0;
  KeySlots slot_of;
  int64_t groups = 0;
  int64_t size = 0;                // Of a head.
  const float* queries = nullptr;  // [queries, groups, size, kHeads]
  const float* weights = nullptr;  // [queries, groups, kHeads]
  Rows keys;
  const float* codes = nullptr;  // If set, the keys are bytes that stand for these 256 values,
  Rows scales;                   // times one of these for each key.
  int64_t* ranks = nullptr;

  // Between a float's bits and an int32 of the same order, in either direction.
  ANYNPU_HOST_DEVICE static int32_t ordered(int32_t bits) {
    return bits ^ ((bits >> 31) & INT32_MAX);
  }

  ANYNPU_HOST_DEVICE float score(int64_t token, int64_t slot) const {
    const int64_t block = slot / slot_of.block_size, row = slot % slot_of.block_size;
    const int64_t first = block * keys.block_stride + row * size;
    const auto* bytes = static_cast<const uint8_t*>(keys.values.data);
    const float scale = codes != nullptr ? scales.values[block * scales.block_stride + row] : 1;
    float total = 0;
    for (int64_t group = token * groups; group < (token + 1) * groups; ++group) {
      float sums[kHeads] = {};
      const float* query = queries + group * size * kHeads;
      for (int64_t at = first; at < first + size; ++at, query += kHeads) {
        const float key = codes != nullptr ? codes[bytes[at]] : keys.values[at];
        for (int head = 0; head < kHeads; ++head) sums[head] += query[head] * key;
      }
      for (int head = 0; head < kHeads; ++head) {
        const float product = sums[head] * scale;
        total += weights[group * kHeads + head] * (product < 0 ? 0 : product);
      }
    }
    return total;
  }

  ANYNPU_HOST_DEVICE void operator()(int64_t i) const {
    const int64_t token = i / width, position = i % width, slot = slot_of(token, position);
    ranks[i] = slot < 0 ? kHidden
                        : ordered(bit_cast<int32_t>(score(token, slot))) * (int64_t{1} << 32) +
                              ~static_cast<uint32_t>(position);
  }
};

}  // namespace anynpu::ops
