#include <cstring>

#include "ops/cache/paged_copy.h"
#include "ops/core/grain.h"
#include "runtime/host/parallel.h"

namespace anynpu::ops {
namespace {

void copy_row(const PagedRows& part, int64_t token, int64_t slot, bool gather) {
  if (part.row_bytes == 0) return;
  char* row = part.rows + token * part.row_stride;
  char* tile = part.tile(slot, 0);
  for (int64_t done = 0; done < part.row_bytes; done += part.tile_bytes) {
    char* cached = tile + done * part.block_size;
    std::memmove(gather ? row + done : cached, gather ? cached : row + done, part.tile_bytes);
  }
}

}  // namespace

void run_on_host(const PagedCopy& copy) {
  const int64_t bytes = copy.parts[0].row_bytes + copy.parts[1].row_bytes;
  parallel_for(copy.tokens, grain(bytes), [&](int64_t begin, int64_t end) {
    for (int64_t token = begin; token < end; ++token) {
      if (!copy.has(copy.slots[token])) continue;
      for (const PagedRows& part : copy.parts)
        copy_row(part, token, copy.slots[token], copy.gather);
    }
  });
}

}  // namespace anynpu::ops
