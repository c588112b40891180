// The inner loops of host.cpp.

// Rounds and saturates. NaN, as from a row of zeros, gives 0. The low byte of each word is the
// result.
inline Words quantize(Floats values, float largest) {
  constexpr float kRounder = 0x1.8p23F;  // Floats of this size are whole numbers.
  const Floats bound = Floats{} + largest;
  // NOLINTNEXTLINE(misc-redundant-expression): false for NaN.
  values = values == values ? values : Floats{};
  values = values < bound ? values : bound;
  values = values > -bound ? values : -bound;
  return Words(values + kRounder);
}

// Quantises the row that `value(column, count)` gives, and returns its scale.
template <class Values>
[[gnu::flatten]] float quantize_row(const Values& value, int64_t width, float largest, int8_t* y) {
  // As bits, sizes keep their order and NaN is the largest.
  Words peaks = {};
  for_each_vector(width, [&](int64_t i, int64_t count) {
    const Words sizes = Words(value(i, count)) & 0x7FFFFFFFU;
    peaks = sizes > peaks ? sizes : peaks;
  });
  uint32_t peak = 0;
  for (int lane = 0; lane < kLanes; ++lane) peak = peaks[lane] > peak ? peaks[lane] : peak;
  const float scale = bit_cast<float>(peak) / largest;

  // Narrowing a whole stretch is a loop that compilers vectorise well on every target.
  constexpr int64_t kStretch = 256;
  uint32_t words[kStretch];
  for (int64_t start = 0; start < width; start += kStretch) {
    const int64_t length = std::min(kStretch, width - start);
    for_each_vector(length, [&](int64_t i, int64_t count) {
      const Words rounded = quantize(value(start + i, count) / scale, largest);
      std::memcpy(words + i, &rounded, sizeof(rounded));
    });
    for (int64_t i = 0; i < length; ++i) y[start + i] = static_cast<int8_t>(words[i]);
  }
  return scale;
}

template <class T, class W>
void quantize_rows(const DynamicQuant& quant, int64_t begin, int64_t end) {
  const int64_t width = quant.width;
  for (int64_t row = begin; row < end; ++row) {
    const T* x = static_cast<const T*>(quant.x) + row * width;
    const W* smooth = static_cast<const W*>(quant.smooth.data) + quant.group_of(row) * width;
    const auto plain = [=](int64_t i, int64_t count) { return load(x + i, count); };
    const auto smoothed = [=](int64_t i, int64_t count) {
      return load(x + i, count) * load(smooth + i, count);
    };
    int8_t* y = quant.y + row * width;
    quant.scale[row] = quant.smooth ? quantize_row(smoothed, width, quant.largest, y)
                                    : quantize_row(plain, width, quant.largest, y);
  }
}
