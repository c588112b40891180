// The running softmax that the attention kernels share.

#include "ops/simd/product.inc"

inline constexpr float kHidden = -std::numeric_limits<float>::infinity();

// For x <= 0; results below 2^-125 are 0. The polynomial is that of Cephes' exp2f.
inline Floats exp2_of_negative(Floats x) {
  constexpr float kRounder = 0x1.8p23F;  // Adding it leaves the nearest integer in the low bits.
  const Floats shifted = x + kRounder;
  const Floats fraction = x - (shifted - kRounder);
  Floats power = splat(1.5353362e-4F);
  for (const float term :
       {1.3398874e-3F, 9.6184374e-3F, 5.5503325e-2F, 2.4022648e-1F, 6.9314720e-1F, 1.0F}) {
    power = multiply_add(power, fraction, splat(term));
  }
  return x < -125 ? Floats{} : power * Floats((Words(shifted) + 127) << 23);
}

// Turns a strip's scores, which are yet to be multiplied by a positive `scale`, into weights. Each
// lane is a row. Updates the rows' maximum and sum, and gives the factors for earlier weights.
template <int kVectors>
void softmax_of_strip(float* scores, int64_t keys, float scale, float* maxima, float* sums,
                      Floats* factors) {
  constexpr int64_t kWidth = kVectors * kLanes;
  scale *= std::numbers::log2e_v<float>;
  for (int i = 0; i < kVectors; ++i, scores += kLanes, maxima += kLanes, sums += kLanes) {
    const Floats old = load(maxima);
    Floats max = old;
    for (int64_t key = 0; key < keys; ++key) {
      const Floats score = load(scores + key * kWidth);
      max = score > max ? score : max;
    }
    const Floats base = max == kHidden ? Floats{} : max;
    Floats sum{};
    for (int64_t key = 0; key < keys; ++key) {
      const Floats weight = exp2_of_negative((load(scores + key * kWidth) - base) * scale);
      store(scores + key * kWidth, weight);
      sum += weight;
    }
    factors[i] = exp2_of_negative((old - base) * scale);
    store(maxima, max);
    store(sums, multiply_add(load(sums), factors[i], sum));
  }
}
