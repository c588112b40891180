#pragma once

#include <algorithm>

#include "ops/attention/paged.h"

// How a GPU splits long sequences. Each part of each row leaves its unnormalised output, and then
// its maximum and its sum.
namespace anynpu::ops::paged {

constexpr int parts_of(const PagedAttention& attention, const PagedAttention::Sequence& sequence) {
  return std::max((sequence.keys + attention.part_keys / 2) / attention.part_keys, 1);
}

constexpr int part_floats(const PagedAttention& attention) { return attention.value.size + 4; }

}  // namespace anynpu::ops::paged
