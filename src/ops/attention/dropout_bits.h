#pragma once

#include <array>
#include <cmath>
#include <cstdint>

#include "runtime/export.h"

namespace anynpu::ops::dropout {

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

// A little-endian stream of bits, in which 1 keeps an element. They are read from a mask, or else
// drawn where they are needed, the same on both engines.
struct Bits {
  static constexpr uint32_t kDraws = 1 << 16;

  static uint32_t threshold_for(double keep_prob) {
    return static_cast<uint32_t>(std::lround(keep_prob * kDraws));
  }

  const uint8_t* mask = nullptr;
  int64_t mask_bytes = 0;

  uint64_t seed = 0;
  uint64_t offset = 0;
  const uint64_t* state = nullptr;  // If it is given, the two are there, on the device.
  uint32_t keep_below = 0;

  // Of the mask, whose last byte stands for any after it.
  ANYNPU_HOST_DEVICE uint32_t read(int64_t byte) const {
    return mask[byte < mask_bytes ? byte : mask_bytes - 1];
  }

  // From eight 16-bit draws.
  ANYNPU_HOST_DEVICE uint32_t draw(int64_t byte) const {
    const std::array<uint32_t, 4> words =
        philox(state != nullptr ? state[0] : seed, state != nullptr ? state[1] : offset, byte);
    uint32_t bits = 0;
    for (int bit = 0; bit < 8; ++bit) {
      bits |= uint32_t{(words[bit / 2] >> (bit % 2 * 16)) % kDraws < keep_below} << bit;
    }
    return bits;
  }
};

}  // namespace anynpu::ops::dropout
