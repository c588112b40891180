// The inner loop of host.cpp.

// exp(x) = 2^n * exp(r), with r within ln(2) / 2 of zero, where a short series is exact enough.
inline Floats exponential(Floats x) {
  constexpr float kRounder = 0x1.8p23F;  // Floats of this size are whole numbers.
  constexpr float kLn2High = 0x1.63p-1F;
  constexpr auto kLn2Low = static_cast<float>(std::numbers::ln2 - kLn2High);
  x = x < -87.F ? Floats{} - 87.F : x;
  x = x > 89.F ? Floats{} + 89.F : x;  // From here on, 2^n is infinite.
  const Floats shifted = x * std::numbers::log2e_v<float> + kRounder;
  const Floats n = shifted - kRounder;
  const Floats r = (x - n * kLn2High) - n * kLn2Low;
  const Floats square = r * r;
  const Floats low = 1.F / 2 + r * (1.F / 6);
  const Floats high = 1.F / 24 + r * (1.F / 120) + square * (1.F / 720);
  return (1.F + (r + square * (low + square * high))) * Floats((Words(shifted) + 127) << 23);
}

inline Floats sigmoid(Floats x) { return 1.F / (1.F + exponential(-x)); }

// Takes the columns from `first` up to `first + length` of a row.
template <class T>
void swiglu_columns(const SwiGlu& glu, int64_t row, int64_t first, int64_t length) {
  const int64_t width = glu.width;
  const T* x = static_cast<const T*>(glu.x) + 2 * row * width + first;
  if (glu.dy == nullptr) {
    T* y = static_cast<T*>(glu.out) + row * width + first;
    return for_each_vector(length, [=](int64_t i, int64_t count) {
      const Floats a = load(x + i, count);
      store(y + i, a * sigmoid(a) * load(x + width + i, count), count);
    });
  }
  const T* dy = static_cast<const T*>(glu.dy) + row * width + first;
  T* dx = static_cast<T*>(glu.out) + 2 * row * width + first;
  for_each_vector(length, [=](int64_t i, int64_t count) {
    const Floats a = load(x + i, count);
    const Floats gate = sigmoid(a);
    const Floats gated = load(dy + i, count) * gate;
    store(dx + i, gated * load(x + width + i, count) * (1.F + a * (1.F - gate)), count);
    store(dx + width + i, gated * a, count);
  });
}
