#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "runtime/export.h"

namespace anynpu {

// A set of chip families, one bit each.
using Families = uint8_t;
inline constexpr Families k910A = 1, k310P = 2, k310B = 4, kA2 = 8, kA3 = 16, k950 = 32;
inline constexpr Families kBeforeA2 = k910A | k310P | k310B;
inline constexpr Families kFromA2 = kA2 | kA3 | k950;
inline constexpr Families kAllFamilies = kBeforeA2 | kFromA2;

struct Chip {
  std::string name;
  Families family;
  int soc_version;
  uint64_t memory_bytes;
  int cube_cores;
  int vector_cores;
  uint64_t l2_cache_bytes;

  bool supports_bfloat16() const { return (family & (k910A | k310P)) == 0; }
  // Whether overflow gives inf and NaN, where older chips saturate.
  bool has_inf_nan() const { return (family & kBeforeA2) == 0; }
};

// Takes a SoC name or a family's short name, in any letter case.
ANYNPU_API std::optional<Chip> find_chip(std::string_view name);

// What find_chip() takes, for messages.
ANYNPU_API std::string known_chip_names();

// Such as "A2, A3", or "all".
ANYNPU_API std::string family_names(Families families);

}  // namespace anynpu
