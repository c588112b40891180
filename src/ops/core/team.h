#pragma once

#include <cstdint>

namespace anynpu::ops {

// A team is the threads that work on one row: one on the host, a warp on the GPU (team.cuh). Code
// that takes the team as a template parameter serves both engines. Every member makes every call,
// gets the same result, and afterwards sees what the others wrote during it.
struct SoloTeam {
  template <class Step>
  void for_each(int64_t count, const Step& step) const {
    for (int64_t i = 0; i < count; ++i) step(i);
  }

  template <class Step>
  void once(const Step& step) const {
    step();
  }

  template <class T, class Values>
  T max(int64_t count, T least, const Values& value) const {
    for (int64_t i = 0; i < count; ++i) {
      const T next = value(i);
      least = least < next ? next : least;
    }
    return least;
  }

  // In double, as one long chain of float additions is less exact than the GPU's tree.
  template <class Values>
  float sum(int64_t count, const Values& value) const {
    double total = 0;
    for (int64_t i = 0; i < count; ++i) total += value(i);
    return static_cast<float>(total);
  }
};

}  // namespace anynpu::ops
