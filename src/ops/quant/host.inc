// The inner loops of host.cpp.

// Rounds and saturates. NaN, as from a row of zeros, gives 0.
inline void store_quantized(int8_t* to, Floats values, float largest, int64_t count) {
  constexpr float kRounder = 0x1.8p23F;  // Floats of this size are whole numbers.
  const Floats bound = Floats{} + largest;
  // NOLINTNEXTLINE(misc-redundant-expression): false for NaN.
  values = values == values ? values : Floats{};
  values = values < bound ? values : bound;
  values = values > -bound ? values : -bound;
  uint16_t halves[kLanes];
  store_narrowed(halves, Words(values + kRounder) & 0xFF);
  int8_t bytes[kLanes];
  for (int lane = 0; lane < kLanes; ++lane) bytes[lane] = static_cast<int8_t>(halves[lane]);
  std::memcpy(to, bytes, count);
}

template <class T, class W>
void quantize_rows(const DynamicQuant& quant, int64_t begin, int64_t end) {
  const int64_t width = quant.width;
  const float largest = quant.largest;
  for (int64_t row = begin; row < end; ++row) {
    const T* x = static_cast<const T*>(quant.x) + row * width;
    const W* smooth = static_cast<const W*>(quant.smooth.data) + quant.group_of(row) * width;
    const auto value = [=](int64_t i, int64_t count) {
      return smooth != nullptr ? load(x + i, count) * load(smooth + i, count) : load(x + i, count);
    };

    // As bits, sizes keep their order and NaN is the largest.
    Words peaks = {};
    for_each_vector(width, [&](int64_t i, int64_t count) {
      const Words sizes = Words(value(i, count)) & 0x7FFFFFFF;
      peaks = sizes > peaks ? sizes : peaks;
    });
    uint32_t peak = 0;
    for (int lane = 0; lane < kLanes; ++lane) peak = peaks[lane] > peak ? peaks[lane] : peak;

    const float scale = bit_cast<float>(peak) / largest;
    int8_t* y = quant.y + row * width;
    quant.scale[row] = scale;
    for_each_vector(width, [=](int64_t i, int64_t count) {
      store_quantized(y + i, value(i, count) / scale, largest, count);
    });
  }
}
