#pragma once

#include <array>
#include <cmath>
#include <numbers>
#include <string_view>

#include "ops/core/for_each.h"
#include "runtime/export.h"

namespace anynpu::ops::detection {

using ops::run_on_host;

// A number, and its derivative by one coordinate. So one formula serves both passes.
struct Dual {
  float value = 0;
  float slope = 0;
};

ANYNPU_HOST_DEVICE inline Dual operator+(Dual a, Dual b) {
  return {a.value + b.value, a.slope + b.slope};
}
ANYNPU_HOST_DEVICE inline Dual operator-(Dual a, Dual b) {
  return {a.value - b.value, a.slope - b.slope};
}
ANYNPU_HOST_DEVICE inline Dual operator*(Dual a, Dual b) {
  return {a.value * b.value, a.slope * b.value + a.value * b.slope};
}
ANYNPU_HOST_DEVICE inline Dual operator/(Dual a, Dual b) {
  const float ratio = a.value / b.value;
  return {ratio, (a.slope - ratio * b.slope) / b.value};
}
// The one that `first` prefers. A tie shares the derivative, as in PyTorch.
ANYNPU_HOST_DEVICE inline Dual either(bool first, Dual a, Dual b) {
  if (a.value == b.value) return {a.value, (a.slope + b.slope) / 2};
  return first ? a : b;
}
ANYNPU_HOST_DEVICE inline Dual lesser(Dual a, Dual b) { return either(a.value < b.value, a, b); }
ANYNPU_HOST_DEVICE inline Dual greater(Dual a, Dual b) { return either(a.value > b.value, a, b); }
// atan(a / b).
ANYNPU_HOST_DEVICE inline Dual angle_of(Dual a, Dual b) {
  return {atanf(a.value / b.value),
          (a.slope * b.value - a.value * b.slope) / (a.value * a.value + b.value * b.value)};
}

// Generalized IoU (Rezatofighi et al., arXiv 1902.09630), and distance and complete IoU (Zheng et
// al., arXiv 1911.08287), or their gradient for one of the two sets of boxes.
struct Similarity {
  static constexpr std::string_view kName = "detection::Similarity";
  enum class Kind : uint8_t { kGeneralized, kDistance, kComplete };
  using Box = std::array<Dual, 4>;

  int64_t count = 0;  // Of y.
  Kind kind = Kind::kGeneralized;
  bool centred = false;  // A box is its centre and size, rather than two corners.
  bool crossed = false;  // Each truth meets each box, rather than its own.
  bool over_truth = false;
  std::array<const float*, 2> sets{};  // Boxes and truths: [4, size] each.
  std::array<int64_t, 2> sizes{};
  const float* grad = nullptr;  // If given, y is the gradient of `sets[side]`.
  int side = 0;
  float* y = nullptr;

  ANYNPU_HOST_DEVICE void operator()(int64_t i) const {
    if (grad == nullptr) {
      y[i] = measure(read(0, i % sizes[0], -1), read(1, crossed ? i / sizes[0] : i, -1)).value;
      return;
    }
    const int64_t own = i % sizes[side], end = crossed ? sizes[1 - side] : own + 1;
    const Box moved = read(side, own, i / sizes[side]);
    y[i] = 0;
    for (int64_t other = crossed ? 0 : own; other < end; ++other) {
      const Box fixed = read(1 - side, other, -1);
      const int64_t pair = side == 0 ? other * sizes[0] + own : own * sizes[0] + other;
      y[i] += grad[crossed ? pair : own] *
              (side == 0 ? measure(moved, fixed) : measure(fixed, moved)).slope;
    }
  }

  // The corners, with their derivatives by that coordinate.
  ANYNPU_HOST_DEVICE Box read(int set, int64_t index, int64_t coordinate) const {
    Box box;
    for (int k = 0; k < 4; ++k)
      box[k] = {sets[set][k * sizes[set] + index], k == coordinate ? 1.F : 0};
    if (!centred) return box;
    const Dual half_width = box[2] * Dual{0.5}, half_height = box[3] * Dual{0.5};
    return {box[0] - half_width, box[1] - half_height, box[0] + half_width, box[1] + half_height};
  }

  ANYNPU_HOST_DEVICE Dual measure(const Box& a, const Box& b) const {
    const Dual tiny{1e-9F};
    Dual shared{1}, hull{1}, diagonal = tiny, distance;
    for (int axis = 0; axis < 2; ++axis) {
      const Dual common = lesser(a[axis + 2], b[axis + 2]) - greater(a[axis], b[axis]);
      const Dual span = greater(a[axis + 2], b[axis + 2]) - lesser(a[axis], b[axis]);
      const Dual apart = (b[axis] - a[axis] + b[axis + 2] - a[axis + 2]) * Dual{0.5};
      shared = shared * (common.value < 0 ? Dual() : common);
      hull = hull * span;
      diagonal = diagonal + span * span;
      distance = distance + apart * apart;
    }
    const Dual truth = (b[2] - b[0]) * (b[3] - b[1]);
    const Dual both = (a[2] - a[0]) * (a[3] - a[1]) + truth - shared;
    const Dual iou = shared / ((over_truth ? truth : both) + tiny);
    if (kind == Kind::kGeneralized) return iou - (hull - both) / (hull + tiny);
    if (kind == Kind::kDistance) return iou - distance / diagonal;

    constexpr float kScale = 4 / (std::numbers::pi_v<float> * std::numbers::pi_v<float>);
    const Dual turn =
        angle_of(b[2] - b[0], b[3] - b[1] + tiny) - angle_of(a[2] - a[0], a[3] - a[1] + tiny);
    const Dual aspect = Dual{kScale} * turn * turn;
    // As in the paper's training, this weight is a constant to the gradient.
    const Dual weight{aspect.value == 0 ? 0 : aspect.value / (1 - iou.value + aspect.value)};
    return iou - distance / diagonal - weight * aspect;
  }
};

}  // namespace anynpu::ops::detection
