#pragma once

#include <cstdint>
#include <string_view>

#include "ops/core/dispatch.h"

namespace anynpu::ops::moe {

// A stable, ascending sort of any integers. Its time grows with the spread of the keys, which only
// the device knows: expert ids take one counting pass. Each output may be null.
struct Sort {
  static constexpr std::string_view kName = "moe::Sort";

  static constexpr int kDigitBits = 9;
  static constexpr int kBins = 1 << kDigitBits;
  static constexpr int64_t kMaxChunks = 128;

  // The GPU cuts the keys into chunks, which share their bins and two 64-bit bounds.
  static constexpr int64_t chunks(int64_t count) {
    const int64_t wanted = count <= 16384   ? (count + 511) / 512
                           : count <= 65536 ? 32
                                            : count / 2048;
    return wanted < kMaxChunks ? wanted : kMaxChunks;
  }
  static constexpr int64_t scratch_size(int64_t count) {
    return chunks(count) * (4 + kBins) + 2 + 2 * count;
  }

  IntArray keys;
  int64_t count = 0;
  int32_t* dst = nullptr;          // The place of each key.
  int32_t* src = nullptr;          // The key at each place, by its index.
  int32_t* sorted_keys = nullptr;  // For int32 keys.
  int32_t* scratch = nullptr;

  ANYNPU_HOST_DEVICE void put(int32_t index, int32_t place) const {
    if (dst != nullptr) dst[index] = place;
    if (src != nullptr) src[place] = index;
    if (sorted_keys != nullptr) sorted_keys[place] = static_cast<int32_t>(keys[index]);
  }
};

void run_on_host(const Sort& sort);

}  // namespace anynpu::ops::moe
