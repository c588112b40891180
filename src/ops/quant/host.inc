// The inner loops of host.cpp.

// Columns whose factors and codes are buffered at a time.
inline constexpr int64_t kStretch = kOuterBlock;

inline Floats bounded(Floats values, float largest) {
  const Floats bound = Floats{} + largest;
  // NOLINTNEXTLINE(misc-redundant-expression): false for NaN.
  values = values == values ? values : Floats{};
  values = values < bound ? values : bound;
  return values > -bound ? values : -bound;
}

inline Words larger(Words a, Words b) { return a > b ? a : b; }
// As bits, sizes keep their order and NaN is the largest.
inline Words sizes_of(Floats values) { return Words(values) & 0x7FFFFFFFU; }

inline float largest_lane(Words sizes) {
  uint32_t lanes[kLanes];
  std::memcpy(lanes, &sizes, sizeof(sizes));
  uint32_t peak = 0;
#pragma GCC unroll 1  // As a loop, it is vectorised.
  for (const uint32_t lane : lanes) peak = lane > peak ? lane : peak;
  return bit_cast<float>(peak);
}

// codec.h explains the addend.
inline Words encode_minifloats(const Codec& codec, Floats values) {
  const auto size = Floats(sizes_of(values) | codec.tie_bit());
  const Words exponent = larger(Words(size) >> 23, Words{} + codec.least_exponent);
  const auto addend =
      Floats((exponent << 23) + (exponent << codec.fraction_bits) + codec.addend_base());
  const Floats sum = size + addend;
  const Words sign = Words(values) >> 31;
  Words codes = Words(sum) & 0x7FU;
  if (codec.rounding == Rounding::kDown) {
    const Floats rounded = sum - addend;
    codes += sign != 0 ? -Words(rounded < size) : Words(rounded > size);
  }
  return codes | sign << (codec.bits - 1);
}

// Encodes what `value(column, count)` gives for up to kStretch columns.
template <class Values>
[[gnu::flatten]] inline void encode_stretch(const Codec codec, const Values& value, int64_t length,
                                            uint8_t* y) {
  // Narrowing a whole stretch is a loop that compilers vectorise well on every target.
  uint32_t words[kStretch];
  const auto fill = [&](const auto& encode) {
    for_each_vector(length, [&](int64_t i, int64_t count) {
      const Words codes = encode(bounded(value(i, count), codec.largest));
      std::memcpy(words + i, &codes, sizeof(codes));
    });
  };
  if (codec.is_minifloat()) {
    fill([&](Floats values) { return encode_minifloats(codec, values); });
  } else if (codec.dtype == DType::kHiFloat8) {
    fill([&](Floats values) { return Words(values) >> hifloat8::kKeyShift; });
    for (int64_t i = 0; i < length; ++i) y[i] = hifloat8::kOnHost.codes[words[i]];
    return;
  } else {
    fill([&](Floats values) { return Words(values + 0x1.8p23F); });  // Such floats are whole.
  }
  if (codec.bits == 8) {
    for (int64_t i = 0; i < length; ++i) y[i] = static_cast<uint8_t>(words[i]);
  } else {
    for (int64_t i = 0; i < length / 2; ++i) {
      y[i] = static_cast<uint8_t>(words[2 * i] | words[2 * i + 1] << 4);
    }
  }
}

// Quantises the row that `value(column, count)` gives, and returns its scale.
template <class Values>
[[gnu::flatten]] float quantize_row(const DynamicQuant& quant, const Values& value, uint8_t* y) {
  Words peaks = {};
  for_each_vector(quant.width, [&](int64_t i, int64_t count) {
    peaks = larger(peaks, sizes_of(value(i, count)));
  });
  const float scale = largest_lane(peaks) / quant.target;
  for (int64_t start = 0; start < quant.width; start += kStretch) {
    encode_stretch(
        quant.codec, [&](int64_t i, int64_t count) { return value(start + i, count) / scale; },
        std::min(kStretch, quant.width - start), y + start);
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
    uint8_t* y = quant.y + row * width;
    quant.scale[row] = quant.smooth ? quantize_row(quant, smoothed, y) : quantize_row(quant, plain, y);
  }
}

inline void spread(const EncodeRows::Numbers& numbers, float otherwise, int64_t width, float* to) {
  if (numbers.stride == 0) {
    std::fill_n(to, width, numbers.at(0, otherwise));
  } else if (numbers.dtype == DType::kInt32 || size_of(numbers.dtype) == 1) {
    for (int64_t i = 0; i < width; ++i) to[i] = numbers.at(i, otherwise);
  } else {
    dispatch_float(numbers.dtype, [&]<class T> {
      for_each_vector(width, [&](int64_t i, int64_t count) {
        store(to + i, load(static_cast<const T*>(numbers.data) + i, count));
      });
    });
  }
}

// The values that are to be scaled.
template <class T>
[[gnu::flatten]] void load_row(const EncodeRows& encode, int64_t row, float* values) {
  const int64_t width = encode.width, first = row * width;
  const auto at = [](const void* data, int64_t i) { return static_cast<const T*>(data) + i; };
  const float squares = sum_vectors(width, [&](int64_t i, int64_t count) {
    Floats sum = load(at(encode.x, first + i), count);
    if (encode.residual != nullptr) {
      sum += load(at(encode.residual, first + i), count);
      store(static_cast<T*>(encode.sum) + first + i, sum, count);
    }
    store(values + i, sum);
    return sum * sum;
  });
  if (encode.gamma == nullptr) return;
  const double mean = squares / static_cast<float>(width) + encode.epsilon;
  const auto rstd = static_cast<float>(1 / std::sqrt(mean));
  for_each_vector(width, [&](int64_t i, int64_t count) {
    const Floats normal = load(values + i) * rstd * load(at(encode.gamma, i), count);
    store(values + i, encode.beta == nullptr ? normal : normal + load(at(encode.beta, i), count));
  });
}

// `scales` is followed by the offsets. Both are padded.
inline void encode_row(const EncodeRows& encode, const EncodeRows::Result& result, int64_t row,
                       const float* values, const float* scales, float* scaled) {
  const int64_t width = encode.width;
  const float* offsets = scales + padded(width);
  const float most = result.row_scales != nullptr ? INFINITY : encode.codec.largest;
  for_each_vector(width, [&](int64_t i, int64_t /*count*/) {
    const Floats value = load(values + i), scale = load(scales + i);
    const Floats moved = (encode.divides ? value / scale : value * scale) + load(offsets + i);
    store(scaled + i, moved > most ? Floats{} + most : moved);
  });
  uint8_t* y = result.y + row * width;
  if (result.row_scales != nullptr) {
    return quantize_rows<float, float>({.width = width,
                                        .x = scaled,
                                        .codec = encode.codec,
                                        .target = encode.codec.largest,
                                        .y = y,
                                        .scale = result.row_scales + row},
                                       0, 1);
  }
  for (int64_t start = 0; start < width; start += kStretch) {
    encode_stretch(
        encode.widened_codec(), [&](int64_t i, int64_t /*count*/) { return load(scaled + start + i); },
        std::min(kStretch, width - start), y + start);
  }
}

template <class T>
void encode_rows(const EncodeRows& encode, int64_t begin, int64_t end) {
  const int64_t width = encode.width, line = padded(width);
  const Buffer<> values(line), scaled(line), parameters(4 * line);
  std::fill_n(parameters.at(0), 4 * line, 1.F);
  for (int64_t i = 0; i < 2; ++i) {
    if (encode.results[i].y == nullptr || encode.results[i].is_zeros) continue;
    spread(encode.results[i].scale, 1, width, parameters.at(2 * i * line));
    spread(encode.results[i].offset, -0.F, width, parameters.at((2 * i + 1) * line));
  }
  for (int64_t row = begin; row < end; ++row) {
    load_row<T>(encode, row, values.at(0));
    for (int64_t i = 0; i < 2; ++i) {
      const EncodeRows::Result& result = encode.results[i];
      if (result.is_zeros) {
        std::fill_n(result.y + row * width, width, 0);
      } else if (result.y != nullptr) {
        encode_row(encode, result, row, values.at(0), parameters.at(2 * i * line), scaled.at(0));
      }
    }
  }
}

template <class T>
inline float peak_of(const T* x, int64_t rows, int64_t pitch, int64_t width) {
  Words peaks = {};
  for (int64_t row = 0; row < rows; ++row) {
    for_each_vector(width, [&](int64_t i, int64_t count) {
      peaks = larger(peaks, sizes_of(load(x + row * pitch + i, count)));
    });
  }
  return largest_lane(peaks);
}

// The blocks of a strip from `first` up to `end`: at most kStretch columns, or else one block.
template <class T>
[[gnu::flatten]] void quantize_blocks(const BlockQuant quant, const Blocks::Strip strip,
                                      int64_t first, int64_t end) {
  const int64_t pitch = quant.blocks.columns, width = quant.blocks.width;
  const int64_t column = std::min(first * width, pitch);
  const int64_t length = std::min(end * width, pitch) - column;
  const int64_t element = strip.rows > 0 ? strip.first_row * pitch + column : 0;
  const T* x = static_cast<const T*>(quant.x) + element;

  T rescaled[kStretch];
  if (quant.outer_scales != nullptr) {
    const float scale = peak_of(x, 1, pitch, length) / quant.target;
    quant.outer_scales[strip.index * quant.outer_across() + column / kOuterBlock] = scale;
    for_each_vector(length, [&](int64_t i, int64_t count) {
      store(rescaled + i, bounded(load(x + i, count) / scale, INFINITY));
    });
    x = rescaled;
  }

  float factors[kStretch + kLanes];
  if (width == 1) {
    std::fill_n(factors, kStretch, 0.F);
    for (int64_t row = 0; row < strip.rows; ++row) {
      for_each_vector(length, [&](int64_t i, int64_t count) {
        const Words sizes = sizes_of(load(x + row * pitch + i, count));
        store(factors + i, Floats(larger(load_words(factors + i), sizes)));
      });
    }
    for (int64_t i = 0; i < length; ++i) factors[i] = quant.settle(strip, first + i, factors[i]);
  } else {
    for (int64_t block = first, start = 0; block < end; ++block, start += width) {
      const int64_t own = quant.scale == BlockQuant::Scale::kGiven ? 0 : length - start;
      const float peak = own > 0 ? peak_of(x + start, strip.rows, pitch, std::min(own, width)) : 0;
      const Floats factor = Floats{} + quant.settle(strip, block, peak);
      for (int64_t i = 0; i < std::min(width, kStretch); i += kLanes) {
        store(factors + start + i, factor);
      }
    }
  }

  const bool multiplies = quant.scale == BlockQuant::Scale::kMx;
  for (int64_t row = 0; row < strip.rows; ++row) {
    for (int64_t start = 0; start < length; start += kStretch) {
      const int64_t offset = row * pitch + start;
      const auto value = [&](int64_t i, int64_t count) {
        const Floats values = load(x + offset + i, count), by = load(factors + i);
        return multiplies ? values * by : values / by;
      };
      encode_stretch(quant.codec, value, std::min(kStretch, length - start),
                     quant.y + quant.codec.byte_of(element + offset));
    }
  }
}
