#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

namespace anynpu {

// Blocks up to this size are in the small pool.
inline constexpr size_t kSmallBlockBytes = 1 << 20;

struct Counter {
  int64_t current = 0;
  int64_t peak = 0;
  int64_t allocated = 0;  // The sum of all increases.
  int64_t freed = 0;

  void add(int64_t amount) {
    current += amount;
    peak = std::max(peak, current);
    allocated += amount;
  }
  void remove(int64_t amount) {
    current -= amount;
    freed += amount;
  }
  void reset_peak() { peak = current; }
  void reset_accumulated() { allocated = freed = 0; }
};

// A count and a byte total, each for all blocks, the small pool and the large pool.
struct Usage {
  static constexpr size_t kAll = 0, kSmall = 1, kLarge = 2;

  std::array<Counter, 3> count;
  std::array<Counter, 3> bytes;

  void add(bool small, size_t size) { change<&Counter::add>(small, size); }
  void remove(bool small, size_t size) { change<&Counter::remove>(small, size); }
  uint64_t total_bytes() const { return bytes[kAll].current; }

  void reset(void (Counter::*reset_counter)()) {
    for (Counter& counter : count) (counter.*reset_counter)();
    for (Counter& counter : bytes) (counter.*reset_counter)();
  }

 private:
  template <void (Counter::*kChange)(int64_t)>
  void change(bool small, size_t size) {
    for (const size_t pool : {kAll, small ? kSmall : kLarge}) {
      (count[pool].*kChange)(1);
      (bytes[pool].*kChange)(static_cast<int64_t>(size));
    }
  }
};

}  // namespace anynpu
