#include "ops/moe/kernels/rows.h"

#include <algorithm>
#include <cstring>
#include <optional>
#include <span>
#include <type_traits>
#include <vector>

#include "ops/core/grain.h"
#include "runtime/host/parallel.h"

#define ANYNPU_SIMD_SOURCE "ops/moe/host/rows.inc"
#include "ops/simd/each_target.h"

namespace anynpu::ops::moe {
namespace {

// Calls `work(begin, end)` on ranges of tokens.
void split_tokens(const Slots& slots, int64_t row_bytes, const RangeWork& work) {
  parallel_for(slots.tokens, grain((slots.topk + 1) * row_bytes), work);
}

// Gives each row of `out` to one slot, so that no two threads write it. Zeroes the rows left over.
std::vector<int32_t> assign_rows(const Slots& slots, void* out, int64_t out_rows,
                                 int64_t row_bytes) {
  std::vector<int32_t> owners(out_rows, -1);
  for (int64_t token = 0; token < slots.tokens; ++token) {
    for (int64_t slot = slots.first(token), end = slots.first(token + 1); slot < end; ++slot) {
      if (const int32_t row = slots.row(token, slot); row >= 0)
        owners[row] = static_cast<int32_t>(slot);
    }
  }
  if (std::ranges::find(owners, -1) == owners.end()) return owners;
  parallel_for(out_rows, grain(row_bytes), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      if (owners[row] < 0) std::memset(static_cast<char*>(out) + row * row_bytes, 0, row_bytes);
    }
  });
  return owners;
}

void spread_rows(const Spread& spread, std::span<const int32_t> owners) {
  split_tokens(spread.slots, spread.row_bytes, [&](int64_t begin, int64_t end) {
    ANYNPU_SIMD_SELECT(spread_tokens)(spread, owners, begin, end);
  });
}

}  // namespace

void run_on_host(const Spread& spread) {
  if (spread.row_bytes == 0) return;
  spread_rows(spread, assign_rows(spread.slots, spread.out, spread.out_rows, spread.row_bytes));
}

void run_on_host(const Permute& permute) {
  run_on_host(permute.sort);
  if (permute.spread.row_bytes > 0) spread_rows(permute.spread, {});
  if (!permute.probs) return;
  for (int64_t slot = 0; slot < permute.sort.count; ++slot) {
    const int32_t row = permute.spread.slots.row_at(permute.sort.dst[slot]);
    if (row >= 0) permute.probs(row, slot);
  }
}

void run_on_host(const Combine& combine) {
  dispatch_float(combine.dtype, [&]<class T> {
    split_tokens(combine.slots, combine.width * size_of(combine.dtype),
                 [&](int64_t begin, int64_t end) {
                   ANYNPU_SIMD_SELECT(combine_tokens<T>)(combine, begin, end);
                 });
  });
}

void run_on_host(const SpreadDot& spread) {
  const int64_t row_bytes = spread.width * size_of(spread.dtype);
  std::vector<int32_t> owners;
  if (row_bytes > 0) owners = assign_rows(spread.slots, spread.out, spread.out_rows, row_bytes);
  dispatch_float(spread.dtype, [&]<class T> {
    split_tokens(spread.slots, row_bytes, [&](int64_t begin, int64_t end) {
      ANYNPU_SIMD_SELECT(spread_dot_tokens<T>)(spread, owners, begin, end);
    });
  });
}

}  // namespace anynpu::ops::moe
