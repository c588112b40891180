#pragma once

#include <algorithm>
#include <cstdint>

#include "ops/matmul/quantized.h"
#include "ops/simd/buffer.h"

// Every product is taken in float32, which sums kExactTerms products of int8 without rounding.
namespace anynpu::ops::quantized {

inline constexpr int64_t kExactTerms = 1024;
inline constexpr int64_t kJobColumns = 128;
inline constexpr int64_t kStripMultiple = 192;  // Whole strips on every SIMD target.

enum class Method : uint8_t {
  kAlongOutputs,  // For few rows: adds multiples of the weight's rows.
  kAlongInputs,   // For few rows and a transposed weight: dot products.
  kByTiles,       // Each lane is a row of x, and the weight is expanded a tile at a time.
};

struct HostPlan {
  explicit HostPlan(const QuantizedMatmul& product)
      : run(product.dtype == DType::kInt8 ? kExactTerms : product.weight.run),
        runs((product.inputs + run - 1) / run),
        width(simd::padded(product.inputs)) {
    constexpr int kFewRows = 24;
    const bool whole_vectors = runs == 1 || simd::padded(run) == run;
    if (product.rows > kFewRows || (product.weight.transposed && !whole_vectors)) return;
    method = product.weight.transposed ? Method::kAlongInputs : Method::kAlongOutputs;
  }

  Method method = Method::kByTiles;
  int64_t run, runs;  // Of the inputs that are summed before a scale applies.
  int64_t width;      // Of a row of x, with padding.

  // x as float32, in the method's order; and for few rows the sum of each run, as [rows, runs].
  float* x = nullptr;
  float* run_sums = nullptr;
};

struct HostJob {
  int64_t first_row, rows;
  int64_t first_column, columns;
};

}  // namespace anynpu::ops::quantized
