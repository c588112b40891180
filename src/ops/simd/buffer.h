#pragma once

#include <cstdint>
#include <new>

namespace anynpu::ops::simd {

// Uninitialised memory for a host kernel, in which no vector straddles two cache lines.
template <class T = float>
class Buffer {
 public:
  explicit Buffer(int64_t count) : data_(new (kAlignment) T[count]) {}
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  ~Buffer() { ::operator delete[](data_, kAlignment); }

  T* at(int64_t index) const { return data_ + index; }

 private:
  static constexpr std::align_val_t kAlignment{64};
  T* data_;
};

// A whole number of any target's pairs of vectors.
constexpr int64_t padded(int64_t count) { return (count + 31) / 32 * 32; }

}  // namespace anynpu::ops::simd
