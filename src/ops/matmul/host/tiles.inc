// With many rows, x is transposed into strips, and the weight's values are broadcast from a tile
// that lies as the weight does.

inline constexpr int64_t kTileDepth = 256;
static_assert(kTileDepth <= quantized::kExactTerms && quantized::kStripMultiple % kStripRows == 0);

// Calls `step.operator()<kVectors>(first, rows)` for each strip of the rows from `begin`, which is
// a multiple of kStripRows, to `end`.
template <class Step>
void for_each_strip(int64_t begin, int64_t end, const Step& step) {
  for (; end - begin > kStripRows - kLanes; begin += kStripRows)
    step.template operator()<kStripVectors>(begin, std::min(kStripRows, end - begin));
  for (; begin < end; begin += kLanes) step.template operator()<1>(begin, std::min(kLanes, end - begin));
}

inline void stage_strips(const QuantizedMatmul& product, const HostPlan& plan, int64_t begin,
                         int64_t end) {
  for_each_strip(begin, end, [&]<int kVectors>(int64_t first, int64_t rows) {
    constexpr int64_t kWidth = kVectors * kLanes;
    for (int64_t k = 0; k < product.inputs; k += kPair) {
      const int64_t depth = std::min(kPair, product.inputs - k);
      float* strip = plan.x + first * plan.width + k * kWidth;
      if (rows < kWidth) std::fill_n(strip, depth * kWidth, 0.0F);
      for (int64_t row = 0; row < rows; ++row) {
        float line[padded(kPair)];
        widen(product.dtype, static_cast<const char*>(product.x) + (first + row) * product.x_stride,
              k, depth, line);
        for (int64_t i = 0; i < depth; ++i) strip[i * kWidth + row] = line[i];
      }
    }
  });
}

// The weight's values for the job's columns and `depth` inputs from `k` on, in lines of `step`.
template <int kBits>
void expand_tile(const QuantizedMatmul& product, const HostJob& job, RunParameters& parameters,
                 int64_t k, int64_t depth, float* tile, int64_t step) {
  const IntegerWeight& weight = product.weight;
  const bool scaled = product.dtype != DType::kInt8;
  const int64_t ahead = k + 2 * kTileDepth > product.inputs ? 0
                        : weight.transposed                 ? kTileDepth * kBits / 8
                                                            : kTileDepth * weight.stride;
  const auto codes = [&](int64_t line, int64_t index, int64_t count) {
    const int8_t* from = codes_at<kBits>(weight, line, index);
    __builtin_prefetch(from + ahead, 0, 2);
    return in_order<kBits>(load_codes<kBits>(from, count));
  };
  if (!weight.transposed) {
    for (int64_t line = 0; line < depth; ++line, tile += step) {
      if (scaled) parameters.select((k + line) / weight.run);
      for (int64_t i = 0; i < job.columns; i += kPair) {
        const Pair values = codes(k + line, job.first_column + i, job.columns - i);
        const Pair scales = load_pair(parameters.scales() + i);
        const Pair offsets = load_pair(parameters.offsets() + i);
        store_pair(tile + i,
                   {(values[0] + offsets[0]) * scales[0], (values[1] + offsets[1]) * scales[1]});
      }
    }
    return;
  }
  for (int64_t line = 0; line < job.columns; ++line) {
    for (int64_t i = 0; i < depth; i += kPair)
      store_pair(tile + line * step + i, codes(job.first_column + line, k + i, depth - i));
  }
  for (int64_t first = 0, size = 0; scaled && first < depth; first += size) {
    parameters.select((k + first) / weight.run);
    size = std::min(depth - first, weight.run - (k + first) % weight.run);
    for (int64_t line = 0; line < job.columns; ++line) {
      const float scale = parameters.scales()[line], offset = parameters.offsets()[line];
      float* values = tile + line * step + first;
      for_each_vector(size, [&](int64_t i, int64_t count) {
        store(values + i, (load(values + i, count) + offset) * scale, count);
      });
    }
  }
}

inline void multiply_by_tiles(const QuantizedMatmul& product, const HostPlan& plan,
                              const HostJob& job) {
  // Lines of the tile are a cache line longer than they need be, and so do not share a set.
  constexpr int64_t kSpare = kCacheLine / sizeof(float);
  const bool transposed = product.weight.transposed, exact = product.dtype == DType::kInt8;
  const int64_t width = padded(job.columns), step = (transposed ? kTileDepth : width) + kSpare;
  const int64_t end = job.first_row + job.rows;
  const int64_t tile_size = step * (transposed ? width : kTileDepth);
  const Buffer<> tile(tile_size), totals((job.rows + kLanes) * width);
  if (job.columns < width) std::fill_n(tile.at(0), tile_size, 0.0F);
  std::fill_n(totals.at(0), (job.rows + kLanes) * width, 0.0F);
  RunParameters parameters(product, job);

  for (int64_t k = 0; k < product.inputs; k += kTileDepth) {
    const int64_t depth = std::min(kTileDepth, product.inputs - k);
    (product.weight.bits == 4 ? expand_tile<4> : expand_tile<8>)(product, job, parameters, k, depth,
                                                                 tile.at(0), step);
    for_each_strip(job.first_row, end, [&]<int kVectors>(int64_t first, int64_t /*rows*/) {
      constexpr int kLines = kVectors == 1 ? 8 : 4;
      constexpr int64_t kWidth = kVectors * kLanes;
      const float* x = plan.x + first * plan.width + k * kWidth;
      for (int64_t column = 0; column < job.columns; column += kLines) {
        alignas(kCacheLine) float sums[kLines * kWidth];
        if (transposed) {
          multiply_strip<kLines, kVectors>(tile.at(column * step), kTileDepth + kSpare, 1, x, depth,
                                           nullptr, sums);
        } else {
          multiply_strip<kLines, kVectors>(tile.at(column), 1, step, x, depth, nullptr, sums);
        }
        float* total = totals.at((first - job.first_row) * width + column * kWidth);
        for (int64_t i = 0; i < kLines * kWidth; i += kLanes)
          add_to_total(total + i, load(sums + i), exact);
      }
    });
  }
  for_each_strip(job.first_row, end, [&]<int kVectors>(int64_t first, int64_t rows) {
    write_totals(product, {first, rows, job.first_column, job.columns},
                 totals.at((first - job.first_row) * width), 1, kVectors * kLanes);
  });
}

// `first` counts from the kernel's first column.
inline void expand_columns(const ExpandColumns& expand, int64_t first, int64_t columns) {
  const QuantizedMatmul& product = expand.product;
  const HostJob job{.first_column = expand.first + first, .columns = columns};
  const bool transposed = product.weight.transposed;
  const int64_t step = transposed ? kTileDepth : padded(columns);
  const Buffer<> tile(kTileDepth * padded(columns));
  RunParameters parameters(product, job);
  for (int64_t k = 0; k < product.inputs; k += kTileDepth) {
    const int64_t depth = std::min(kTileDepth, product.inputs - k);
    (product.weight.bits == 4 ? expand_tile<4> : expand_tile<8>)(product, job, parameters, k, depth,
                                                                 tile.at(0), step);
    dispatch_float(product.dtype, [&]<class T> {
      for (int64_t line = 0; line < (transposed ? columns : depth); ++line) {
        T* out = static_cast<T*>(expand.out) + (transposed ? (first + line) * product.inputs + k
                                                           : (k + line) * expand.count + first);
        for_each_vector(transposed ? depth : columns, [&](int64_t i, int64_t count) {
          store(out + i, load(tile.at(line * step + i)), count);
        });
      }
    });
  }
}
