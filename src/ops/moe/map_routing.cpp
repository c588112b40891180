#include "ops/moe/map_routing.h"

#include "ops/moe/checks.h"
#include "ops/moe/kernels/map_indices.h"
#include "ops/moe/steps.h"

namespace anynpu::ops::moe {
namespace {

// Fills in `cells`, and returns the slots' experts.
int32_t* read_map(Call& call, const MapLayout& layout, const Tensor& map, Tensor& cells) {
  cells = scratch_tensor(call, DType::kInt64, layout.rows);
  auto* keys = call.scratch<int32_t>(layout.rows);
  call.launch(ReadMap{
      .count = layout.tokens,
      .map = map.as<uint8_t>(),
      .experts = layout.experts,
      .topk = layout.topk(),
      .keys = keys,
      .cells = cells.as<int64_t>(),
      .report = call.reporter("without drop_and_pad, routing_map must give no token more than the "
                              "{bound} experts that there are rows for, got {value}")});
  return keys;
}

}  // namespace

MapRouting MapRouting::choose_dropless(Call& call, const MapLayout& layout, const Tensor& map,
                                       const Tensor& sorted_indices) {
  MapRouting routing = dropless(call, layout, sorted_indices);
  auto* dst = sorted_indices.as<int32_t>();
  call.launch(with_scratch(
      call,
      {.keys = {read_map(call, layout, map, routing.cells)}, .count = layout.rows, .dst = dst}));
  call.launch(DropUnused{.count = layout.rows, .cells = routing.cells.as<int64_t>(), .dst = dst});
  return routing;
}

MapRouting MapRouting::choose_padded(Call& call, const MapLayout& layout, const Tensor& map,
                                     const Tensor& sorted_indices) {
  const int64_t count = map.numel();

  auto* keys = call.scratch<int32_t>(count);
  auto* sorted_cells = call.scratch<int32_t>(count);
  call.launch(
      CellKeys{.count = count, .map = map.as<uint8_t>(), .experts = layout.experts, .keys = keys});
  call.launch(with_scratch(call, {.keys = {keys}, .count = count, .src = sorted_cells}));
  call.launch(TakeCapacity{.count = layout.rows,
                           .sorted_cells = sorted_cells,
                           .tokens = layout.tokens,
                           .experts = layout.experts,
                           .capacity = layout.capacity(),
                           .row_tokens = sorted_indices.as<int32_t>()});
  MapRouting routing = padded(call, layout, sorted_indices);
  routing.find_cells(call, map);
  return routing;
}

MapRouting MapRouting::dropless(const Call& call, const MapLayout& layout, const Tensor& dst) {
  return {.layout = layout,
          .slots = checked(call,
                           {.dst = dst.as<int32_t>(),
                            .tokens = layout.tokens,
                            .topk = layout.topk(),
                            .rows = layout.rows},
                           layout.rows),
          .slot_rows = dst};
}

MapRouting MapRouting::padded(Call& call, const MapLayout& layout, const Tensor& row_tokens,
                              Tensor slot_rows, Tensor slot_tokens) {
  check_range(call, row_tokens, -1, layout.tokens,
              "a token index must be -1 or from 0 to below {bound}, got {value}");
  if (!slot_rows.present()) slot_rows = scratch_tensor(call, DType::kInt32, layout.rows);
  if (!slot_tokens.present()) slot_tokens = scratch_tensor(call, DType::kInt32, layout.rows);
  const Sort sort = with_scratch(call, {.keys = ints(row_tokens),
                                        .count = layout.rows,
                                        .src = slot_rows.as<int32_t>(),
                                        .sorted_keys = slot_tokens.as<int32_t>()});
  call.launch(sort);
  MapRouting routing = dropless(call, layout, slot_rows);
  routing.slots.offsets = key_offsets(call, sort, layout.tokens);
  routing.slot_tokens = slot_tokens;
  return routing;
}

MapRouting MapRouting::padded_pairs(Call& call, const MapLayout& layout, const Tensor& rows,
                                    const Tensor& tokens) {
  MapRouting routing = padded(call, layout, tokens);
  // So far a slot names its pair. Each is replaced, in place, by the pair's row.
  const Tensor& pairs = routing.slot_rows;
  call.launch(MoveValues{.count = layout.rows,
                         .copy = value_copy(rows, pairs),
                         .sources = ints(pairs),
                         .source_count = layout.rows,
                         .target_count = layout.rows});
  return routing;
}

void MapRouting::find_cells(Call& call, const Tensor& map) {
  if (!slot_tokens.present()) {
    read_map(call, layout, map, cells);
    return;
  }
  cells = scratch_tensor(call, DType::kInt64, layout.rows);
  call.launch(PaddedCells{.count = layout.rows,
                          .rows = slots.dst,
                          .row_tokens = slot_tokens.as<int32_t>(),
                          .tokens = layout.tokens,
                          .experts = layout.experts,
                          .cells = cells.as<int64_t>()});
}

void MapRouting::gather(Call& call, const Tensor& dense, const Tensor& values, Order order) const {
  if (order == Order::kRows) fill(call, values, 0);
  call.launch(MoveValues{.count = layout.rows,
                         .copy = value_copy(dense, values),
                         .sources = ints(cells),
                         .source_count = dense.numel(),
                         .targets = order == Order::kRows ? ints(slot_rows) : IntArray{},
                         .target_count = layout.rows});
}

void MapRouting::scatter(Call& call, const Tensor& values, const Tensor& dense, Order order) const {
  fill(call, dense, 0);
  call.launch(MoveValues{.count = layout.rows,
                         .copy = value_copy(values, dense),
                         .sources = order == Order::kRows ? ints(slot_rows) : IntArray{},
                         .source_count = layout.rows,
                         .targets = ints(cells),
                         .target_count = dense.numel()});
}

}  // namespace anynpu::ops::moe
