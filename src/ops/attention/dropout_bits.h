#pragma once

#include <array>
#include <cmath>
#include <cstdint>

#include "runtime/export.h"

namespace anynpu::ops::dropout {

using Words = std::array<uint32_t, 4>;

// The low half of the product, and the high one.
ANYNPU_HOST_DEVICE inline std::array<uint32_t, 2> wide_product(uint32_t a, uint32_t b) {
#ifdef __CUDA_ARCH__
  // Written in C++, it takes the compiler two instructions.
  uint32_t low, high;
  asm("{ .reg .b64 wide; mul.wide.u32 wide, %2, %3; mov.b64 {%0, %1}, wide; }"
      : "=r"(low), "=r"(high)
      : "r"(a), "r"(b));
  return {low, high};
#else
  return {a * b, static_cast<uint32_t>(uint64_t{a} * b >> 32)};
#endif
}

// Philox4x32-10, laid out as cuRAND does, so that draws at different offsets never meet. Several
// at once share the keys, and hide each other's latency.
template <size_t kCount>
ANYNPU_HOST_DEVICE std::array<Words, kCount> philox(
    uint64_t seed, uint64_t offset, const std::array<int64_t, kCount>& subsequences) {
  const auto low = [](uint64_t value) { return static_cast<uint32_t>(value); };
  const auto high = [](uint64_t value) { return static_cast<uint32_t>(value >> 32); };
  std::array<Words, kCount> all{};
  for (size_t i = 0; i < kCount; ++i) {
    all[i] = {low(offset / 4), high(offset / 4), low(subsequences[i]), high(subsequences[i])};
  }
  for (uint32_t round = 0; round < 10; ++round) {
    for (Words& words : all) {
      const auto a = wide_product(0xD2511F53, words[0]), b = wide_product(0xCD9E8D57, words[2]);
      words = {b[1] ^ words[1] ^ (low(seed) + round * 0x9E3779B9U), b[0],
               a[1] ^ words[3] ^ (high(seed) + round * 0xBB67AE85U), a[0]};
    }
  }
  return all;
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

  // Each from eight 16-bit draws.
  template <size_t kCount>
  ANYNPU_HOST_DEVICE std::array<uint32_t, kCount> draw(
      const std::array<int64_t, kCount>& bytes) const {
    const auto all =
        philox(state != nullptr ? state[0] : seed, state != nullptr ? state[1] : offset, bytes);
    std::array<uint32_t, kCount> drawn{};
    for (size_t i = 0; i < kCount; ++i) {
      uint32_t halves = 0;
      for (int word = 3; word >= 0; --word) halves = halves * 4 + kept_in(all[i][word]);
      drawn[i] = keep_below == kDraws ? 0xFF : (halves | halves >> 15) & 0xFF;
    }
    return drawn;
  }

  template <size_t kCount>
  ANYNPU_HOST_DEVICE std::array<uint32_t, kCount> at(
      const std::array<int64_t, kCount>& bytes) const {
    if (mask == nullptr) return draw(bytes);
    // The mask's last byte stands for any after it.
    std::array<uint32_t, kCount> read{};
    for (size_t i = 0; i < kCount; ++i)
      read[i] = mask[bytes[i] < mask_bytes ? bytes[i] : mask_bytes - 1];
    return read;
  }

  // 1 in each half of the word whose draw is below the threshold, if that fits 16 bits.
  ANYNPU_HOST_DEVICE uint32_t kept_in(uint32_t draws) const {
#ifdef __CUDA_ARCH__
    const uint32_t thresholds = keep_below * 0x10001;
    return __vminu2(thresholds - __vminu2(draws, thresholds), 0x10001);
#else
    return uint32_t{draws % kDraws < keep_below} | uint32_t{draws / kDraws < keep_below} << 16;
#endif
  }
};

}  // namespace anynpu::ops::dropout
