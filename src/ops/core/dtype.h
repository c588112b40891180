#pragma once

#include <cstdint>
#include <iosfwd>

#include "runtime/export.h"

namespace anynpu::ops {

// The numbers are those of aclDataType.
enum class DType : int8_t {
  kUndefined = -1,
  kFloat32 = 0,
  kFloat16 = 1,
  kInt8 = 2,
  kInt32 = 3,
  kUInt8 = 4,
  kInt16 = 6,
  kUInt16 = 7,
  kUInt32 = 8,
  kInt64 = 9,
  kUInt64 = 10,
  kFloat64 = 11,
  kBool = 12,
  kComplex64 = 16,
  kComplex128 = 17,
  kBFloat16 = 27,
  kInt4 = 29,  // Only names a packing: no tensor has it.
  kComplex32 = 33,
  kHiFloat8 = 34,
  kFloat8E5M2 = 35,
  kFloat8E4M3 = 36,
  kFloat8E8M0 = 37,  // A power of two: the scale of a microscaling (MX) block.
  // An element of a tensor is a byte with two of these, the first in its low bits.
  kFloat4E2M1 = 40,
  kFloat4E1M2 = 41,
};

// Bytes per element; 0 for a number that is not listed above.
constexpr int64_t size_of(DType dtype) {
  using enum DType;
  switch (dtype) {
    case kBool:
    case kInt8:
    case kUInt8:
    case kHiFloat8:
    case kFloat8E5M2:
    case kFloat8E4M3:
    case kFloat8E8M0:
    case kFloat4E2M1:
    case kFloat4E1M2: return 1;
    case kInt16:
    case kUInt16:
    case kFloat16:
    case kBFloat16: return 2;
    case kInt32:
    case kUInt32:
    case kFloat32:
    case kComplex32: return 4;
    case kInt64:
    case kUInt64:
    case kFloat64:
    case kComplex64: return 8;
    case kComplex128: return 16;
    default: return 0;
  }
}

ANYNPU_API std::ostream& operator<<(std::ostream& out, DType dtype);

}  // namespace anynpu::ops
