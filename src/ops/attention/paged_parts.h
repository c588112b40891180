#pragma once

#include "ops/attention/paged.h"

// How a GPU splits long sequences. Each part of each row leaves its unnormalised output, and then
// its maximum and its sum.
namespace anynpu::ops::paged {

inline constexpr int kPartAlignment = 64;  // In keys.

constexpr int parts_of(const PagedAttention& attention, const PagedAttention::Sequence& sequence) {
  return sequence.keys <= attention.part_keys ? 1 : (sequence.keys - 1) / attention.part_keys + 1;
}

constexpr int part_floats(const PagedAttention& attention) { return attention.value.size + 4; }

}  // namespace anynpu::ops::paged
