#pragma once

#include <cstdint>
#include <limits>
#include <type_traits>

#include "ops/core/dtype.h"
#include "ops/core/half.h"

// Converting one element, on either engine. It is first widened, exactly, to one of four types, so
// that no code is made for each pair of the sixteen dtypes.
namespace anynpu::ops::convert {

// A bool in memory may hold any byte.
struct Bool {
  uint8_t byte;
};

template <class T>
struct Complex {
  using Part = T;
  T real, imag;
};

template <class T>
concept IsComplex = requires { typename T::Part; };

// Calls `body.operator()<T>()` for the element type T of a dtype that cast() takes.
template <class Body>
ANYNPU_HOST_DEVICE void dispatch_element(DType dtype, const Body& body) {
  switch (dtype) {
    case DType::kBool: return body.template operator()<Bool>();
    case DType::kInt8: return body.template operator()<int8_t>();
    case DType::kUInt8: return body.template operator()<uint8_t>();
    case DType::kInt16: return body.template operator()<int16_t>();
    case DType::kUInt16: return body.template operator()<uint16_t>();
    case DType::kInt32: return body.template operator()<int32_t>();
    case DType::kUInt32: return body.template operator()<uint32_t>();
    case DType::kInt64: return body.template operator()<int64_t>();
    case DType::kUInt64: return body.template operator()<uint64_t>();
    case DType::kFloat16: return body.template operator()<Float16>();
    case DType::kBFloat16: return body.template operator()<BFloat16>();
    case DType::kFloat32: return body.template operator()<float>();
    case DType::kFloat64: return body.template operator()<double>();
    case DType::kComplex32: return body.template operator()<Complex<Float16>>();
    case DType::kComplex64: return body.template operator()<Complex<float>>();
    default: return body.template operator()<Complex<double>>();
  }
}

// Likewise for the type that widen() gives.
template <class Body>
void dispatch_wide(DType dtype, const Body& body) {
  switch (dtype) {
    case DType::kFloat16:
    case DType::kBFloat16:
    case DType::kFloat32: return body.template operator()<float>();
    case DType::kFloat64:
    case DType::kComplex32:
    case DType::kComplex64:
    case DType::kComplex128: return body.template operator()<Complex<double>>();
    case DType::kUInt64: return body.template operator()<uint64_t>();
    default: return body.template operator()<int64_t>();
  }
}

template <class T>
ANYNPU_HOST_DEVICE auto widen(T value) {
  if constexpr (std::is_same_v<T, Bool>) {
    return static_cast<int64_t>(value.byte != 0);
  } else if constexpr (std::is_same_v<T, uint64_t> || std::is_same_v<T, Complex<double>>) {
    return value;
  } else if constexpr (std::is_integral_v<T>) {
    return static_cast<int64_t>(value);
  } else if constexpr (std::is_same_v<T, double>) {
    return Complex<double>{value, 0};
  } else if constexpr (IsComplex<T>) {
    return Complex<double>{static_cast<float>(value.real), static_cast<float>(value.imag)};
  } else {
    return static_cast<float>(value);
  }
}

template <class T, class Wide>
inline constexpr bool kWidensTo = std::is_same_v<decltype(widen(T())), Wide>;

// Towards zero, saturating. NaN gives 0.
template <class Int, class Real>
ANYNPU_HOST_DEVICE Int truncate(Real value) {
  constexpr Int kMin = std::numeric_limits<Int>::min();
  constexpr Int kMax = std::numeric_limits<Int>::max();
  if (value >= static_cast<Real>(kMax)) return kMax;
  if (value > static_cast<Real>(kMin)) return static_cast<Int>(value);
  return value < 0 ? kMin : 0;
}

// As in PyTorch, integers wrap and the 16-bit floats are reached through float32.
template <class T, class Wide>
ANYNPU_HOST_DEVICE T narrow(Wide value) {
  if constexpr (IsComplex<T> && IsComplex<Wide>) {
    return {narrow<typename T::Part>(value.real), narrow<typename T::Part>(value.imag)};
  } else if constexpr (IsComplex<T>) {
    return {narrow<typename T::Part>(value), narrow<typename T::Part>(0.0F)};
  } else if constexpr (std::is_same_v<T, Bool> && IsComplex<Wide>) {
    return {value.real != 0 || value.imag != 0};
  } else if constexpr (std::is_same_v<T, Bool>) {
    return {value != 0};
  } else if constexpr (IsComplex<Wide>) {
    return narrow<T>(value.real);
  } else if constexpr (std::is_integral_v<T> && std::is_floating_point_v<Wide>) {
    return static_cast<T>(truncate<std::conditional_t<sizeof(T) < 4, int32_t, T>>(value));
  } else if constexpr (std::is_arithmetic_v<T>) {
    return static_cast<T>(value);
  } else {
    return T(static_cast<float>(value));
  }
}

}  // namespace anynpu::ops::convert
