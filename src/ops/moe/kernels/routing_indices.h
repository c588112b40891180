#pragma once

#include "ops/moe/kernels/indices.h"

// The index steps of InitRouting and ReRouting.
namespace anynpu::ops::moe {

// Renames sorted slots by the caller's numbers: dst[numbers[src[place]]] = place.
struct RenumberSlots {
  static constexpr std::string_view kName = "moe::RenumberSlots";

  int64_t count = 0;
  const int32_t* src = nullptr;
  const int32_t* numbers = nullptr;
  int32_t* dst = nullptr;
  Reporter report;

  ANYNPU_HOST_DEVICE void operator()(int64_t place) const {
    const int32_t number = numbers[src[place]];
    if (!within(number, count)) return report(number, count);
    dst[number] = static_cast<int32_t>(place);
  }
};

// Keys that count experts from `first`, and sort any id outside [first, end) last.
struct LocalExperts {
  static constexpr std::string_view kName = "moe::LocalExperts";

  int64_t count = 0;
  const int32_t* experts = nullptr;
  int64_t first = 0;
  int64_t end = 0;
  int32_t* keys = nullptr;
  Reporter
      report;  // Of an id that is neither -1, an expert's, nor `end`, as a finished token's is.

  ANYNPU_HOST_DEVICE void operator()(int64_t slot) const {
    if (experts[slot] < -1 || experts[slot] > end) report(experts[slot], end + 1);
    const int64_t key = experts[slot] - first;
    keys[slot] = static_cast<int32_t>(within(key, end - first) ? key : end - first);
  }
};

// Turns each slot's place in the sorted order into its row, or -1 if its expert is not among the
// `active` first keys or is full.
struct PlaceSlots {
  static constexpr std::string_view kName = "moe::PlaceSlots";

  int64_t count = 0;
  const int32_t* keys = nullptr;
  int64_t active = 0;
  int64_t capacity = 0;              // 0 for packed rows.
  int64_t first_expert = 0;          // With a capacity: the expert that key 0 stands for,
  const int32_t* offsets = nullptr;  // and the first place of each key.
  int32_t* dst = nullptr;

  ANYNPU_HOST_DEVICE void operator()(int64_t slot) const {
    const int64_t key = keys[slot];
    if (!within(key, active)) {
      dst[slot] = -1;
    } else if (capacity > 0) {
      const int64_t turn = dst[slot] - offsets[key];
      dst[slot] =
          static_cast<int32_t>(turn < capacity ? (first_expert + key) * capacity + turn : -1);
    }
  }
};

// src[dst[slot]] = slot.
struct InvertSlots {
  static constexpr std::string_view kName = "moe::InvertSlots";

  int64_t count = 0;
  const int32_t* dst = nullptr;
  int64_t rows = 0;
  int32_t* src = nullptr;

  ANYNPU_HOST_DEVICE void operator()(int64_t slot) const {
    if (within(dst[slot], rows)) src[dst[slot]] = static_cast<int32_t>(slot);
  }
};

// Each expert's number of slots, or their running sum, from the first place of each.
struct ExpertCounts {
  static constexpr std::string_view kName = "moe::ExpertCounts";

  int64_t count = 0;
  const int32_t* offsets = nullptr;
  bool running_sum = false;
  IntArray out;

  ANYNPU_HOST_DEVICE void operator()(int64_t expert) const {
    out.set(expert, offsets[expert + 1] - offsets[running_sum ? 0 : expert]);
  }
};

// The pairs (expert, count) of the experts that have slots, into zeroed memory.
struct ExpertPairs {
  static constexpr std::string_view kName = "moe::ExpertPairs";

  int64_t count = 0;
  const int32_t* offsets = nullptr;
  int64_t first_expert = 0;
  int64_t* out = nullptr;

  ANYNPU_HOST_DEVICE void operator()(int64_t key) const {
    if (offsets[key + 1] == offsets[key]) return;
    int64_t pair = 0;
    for (int64_t earlier = 0; earlier < key; ++earlier) {
      pair += offsets[earlier + 1] > offsets[earlier] ? 1 : 0;
    }
    out[2 * pair] = first_expert + key;
    out[2 * pair + 1] = offsets[key + 1] - offsets[key];
  }
};

// Block sizes in (rank, expert) order. One that is negative counts as 0, and none exceeds `rows`.
struct BlockSizes {
  IntArray sizes;
  int64_t ranks = 0;
  int64_t experts = 0;
  int64_t rows = 0;

  ANYNPU_HOST_DEVICE int64_t at(int64_t rank, int64_t expert) const {
    const int64_t size = sizes[rank * experts + expert];
    return size < 0 ? 0 : (size < rows ? size : rows);
  }
};

// For each rank, where its blocks end within it. For each expert, its total.
struct SumBlocks {
  static constexpr std::string_view kName = "moe::SumBlocks";

  int64_t count = 0;  // Ranks, then experts.
  BlockSizes blocks;
  int64_t* ends = nullptr;
  IntArray totals;

  ANYNPU_HOST_DEVICE void operator()(int64_t i) const {
    int64_t sum = 0;
    if (i < blocks.ranks) {
      for (int64_t expert = 0; expert < blocks.experts; ++expert) {
        ends[i * blocks.experts + expert] = sum += blocks.at(i, expert);
      }
    } else {
      for (int64_t rank = 0; rank < blocks.ranks; ++rank) sum += blocks.at(rank, i - blocks.ranks);
      totals.set(i - blocks.ranks, sum);
    }
  }
};

// The expert whose block holds each row; `experts` for a row beyond all blocks.
struct RowExperts {
  static constexpr std::string_view kName = "moe::RowExperts";

  int64_t count = 0;
  const int64_t* ends = nullptr;
  int64_t ranks = 0;
  int64_t experts = 0;
  int32_t* keys = nullptr;
  Reporter report;  // Of blocks beyond the rows.

  ANYNPU_HOST_DEVICE void operator()(int64_t row) const {
    int64_t total = 0;
    for (int64_t rank = 1; row == 0 && rank <= ranks; ++rank) total += ends[rank * experts - 1];
    if (total > count) report(total, count);

    int64_t key = experts;
    for (int64_t rank = 0, rest = row; rank < ranks && key == experts; ++rank) {
      const int64_t* rank_ends = ends + rank * experts;
      if (rest < rank_ends[experts - 1]) key = count_below(rank_ends, experts, rest + 1);
      rest -= rank_ends[experts - 1];
    }
    keys[row] = static_cast<int32_t>(key);
  }
};

}  // namespace anynpu::ops::moe
