#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "ops/core/dispatch.h"
#include "runtime/status.h"

namespace anynpu::ops {

// A size, stride or index for each of the axes before the last.
using Outer = std::array<int64_t, 3>;

ANYNPU_HOST_DEVICE inline Outer unravel(int64_t index, const Outer& sizes) {
  const int64_t rest = index / sizes[2];
  const int64_t first = rest / sizes[1];
  return {first, rest - first * sizes[1], index - rest * sizes[2]};
}

// Contiguous rows, any distance apart. The stride of an axis that is broadcast is 0.
struct RotaryRows {
  void* data = nullptr;
  Outer strides{};

  ANYNPU_HOST_DEVICE int64_t offset(const Outer& at) const {
    return at[0] * strides[0] + at[1] * strides[1] + at[2] * strides[2];
  }

  template <class T>
  ANYNPU_HOST_DEVICE T* row(const Outer& at) const {
    return static_cast<T*>(data) + offset(at);
  }
};

// A row consists of groups of 2 * distance values, in which a pair is `distance` apart. `out` may
// be x itself.
struct Rotate {
  static constexpr std::string_view kName = "Rotate";

  Outer sizes{};
  int64_t width = 0;
  int64_t distance = 0;
  bool backward = false;  // Applies the transpose, which turns dy into dx.
  DType dtype = DType::kFloat32;
  RotaryRows x;
  RotaryRows cos;
  RotaryRows sin;
  RotaryRows out;
};

// The gradient of cos, or of sin if `distance` is not 0: the sum of dy * x, or of dy * R(x), over
// the axes along which it is broadcast. A step is one value of it.
struct AngleGrad {
  static constexpr std::string_view kName = "AngleGrad";

  int64_t count = 0;
  Outer sizes{};
  Outer repeats{};  // 1 for an axis that is not broadcast.
  int64_t width = 0;
  int64_t distance = 0;
  RotaryRows dy;
  RotaryRows x;
  FloatArray out;

  ANYNPU_HOST_DEVICE void operator()(int64_t index) const {
    const Outer own = unravel(index / width, sizes);
    const int64_t column = index % width;
    const bool first_of_pair = distance > 0 && column / distance % 2 == 0;
    const int64_t partner = first_of_pair ? column + distance : column - distance;
    const FloatArray dy_values{dy.data, out.dtype};
    const FloatArray x_values{x.data, out.dtype};
    double sum = 0;
    for (int64_t i = 0; i < repeats[0]; ++i) {
      for (int64_t j = 0; j < repeats[1]; ++j) {
        for (int64_t k = 0; k < repeats[2]; ++k) {
          const Outer at{own[0] + i, own[1] + j, own[2] + k};
          sum += dy_values[dy.offset(at) + column] * x_values[x.offset(at) + partner];
        }
      }
    }
    out.set(index, static_cast<float>(first_of_pair ? -sum : sum));
  }
};

// Rotates the first 2 * frequencies values of each head of a query and a key, by the row of a
// cache that the token's position names. A position outside the cache is reported, and counts as 0.
struct RotateByPosition {
  static constexpr std::string_view kName = "RotateByPosition";

  // [tokens, heads * head_size], with strides in elements. `out` may be x itself.
  struct Heads {
    const void* x = nullptr;
    void* out = nullptr;
    int64_t x_stride = 0, out_stride = 0;
    int64_t count = 0;
  };
  struct Angle {
    float cos, sin;
  };

  int64_t tokens = 0, head_size = 0, frequencies = 0;
  bool neighbours = false;  // Else a pair is `frequencies` apart.
  DType dtype = DType::kFloat32;
  std::array<Heads, 2> parts{};

  FloatArray cache;  // [cache_rows, 2, frequencies]
  int64_t cache_rows = 0;
  // [sections, tokens]. Each section has some frequencies: a range of them, or every third.
  IntArray positions;
  std::array<int64_t, 4> section_sizes{};
  bool interleaves_sections = false;
  Reporter report;

  ANYNPU_HOST_DEVICE Angle angle(int64_t token, int64_t frequency) const {
    int64_t section = 0;
    if (interleaves_sections) {
      section = frequency / 3 < section_sizes[frequency % 3] ? frequency % 3 : 0;
    } else {
      for (int64_t end = section_sizes[0]; end <= frequency;) end += section_sizes[++section];
    }
    int64_t row = positions[section * tokens + token];
    if (row < 0 || row >= cache_rows) {
      report(row, cache_rows);
      row = 0;
    }
    return {cache[2 * row * frequencies + frequency],
            cache[(2 * row + 1) * frequencies + frequency]};
  }
};

void run_on_host(const Rotate& rotate);
ANYNPU_API void run_on_host(const RotateByPosition& rotate);

}  // namespace anynpu::ops
