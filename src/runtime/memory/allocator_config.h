#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/export.h"

namespace anynpu {

// The settings of PYTORCH_NPU_ALLOC_CONF.
struct ANYNPU_API AllocatorConfig {
  static constexpr size_t kNoLimit = std::numeric_limits<size_t>::max();

  size_t max_split_bytes = kNoLimit;
  size_t max_non_split_rounding_bytes = 20 << 20;
  size_t large_segment_bytes = 20 << 20;
  double garbage_collection_threshold = 0;
  double memory_fraction = 1;
  bool expandable_segments = false;
  bool counts_rejections = false;  // Of requests beyond `memory_fraction`, which always throw.
  // Sizes below a key are rounded up to that many steps between two powers of two.
  std::map<size_t, int64_t> roundup_divisions;

  // The entries that CUDA's allocator understands too, in its syntax.
  std::string for_cuda;
  // Valid keys that mean something on Ascend hardware only.
  std::vector<std::string> without_effect;

  // Throws ErrorCode::kValue, naming the key, for an unknown key or a bad value.
  static AllocatorConfig parse(std::string_view text);
  static AllocatorConfig from_environment();

  // The size of the block that a request takes on the chip.
  size_t block_size(size_t requested) const;
};

}  // namespace anynpu
