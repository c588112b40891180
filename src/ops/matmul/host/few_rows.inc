// With few rows the weight is converted in registers, and a run's scale and offset apply to its
// sums: scale * (x @ values + offset * sum(x)).

template <int kBits>
class FewRows {
 public:
  FewRows(const QuantizedMatmul& product, const HostPlan& plan, const HostJob& job)
      : product_(product),
        plan_(plan),
        job_(job),
        width_(padded(job.columns)),
        parameters_(product, job),
        sums_(job.rows * width_ * (product.weight.transposed ? plan.runs : 1)),
        totals_(job.rows * width_) {
    std::fill_n(totals_.at(0), job.rows * width_, 0.0F);
  }

  void multiply() {
    if (product_.weight.transposed) {
      along_inputs();
    } else {
      along_outputs();
    }
    write_totals(product_, job_, totals_.at(0), width_, 1);
  }

 private:
  static constexpr int kLines = 4;  // Of the weight, at once.
  static constexpr int kPairBytes = kPair * kBits / 8;
  static constexpr int kMostRows = kLanes == 16 ? 4 : 2;

  // Calls `step.operator()<kRows>(row)` for a few rows at a time.
  template <class Step>
  void for_rows(const Step& step) const {
    int64_t row = 0;
    for (; row + kMostRows <= job_.rows; row += kMostRows) step.template operator()<kMostRows>(row);
    for (; row < job_.rows; ++row) step.template operator()<1>(row);
  }

  // `sums` are [rows, columns].
  void add_run(int64_t run, const float* sums) {
    const bool exact = product_.dtype == DType::kInt8;
    if (!exact) parameters_.select(run);
    for (int64_t row = 0; row < job_.rows; ++row, sums += width_) {
      const float x_sum =
          product_.weight.offset != nullptr ? plan_.run_sums[row * plan_.runs + run] : 0;
      float* totals = totals_.at(row * width_);
      for (int64_t i = 0; i < width_; i += kLanes) {
        const Floats sum = load(sums + i) + load(parameters_.offsets() + i) * x_sum;
        add_to_total(totals + i, sum * load(parameters_.scales() + i), exact);
      }
    }
  }

  void along_outputs() {
    constexpr int kDepth = 2 * kLines;
    for (int64_t run = 0; run < plan_.runs; ++run) {
      std::fill_n(sums_.at(0), job_.rows * width_, 0.0F);
      const int64_t end = std::min<int64_t>((run + 1) * plan_.run, product_.inputs);
      int64_t k = run * plan_.run;
      for (; k + kDepth <= end; k += kDepth)
        for_rows([&]<int kRows>(int64_t row) { add_lines<kRows, kDepth>(row, k); });
      for (; k < end; ++k) {
        for (int64_t row = 0; row < job_.rows; ++row) add_lines<1, 1>(row, k);
      }
      for (int64_t i = 0; kBits == 4 && i < job_.rows * width_; i += kPair)
        store_pair(sums_.at(i), zip(load_pair(sums_.at(i))));
      add_run(run, sums_.at(0));
    }
  }

  template <int kRows, int kDepth>
  void add_lines(int64_t row, int64_t k) const {
    const int64_t stride = product_.weight.stride, width = width_, columns = job_.columns;
    const int64_t ahead = k + 2 * kDepth <= product_.inputs ? kDepth * stride : 0;
    const int8_t* codes = codes_at<kBits>(product_.weight, k, job_.first_column);
    float x[kRows][kDepth];
    for (int r = 0; r < kRows; ++r) std::copy_n(plan_.x + (row + r) * plan_.width + k, kDepth, x[r]);
    float* line = sums_.at(row * width);
    const auto step = [&](int64_t count) __attribute__((always_inline)) {
      Pair sums[kRows];
#pragma GCC unroll 4
      for (int r = 0; r < kRows; ++r) sums[r] = load_pair(line + r * width);
#pragma GCC unroll 8
      for (int i = 0; i < kDepth; ++i) {
        __builtin_prefetch(codes + i * stride + ahead, 0, 2);
        const Pair values = load_codes<kBits>(codes + i * stride, count);
#pragma GCC unroll 4
        for (int r = 0; r < kRows; ++r) {
          sums[r] = {multiply_add(splat(x[r][i]), values[0], sums[r][0]),
                     multiply_add(splat(x[r][i]), values[1], sums[r][1])};
        }
      }
#pragma GCC unroll 4
      for (int r = 0; r < kRows; ++r) store_pair(line + r * width, sums[r]);
    };
    for (int64_t i = 0; i < columns / kPair; ++i, codes += kPairBytes, line += kPair) step(kPair);
    if (columns % kPair != 0) step(columns % kPair);
  }

  void along_inputs() {
    if (job_.columns < width_) std::fill_n(sums_.at(0), plan_.runs * job_.rows * width_, 0.0F);
    for (int64_t column = 0; column < job_.columns; column += kLines)
      for_rows([&]<int kRows>(int64_t row) { dot_lines<kRows>(row, column); });
    for (int64_t run = 0; run < plan_.runs; ++run) add_run(run, sums_.at(run * job_.rows * width_));
  }

  // Leaves each run's sums of kLines columns. Those after the last repeat it.
  template <int kRows>
  void dot_lines(int64_t row, int64_t column) const {
    const int64_t inputs = product_.inputs, x_width = plan_.width;
    const int64_t first = job_.first_column + column;
    const int64_t ahead = first + 2 * kLines <= product_.outputs ? kLines * product_.weight.stride : 0;
    const int8_t* lines[kLines];
    for (int i = 0; i < kLines; ++i)
      lines[i] = codes_at<kBits>(product_.weight, std::min<int64_t>(first + i, product_.outputs - 1), 0);
    const float* x = plan_.x + row * x_width;
    int64_t k = 0, byte = 0;
    for (int64_t run = 0; run < plan_.runs; ++run) {
      // One row has a sum for each half of a pair, so that enough of them are independent.
      constexpr int kHalves = kRows == 1 ? 2 : 1;
      Floats sums[kRows][kHalves][kLines] = {};
      const auto step = [&](int64_t count) __attribute__((always_inline)) {
#pragma GCC unroll 4
        for (int i = 0; i < kLines; ++i) {
          __builtin_prefetch(lines[i] + byte + ahead, 0, 2);
          const Pair values = load_codes<kBits>(lines[i] + byte, count);
#pragma GCC unroll 8
          for (int j = 0; j < 2 * kRows; ++j) {
            Floats& sum = sums[j / 2][j % kHalves][i];
            sum = multiply_add(load(x + j / 2 * x_width + k + j % 2 * kLanes), values[j % 2], sum);
          }
        }
      };
      const int64_t end = std::min((run + 1) * plan_.run, inputs);
      for (; k + kPair <= end; k += kPair, byte += kPairBytes) step(kPair);
      if (k < end) step(end - k);
#pragma GCC unroll 4
      for (int r = 0; r < kRows; ++r) {
        Floats whole[kLines];
#pragma GCC unroll 4
        for (int i = 0; i < kLines; ++i)
          whole[i] = kHalves == 1 ? sums[r][0][i] : sums[r][0][i] + sums[r][kHalves - 1][i];
        Floats each = sum_each<kLines>(whole);
#pragma GCC unroll 2
        for (int64_t left = kLanes; left > kLines; left /= 2) {
          const Pair halves = unzip({each, each});
          each = halves[0] + halves[1];
        }
        std::memcpy(sums_.at((run * job_.rows + row + r) * width_ + column), &each,
                    kLines * sizeof(float));
      }
    }
  }

  const QuantizedMatmul& product_;
  const HostPlan& plan_;
  const HostJob& job_;
  int64_t width_;
  RunParameters parameters_;
  Buffer<> sums_, totals_;
};
