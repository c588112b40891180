#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "ops/core/dispatch.h"
#include "runtime/export.h"
#include "runtime/status.h"

namespace anynpu::ops {

// Rows of bytes, one for each token, and the cache that has slots for them. A block of the cache is
// [row_bytes / tile_bytes, block_size, tile_bytes], so the plain layout is one tile to a row.
struct PagedRows {
  char* rows = nullptr;
  int64_t row_stride = 0;
  int64_t row_bytes = 0;
  char* cache = nullptr;
  int64_t blocks = 0;
  int64_t block_stride = 0;
  int64_t block_size = 1;
  int64_t tile_bytes = 1;

  ANYNPU_HOST_DEVICE char* tile(int64_t slot, int64_t index) const {
    return cache + slot / block_size * block_stride +
           (index * block_size + slot % block_size) * tile_bytes;
  }
};

// Copies each token's key and value to its slot, or with `gather` from it. A token whose slot is
// not in the cache is skipped, and reported unless that is -1.
struct PagedCopy {
  static constexpr std::string_view kName = "PagedCopy";

  int64_t tokens = 0;
  IntArray slots;
  std::array<PagedRows, 2> parts;  // With the same slots. One without row_bytes is unused.
  bool gather = false;
  Reporter report;

  ANYNPU_HOST_DEVICE bool has(int64_t slot) const {
    const int64_t capacity = parts[0].blocks * parts[0].block_size;
    if (slot < -1 || slot >= capacity) report(slot, capacity);
    return slot >= 0 && slot < capacity;
  }
};

ANYNPU_API void run_on_host(const PagedCopy& copy);

}  // namespace anynpu::ops
