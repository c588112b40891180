#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "ops/core/for_each.h"
#include "ops/core/half.h"

// ForEach kernels.
namespace anynpu::ops::dropout {

using ops::run_on_host;

// Philox4x32-10, laid out as cuRAND does, so that draws at different offsets never meet.
ANYNPU_HOST_DEVICE inline std::array<uint32_t, 4> philox(uint64_t seed, uint64_t offset,
                                                         uint64_t subsequence) {
  const auto low = [](uint64_t value) { return static_cast<uint32_t>(value); };
  const auto high = [](uint64_t value) { return static_cast<uint32_t>(value >> 32); };
  std::array<uint32_t, 4> words{low(offset / 4), high(offset / 4), low(subsequence),
                                high(subsequence)};
  for (uint32_t round = 0; round < 10; ++round) {
    const uint64_t a = uint64_t{0xD2511F53} * words[0];
    const uint64_t b = uint64_t{0xCD9E8D57} * words[2];
    words = {high(b) ^ words[1] ^ (low(seed) + round * 0x9E3779B9U), low(b),
             high(a) ^ words[3] ^ (high(seed) + round * 0xBB67AE85U), low(a)};
  }
  return words;
}

// One byte a step, from eight 16-bit draws. Bytes from `drawn` on are padding.
struct DrawBits {
  static constexpr std::string_view kName = "dropout::DrawBits";
  static constexpr uint32_t kDraws = 1 << 16;

  int64_t count = 0;
  int64_t drawn = 0;
  uint64_t seed = 0;
  uint64_t offset = 0;
  uint32_t keep_below = 0;
  uint8_t* mask = nullptr;

  ANYNPU_HOST_DEVICE void operator()(int64_t i) const {
    const std::array<uint32_t, 4> words = philox(seed, offset, i);
    uint32_t byte = 0;
    for (int bit = 0; bit < 8; ++bit) {
      const uint32_t draw = (words[bit / 2] >> (bit % 2 * 16)) % kDraws;
      byte |= uint32_t{draw < keep_below} << bit;
    }
    mask[i] = i < drawn ? static_cast<uint8_t>(byte) : 0;
  }
};

struct ReadBits {
  static constexpr std::string_view kName = "dropout::ReadBits";

  int64_t count = 0;
  const uint8_t* mask = nullptr;
  int64_t first = 0;
  int64_t matrix_step = 0;
  int64_t row_step = 0;
  int64_t rows = 0;
  int64_t columns = 0;
  float kept = 0;
  float* factors = nullptr;

  ANYNPU_HOST_DEVICE void operator()(int64_t i) const {
    const int64_t row = i / columns;
    const int64_t bit = first + row / rows * matrix_step + row % rows * row_step + i % columns;
    factors[i] = kept * static_cast<float>((mask[bit / 8] >> (bit % 8)) & 1);
  }
};

}  // namespace anynpu::ops::dropout
