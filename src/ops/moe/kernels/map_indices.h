#pragma once

#include "ops/moe/kernels/indices.h"

// The index steps of the routing-map operators. A cell is an index into the [tokens, experts] map.
namespace anynpu::ops::moe {

// Gives each token's slots its lowest experts. A slot left over has the key `experts` and cell -1.
struct ReadMap {
  static constexpr std::string_view kName = "moe::ReadMap";

  int64_t count = 0;  // Tokens.
  const uint8_t* map = nullptr;
  int64_t experts = 0;
  int64_t topk = 0;
  int32_t* keys = nullptr;
  int64_t* cells = nullptr;
  Reporter report;  // Of a token with more experts than slots.

  ANYNPU_HOST_DEVICE void operator()(int64_t token) const {
    int64_t expert = 0;
    for (int64_t slot = token * topk; slot < (token + 1) * topk; ++slot) {
      while (expert < experts && map[token * experts + expert] == 0) ++expert;
      keys[slot] = static_cast<int32_t>(expert);
      cells[slot] = expert < experts ? token * experts + expert++ : -1;
    }
    int64_t chosen = topk;
    for (; expert < experts; ++expert) chosen += map[token * experts + expert] != 0 ? 1 : 0;
    if (chosen > topk) report(chosen, topk);
  }
};

// Marks the slots that ReadMap left over with -1.
struct DropUnused {
  static constexpr std::string_view kName = "moe::DropUnused";

  int64_t count = 0;
  const int64_t* cells = nullptr;
  int32_t* dst = nullptr;

  ANYNPU_HOST_DEVICE void operator()(int64_t slot) const {
    if (cells[slot] < 0) dst[slot] = -1;
  }
};

// Keys that sort the cells by expert, and within it put the chosen before the others.
struct CellKeys {
  static constexpr std::string_view kName = "moe::CellKeys";

  int64_t count = 0;
  const uint8_t* map = nullptr;
  int64_t experts = 0;
  int32_t* keys = nullptr;

  ANYNPU_HOST_DEVICE void operator()(int64_t cell) const {
    keys[cell] = static_cast<int32_t>(2 * (cell % experts) + (map[cell] == 0 ? 1 : 0));
  }
};

// The token of each padded row: the first `capacity` of each expert's sorted cells.
struct TakeCapacity {
  static constexpr std::string_view kName = "moe::TakeCapacity";

  int64_t count = 0;
  const int32_t* sorted_cells = nullptr;
  int64_t tokens = 0;
  int64_t experts = 0;
  int64_t capacity = 0;
  int32_t* row_tokens = nullptr;

  ANYNPU_HOST_DEVICE void operator()(int64_t row) const {
    const int64_t cell = sorted_cells[row / capacity * tokens + row % capacity];
    row_tokens[row] = static_cast<int32_t>(cell / experts);
  }
};

// The cell of each (row, token) pair of a padded layout, or -1 if either is out of range.
struct PaddedCells {
  static constexpr std::string_view kName = "moe::PaddedCells";

  int64_t count = 0;
  const int32_t* rows = nullptr;
  const int32_t* row_tokens = nullptr;
  int64_t tokens = 0;
  int64_t experts = 0;
  int64_t* cells = nullptr;

  ANYNPU_HOST_DEVICE void operator()(int64_t i) const {
    const bool valid = within(rows[i], count) && within(row_tokens[i], tokens);
    cells[i] = valid ? row_tokens[i] * experts + rows[i] / (count / experts) : -1;
  }
};

}  // namespace anynpu::ops::moe
