#pragma once

#include <cstdint>

#include "ops/core/call.h"

// What surrounds the products of a whole layer of experts. Its rows are the slots, sorted by
// expert.
namespace anynpu::ops::moe {

// Each is [slots] but `ends`, which is [experts] or absent.
struct SortedRows {
  Tensor places;  // int32: the row of each slot.
  Tensor tokens;  // int32: the token of each row.
  Tensor probs;   // float32: the weight of each row.
  Tensor ends;    // int32: where each expert's rows end.
};

// From [tokens, topk] ids and probs. With `ends`, an id that names no expert is reported.
ANYNPU_API void sort_rows(Call& call, const Tensor& ids, const Tensor& probs,
                          const SortedRows& sorted);

// out[token] = the sum of its rows, times `probs` if they are present.
ANYNPU_API void sum_rows(Call& call, const Tensor& rows, const Tensor& places, const Tensor& probs,
                         const Tensor& out);

// out[slot] = the sum of its row's column in `parts`, which is float32 [count, rows].
ANYNPU_API void sum_parts(Call& call, const Tensor& parts, const Tensor& places, const Tensor& out);

}  // namespace anynpu::ops::moe
