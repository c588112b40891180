#pragma once

#include <array>
#include <cmath>
#include <numbers>
#include <string_view>

#include "ops/core/for_each.h"
#include "runtime/export.h"
#include "runtime/status.h"

namespace anynpu::ops::detection {

using ops::run_on_host;

// Two opposite corners: x, y, x, y.
ANYNPU_HOST_DEVICE inline float upright_iou(const float* a, const float* b) {
  float shared = 1, area_a = 1, area_b = 1;
  for (int axis = 0; axis < 2; ++axis) {
    const float low = fmaxf(fminf(a[axis], a[axis + 2]), fminf(b[axis], b[axis + 2]));
    const float high = fminf(fmaxf(a[axis], a[axis + 2]), fmaxf(b[axis], b[axis + 2]));
    shared *= fmaxf(high - low, 0);
    area_a *= fabsf(a[axis + 2] - a[axis]);
    area_b *= fabsf(b[axis + 2] - b[axis]);
  }
  return shared > 0 ? shared / (area_a + area_b - shared) : 0;
}

// A convex polygon, cut by one line after another (Sutherland and Hodgman).
struct Polygon {
  using Point = std::array<float, 2>;
  // Four cuts leave eight corners. Rounding may make the polygon concave, and then there are more.
  static constexpr int kCapacity = 12;

  std::array<Point, kCapacity> corners{};
  int size = 0;

  ANYNPU_HOST_DEVICE void add(const Point& point) {
    if (size < kCapacity) corners[size++] = point;
  }

  // The part where `sign * point[axis] <= bound`.
  ANYNPU_HOST_DEVICE Polygon cut(int axis, float sign, float bound) const {
    Polygon kept;
    for (int i = 0; i < size; ++i) {
      const Point &from = corners[i], &to = corners[i + 1 < size ? i + 1 : 0];
      const float before = bound - sign * from[axis], after = bound - sign * to[axis];
      if (before >= 0) kept.add(from);
      if ((before >= 0) == (after >= 0)) continue;
      const float t = before / (before - after);
      kept.add({from[0] + t * (to[0] - from[0]), from[1] + t * (to[1] - from[1])});
    }
    return kept;
  }

  ANYNPU_HOST_DEVICE float area() const {
    const Point& origin = corners[0];
    float twice = 0;
    for (int i = 2; i < size; ++i) {
      const Point &p = corners[i - 1], &q = corners[i];
      twice += (p[0] - origin[0]) * (q[1] - origin[1]) - (q[0] - origin[0]) * (p[1] - origin[1]);
    }
    return fabsf(twice) / 2;
  }
};

// The area that two boxes share. Each is its centre, width and height, and the degrees by which it
// is turned from the x axis towards the y axis. The work is done in b's frame, where b is upright.
ANYNPU_HOST_DEVICE inline float rotated_overlap(const float* a, const float* b) {
  constexpr float kRadians = std::numbers::pi_v<float> / 180;
  const float dx = a[0] - b[0], dy = a[1] - b[1];
  const float reach = (fabsf(a[2]) + fabsf(a[3]) + fabsf(b[2]) + fabsf(b[3])) / 2;
  if (fabsf(dx) > reach || fabsf(dy) > reach || !(a[2] * a[3] > 0 && b[2] * b[3] > 0)) return 0;

  const float cos_b = cosf(b[4] * kRadians), sin_b = sinf(b[4] * kRadians);
  const float x = dx * cos_b + dy * sin_b, y = dy * cos_b - dx * sin_b;
  const float cos_a = cosf((a[4] - b[4]) * kRadians), sin_a = sinf((a[4] - b[4]) * kRadians);
  Polygon shared;
  for (int corner = 0; corner < 4; ++corner) {
    const float u = (corner < 2 ? a[2] : -a[2]) / 2, v = (corner % 3 == 0 ? a[3] : -a[3]) / 2;
    shared.add({x + u * cos_a - v * sin_a, y + u * sin_a + v * cos_a});
  }
  for (int side = 0; side < 4; ++side) {
    shared = shared.cut(side % 2, side < 2 ? 1 : -1, fabsf(b[2 + side % 2]) / 2);
  }
  return shared.area();
}

ANYNPU_HOST_DEVICE inline float rotated_iou(const float* a, const float* b) {
  const float shared = rotated_overlap(a, b);
  return shared > 0 ? shared / (a[2] * a[3] + b[2] * b[3] - shared) : 0;
}

struct RotatedOverlaps {
  static constexpr std::string_view kName = "detection::RotatedOverlaps";
  enum class Measure : uint8_t { kOverUnion, kArea };

  int64_t count = 0;  // batch * rows * columns
  int64_t rows = 0;
  int64_t columns = 0;
  Measure measure = Measure::kArea;
  const float* boxes = nullptr;    // [batch, rows, 5]
  const float* queries = nullptr;  // [batch, columns, 5]
  float* y = nullptr;

  ANYNPU_HOST_DEVICE void operator()(int64_t i) const {
    const float* a = boxes + i / columns * 5;
    const float* b = queries + (i / (rows * columns) * columns + i % columns) * 5;
    y[i] = measure == Measure::kOverUnion ? rotated_iou(a, b) : rotated_overlap(a, b);
  }
};

// Greedy non-maximum suppression, over groups of boxes in descending order of score. It takes a
// block of places at a time, in two launches: one settles the block, a step for each group; the
// other holds every later box against the block's survivors. So it needs no matrix of overlaps.
struct Suppress {
  static constexpr std::string_view kName = "detection::Suppress";
  static constexpr int64_t kBlock = 64;

  int64_t count = 0;
  bool settles = true;
  int64_t size = 0;  // Of a group.
  int64_t begin = 0;
  int64_t end = 0;
  int64_t width = 4;             // Or 5, for rotated boxes.
  const float* boxes = nullptr;  // [groups, size, width]
  const float* threshold = nullptr;
  bool* alive = nullptr;    // [groups, size]
  int64_t* room = nullptr;  // [groups]: how many more may survive.

  ANYNPU_HOST_DEVICE void operator()(int64_t i) const {
    if (!settles) {
      const int64_t group = i / (size - end);
      judge(group, end + i % (size - end), end);
      return;
    }
    for (int64_t place = begin; place < end; ++place) room[i] -= judge(i, place, place) ? 1 : 0;
  }

  // Whether a box outlives the block's survivors before `rivals_end`.
  ANYNPU_HOST_DEVICE bool judge(int64_t group, int64_t place, int64_t rivals_end) const {
    const int64_t first = group * size;
    const float* box = boxes + (first + place) * width;
    bool lives = alive[first + place] && room[group] > 0;
    for (int64_t rival = first + begin; lives && rival < first + rivals_end; ++rival) {
      if (!alive[rival]) continue;
      const float* other = boxes + rival * width;
      lives = !((width == 4 ? upright_iou(box, other) : rotated_iou(box, other)) > *threshold);
    }
    alive[first + place] = lives;
    return lives;
  }
};

// Reports a score that exceeds the one before it.
struct CheckDescending {
  static constexpr std::string_view kName = "detection::CheckDescending";

  int64_t count = 0;
  const float* scores = nullptr;
  Reporter report;

  ANYNPU_HOST_DEVICE void operator()(int64_t i) const {
    if (i > 0 && scores[i] > scores[i - 1]) report(i, count);
  }
};

}  // namespace anynpu::ops::detection
