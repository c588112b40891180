#pragma once

#include <cstdint>
#include <string_view>

#include "ops/core/dispatch.h"
#include "ops/moe/kernels/slots.h"
#include "ops/moe/kernels/sort.h"

// The kernels that move rows between token order and expert order. Each reads a token's rows once.
namespace anynpu::ops::moe {

// out[row] = tokens[token] for each live slot, bit for bit. The other rows are zero. Which token
// a row gets if several slots name it is unspecified.
struct Spread {
  static constexpr std::string_view kName = "moe::Spread";

  Slots slots;
  int64_t row_bytes = 0;
  const void* tokens = nullptr;
  void* out = nullptr;
  int64_t out_rows = 0;  // At least slots.rows.
};

// Sort, then Spread by its `dst`, which reaches every row.
struct Permute {
  static constexpr std::string_view kName = "moe::Permute";

  Sort sort;
  Spread spread;
  ValueCopy probs;  // From slots to rows.
};

// Adds values[experts[slot]] to a slot's row. An expert that is out of range adds nothing.
struct ExpertBias {
  const void* values = nullptr;
  const int32_t* experts = nullptr;
  int64_t count = 0;

  // -1 for none.
  ANYNPU_HOST_DEVICE int32_t row(int64_t slot) const {
    return count > 0 && experts[slot] >= 0 && experts[slot] < count ? experts[slot] : -1;
  }
};

// out[token] = residuals + the sum of weight * (rows[row] + bias) over the token's live slots.
// Each step is rounded to float32, in slot order, so the engines agree to the bit.
struct Combine {
  static constexpr std::string_view kName = "moe::Combine";

  Slots slots;
  DType dtype = DType::kFloat32;
  int64_t width = 0;
  const void* rows = nullptr;
  void* out = nullptr;
  FloatArray weights;  // By slot; 1 if absent.
  bool skip_zero_weights = false;
  ExpertBias bias;
  const void* residuals[2] = {};
  ValueCopy probs;  // From rows to slots; zero for a slot that is not live.
};

// The gradient of a weighted Combine. For each live slot, out[row] = weight * tokens[token] and
// dots[slot] = tokens[token] . (rows[row] + bias). The other rows and dots are zero.
struct SpreadDot {
  static constexpr std::string_view kName = "moe::SpreadDot";

  Slots slots;
  DType dtype = DType::kFloat32;
  int64_t width = 0;
  const void* tokens = nullptr;
  const void* rows = nullptr;
  FloatArray weights;
  ExpertBias bias;
  void* out = nullptr;
  int64_t out_rows = 0;
  FloatArray dots;
};

void run_on_host(const Spread& spread);
void run_on_host(const Permute& permute);
void run_on_host(const Combine& combine);
void run_on_host(const SpreadDot& spread);

}  // namespace anynpu::ops::moe
