// The step of a matrix product whose left side is only broadcast, so that it may lie in any order.
// The right side and the result are strips: lines of a few vectors, one after another.

// Four times as many sums fit in the registers, beside their operands.
inline constexpr int kStripVectors = kLanes == 16 ? 4 : kLanes == 8 ? 3 : 2;
inline constexpr int64_t kStripRows = kStripVectors * kLanes;

inline Floats splat(float value) { return value - Floats{}; }

// For each of kLines lines, out[line] = factors * out[line] + the sum over k < depth of
// left[line * line_step + k * depth_step] * right[k]. Without factors, `out` is not read.
template <int kLines, int kVectors>
[[gnu::always_inline]] inline void multiply_strip(const float* left, int64_t line_step,
                                                  int64_t depth_step, const float* right,
                                                  int64_t depth, const Floats* factors,
                                                  float* out) {
  Floats sums[kLines * kVectors];
#pragma GCC unroll 16
  for (int i = 0; i < kLines * kVectors; ++i) {
    sums[i] = factors == nullptr ? Floats{} : load(out + i * kLanes) * factors[i % kVectors];
  }
  for (int64_t k = 0; k < depth; ++k, left += depth_step, right += kVectors * kLanes) {
#pragma GCC unroll 16
    for (int i = 0; i < kLines * kVectors; ++i) {
      sums[i] = multiply_add(splat(left[i / kVectors * line_step]),
                             load(right + i % kVectors * kLanes), sums[i]);
    }
  }
#pragma GCC unroll 16
  for (int i = 0; i < kLines * kVectors; ++i) store(out + i * kLanes, sums[i]);
}
