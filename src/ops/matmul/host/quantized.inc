#include "ops/simd/lanes.inc"
#include "ops/simd/product.inc"

namespace products {

using quantized::HostJob;
using quantized::HostPlan;
using quantized::Method;

inline constexpr int64_t kPair = 2 * kLanes;

// kPair values of the weight. int4 comes as the even ones and the odd ones.
template <int kBits>
[[gnu::always_inline]] inline Pair load_codes(const int8_t* from) {
  if constexpr (kBits == 4) return load_int4(from);
  return {load_int8(from, kLanes), load_int8(from + kLanes, kLanes)};
}

// Only the first `count`, which may be all.
template <int kBits>
[[gnu::always_inline]] inline Pair load_codes(const int8_t* from, int64_t count) {
  if (count >= kPair) return load_codes<kBits>(from);
  int8_t some[kPair] = {};
  std::memcpy(some, from, (count * kBits + 7) / 8);
  return load_codes<kBits>(some);
}

template <int kBits>
[[gnu::always_inline]] inline Pair in_order(const Pair& codes) {
  return kBits == 4 ? zip(codes) : codes;
}

// Where value `index` of one of the weight's contiguous lines is.
template <int kBits>
inline const int8_t* codes_at(const IntegerWeight& weight, int64_t line, int64_t index) {
  return static_cast<const int8_t*>(weight.data) + line * weight.stride + index * kBits / 8;
}

// With zeros after them up to a whole pair. Null stands for zeros.
inline void widen(DType dtype, const void* from, int64_t first, int64_t size, float* to) {
  if (from == nullptr) size = 0;
  if (dtype == DType::kInt8) {
    for_each_vector(size, [&](int64_t i, int64_t count) {
      store(to + i, load_int8(static_cast<const int8_t*>(from) + first + i, count));
    });
  } else {
    dispatch_float(dtype, [&]<class T> {
      for_each_vector(size, [&](int64_t i, int64_t count) {
        store(to + i, load(static_cast<const T*>(from) + first + i, count));
      });
    });
  }
  std::fill(to + size, to + padded(size), 0.0F);
}

// The scales and offsets of a job's columns, for one run at a time.
class RunParameters {
 public:
  RunParameters(const QuantizedMatmul& product, const HostJob& job)
      : product_(product), job_(job), width_(padded(job.columns)), values_(2 * width_) {
    std::fill_n(values_.at(0), width_, 1.0F);
    std::fill_n(values_.at(width_), width_, 0.0F);
  }

  void select(int64_t run) {
    if (std::exchange(run_, run) == run) return;
    const int64_t first = run * product_.outputs + job_.first_column;
    widen(product_.dtype, product_.weight.scale, first, job_.columns, values_.at(0));
    widen(product_.dtype, product_.weight.offset, first, job_.columns, values_.at(width_));
  }

  const float* scales() const { return values_.at(0); }
  const float* offsets() const { return values_.at(width_); }

 private:
  const QuantizedMatmul& product_;
  const HostJob& job_;
  int64_t width_, run_ = -1;
  Buffer<> values_;
};

// Totals are floats or, for int8 inputs, the bits of int32.
[[gnu::always_inline]] inline void add_to_total(float* total, Floats sums, bool exact) {
  const Floats old = load(total);
  store(total, exact ? Floats(Words(old) + Words(__builtin_convertvector(sums, SignedWords)))
                     : old + sums);
}

inline void write_totals(const QuantizedMatmul& product, const HostJob& job, const float* totals,
                         int64_t row_step, int64_t column_step) {
  const SumsToResult result = product.result;
  const bool exact = product.dtype == DType::kInt8;
  for (int64_t row = 0; row < job.rows; ++row) {
    for (int64_t i = 0; i < job.columns; ++i) {
      const float* total = totals + row * row_step + i * column_step;
      const auto column = static_cast<int32_t>(job.first_column + i);
      if (exact) {
        result(job.first_row + row, column, bit_cast<int32_t>(*total), result.factors_of(column));
      } else {
        result(job.first_row + row, column, *total, result.factors_of(column));
      }
    }
  }
}

#include "ops/matmul/host/few_rows.inc"
#include "ops/matmul/host/tiles.inc"

// Fills in the plan's copy of these rows of x.
inline void stage(const QuantizedMatmul& product, const HostPlan& plan, int64_t begin, int64_t end) {
  if (plan.method == Method::kByTiles) return stage_strips(product, plan, begin, end);
  for (int64_t row = begin; row < end; ++row) {
    float* line = plan.x + row * plan.width;
    widen(product.dtype, static_cast<const char*>(product.x) + row * product.x_stride, 0,
          product.inputs, line);
    for (int64_t run = 0; product.weight.offset != nullptr && run < plan.runs; ++run) {
      const int64_t first = run * plan.run;
      plan.run_sums[row * plan.runs + run] =
          sum_vectors(std::min(plan.run, product.inputs - first),
                      [&](int64_t i, int64_t count) { return load(line + first + i, count); });
    }
    if (plan.method != Method::kAlongInputs || product.weight.bits != 4) continue;
    for (int64_t i = 0; i < plan.width; i += kPair) store_pair(line + i, unzip(load_pair(line + i)));
  }
}

inline void multiply(const QuantizedMatmul& product, const HostPlan& plan, const HostJob& job) {
  if (plan.method == Method::kByTiles) return multiply_by_tiles(product, plan, job);
  if (product.weight.bits == 4) return FewRows<4>(product, plan, job).multiply();
  FewRows<8>(product, plan, job).multiply();
}

}  // namespace products
