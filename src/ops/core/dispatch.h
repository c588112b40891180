#pragma once

#include <cstdint>

#include "ops/core/dtype.h"
#include "ops/core/half.h"

// From a dtype that an operator has checked to its C++ type.
namespace anynpu::ops {

// Calls `body.operator()<T>()`, as in `dispatch_float(dtype, [&]<class T> { ... })`.
template <class Body>
decltype(auto) dispatch_float(DType dtype, const Body& body) {
  switch (dtype) {
    case DType::kFloat16: return body.template operator()<Float16>();
    case DType::kBFloat16: return body.template operator()<BFloat16>();
    default: return body.template operator()<float>();
  }
}

// Calls `body.operator()<T, W>()`, for values and weights that are of their dtype or float32.
template <class Body>
void dispatch_weighted(DType values, DType weights, const Body& body) {
  dispatch_float(values, [&]<class T> {
    if (weights == values) return body.template operator()<T, T>();
    body.template operator()<T, float>();
  });
}

// An array whose dtype is looked up at each access. This suits side tensors (weights, ids), which
// are read too seldom to be worth a template parameter. A null array is an absent one.
struct FloatArray {
  void* data = nullptr;
  DType dtype = DType::kFloat32;

  ANYNPU_HOST_DEVICE explicit operator bool() const { return data != nullptr; }

  ANYNPU_HOST_DEVICE float operator[](int64_t i) const {
    if (dtype == DType::kFloat32) return static_cast<const float*>(data)[i];
    if (dtype == DType::kFloat16) return static_cast<float>(static_cast<const Float16*>(data)[i]);
    return static_cast<float>(static_cast<const BFloat16*>(data)[i]);
  }

  ANYNPU_HOST_DEVICE void set(int64_t i, float value) const {
    if (dtype == DType::kFloat32) {
      static_cast<float*>(data)[i] = value;
    } else if (dtype == DType::kFloat16) {
      static_cast<Float16*>(data)[i] = Float16(value);
    } else {
      static_cast<BFloat16*>(data)[i] = BFloat16(value);
    }
  }
};

// Likewise for int32 or int64.
struct IntArray {
  void* data = nullptr;
  DType dtype = DType::kInt32;

  ANYNPU_HOST_DEVICE explicit operator bool() const { return data != nullptr; }

  ANYNPU_HOST_DEVICE int64_t operator[](int64_t i) const {
    if (dtype == DType::kInt32) return static_cast<const int32_t*>(data)[i];
    return static_cast<const int64_t*>(data)[i];
  }

  ANYNPU_HOST_DEVICE void set(int64_t i, int64_t value) const {
    if (dtype == DType::kInt32) {
      static_cast<int32_t*>(data)[i] = static_cast<int32_t>(value);
    } else {
      static_cast<int64_t*>(data)[i] = value;
    }
  }
};

}  // namespace anynpu::ops
