#pragma once

#include <cstdint>

#include "ops/core/call.h"
#include "ops/moe/kernels/slots.h"

namespace anynpu::ops::moe {

// The sizes of a routing-map call. Dropless, each token has topk() rows; padded, each expert has
// capacity() rows.
struct MapLayout {
  Size tokens = 0;
  Size experts = 0;
  Size rows = 0;

  Size topk() const { return tokens == 0 ? Size(0) : rows / tokens; }
  Size capacity() const { return experts == 0 ? Size(0) : rows / experts; }
  Shape dense() const { return {tokens, experts}; }
};

// Brings both modes to one form: slots, each with its cell in a dense [tokens, experts] tensor.
struct MapRouting {
  enum class Order : uint8_t { kSlots, kRows };

  // From the map. These write `sorted_indices`, and find the cells.
  static MapRouting choose_dropless(Call& call, const MapLayout& layout, const Tensor& map,
                                    const Tensor& sorted_indices);
  static MapRouting choose_padded(Call& call, const MapLayout& layout, const Tensor& map,
                                  const Tensor& sorted_indices);

  static MapRouting dropless(const Call& call, const MapLayout& layout, const Tensor& dst);
  // Sorts the rows by token. Each slot's row and token go to the last two arguments, if present.
  static MapRouting padded(Call& call, const MapLayout& layout, const Tensor& row_tokens,
                           Tensor slot_rows = {}, Tensor slot_tokens = {});
  // From (row, token) pairs in any order.
  static MapRouting padded_pairs(Call& call, const MapLayout& layout, const Tensor& rows,
                                 const Tensor& tokens);

  // Only the dropless mode reads `map`.
  void find_cells(Call& call, const Tensor& map);

  // Between a dense tensor and one value for each slot or row. What has no counterpart is zero.
  void gather(Call& call, const Tensor& dense, const Tensor& values, Order order) const;
  void scatter(Call& call, const Tensor& values, const Tensor& dense, Order order) const;

  MapLayout layout;
  Slots slots;
  Tensor slot_rows;    // slots.dst.
  Tensor slot_tokens;  // If padded.
  Tensor cells;
};

}  // namespace anynpu::ops::moe
