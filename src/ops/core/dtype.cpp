#include "ops/core/dtype.h"

#include <ostream>

namespace anynpu::ops {

std::ostream& operator<<(std::ostream& out, DType dtype) {
  using enum DType;
  switch (dtype) {
    case kUndefined: return out << "undefined";
    case kFloat32: return out << "float32";
    case kFloat16: return out << "float16";
    case kInt8: return out << "int8";
    case kInt32: return out << "int32";
    case kUInt8: return out << "uint8";
    case kInt16: return out << "int16";
    case kUInt16: return out << "uint16";
    case kUInt32: return out << "uint32";
    case kInt64: return out << "int64";
    case kUInt64: return out << "uint64";
    case kFloat64: return out << "float64";
    case kBool: return out << "bool";
    case kComplex64: return out << "complex64";
    case kComplex128: return out << "complex128";
    case kBFloat16: return out << "bfloat16";
    case kInt4: return out << "int4";
    case kComplex32: return out << "complex32";
    case kHiFloat8: return out << "hifloat8";
    case kFloat8E5M2: return out << "float8_e5m2";
    case kFloat8E4M3: return out << "float8_e4m3fn";
    case kFloat8E8M0: return out << "float8_e8m0fnu";
    case kFloat4E2M1: return out << "float4_e2m1fn_x2";
    case kFloat4E1M2: return out << "float4_e1m2fn_x2";
  }
  return out << "dtype number " << static_cast<int>(dtype);
}

}  // namespace anynpu::ops
