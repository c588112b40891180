#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "ops/core/call.h"
#include "ops/core/half.h"

// Moving elements between contiguous and strided memory, bit for bit.
namespace anynpu::ops {

// In elements, one per axis.
using Strides = std::array<int64_t, Shape::kMaxRank>;

// Both take the address of the strided side's first element. The two sides must not overlap.
void pack(Call& call, void* strided, const Strides& strides, const Tensor& packed);
void unpack(Call& call, const Tensor& packed, void* strided, const Strides& strides);

// Copies `count` words of `word_bytes` each: 1, 2, 4, 8 or 16.
struct StridedCopy {
  static constexpr std::string_view kName = "strided_copy";

  struct Axis {
    int64_t size;
    int64_t stride;  // In words.
  };

  void* packed;
  void* strided;
  bool to_packed;
  int64_t word_bytes;
  int64_t count;
  int rank;                                // At least 1.
  std::array<Axis, Shape::kMaxRank> axes;  // The innermost comes first.

  // Where the packed side's word `index` lies on the strided side.
  ANYNPU_HOST_DEVICE int64_t offset_of(int64_t index) const {
    int64_t offset = 0;
    for (int axis = 0; axis < rank - 1; ++axis) {
      offset += index % axes[axis].size * axes[axis].stride;
      index /= axes[axis].size;
    }
    return offset + index * axes[rank - 1].stride;
  }
};

void run_on_host(const StridedCopy& copy);

struct alignas(16) WordPair {
  uint64_t low, high;
};

template <class Body>
void dispatch_word(int64_t bytes, const Body& body) {
  switch (bytes) {
    case 1: return body.template operator()<uint8_t>();
    case 2: return body.template operator()<uint16_t>();
    case 4: return body.template operator()<uint32_t>();
    case 8: return body.template operator()<uint64_t>();
    default: return body.template operator()<WordPair>();
  }
}

}  // namespace anynpu::ops
