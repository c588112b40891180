#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/export.h"

namespace anynpu {

// One bit for each dtype, at the number that PyTorch gives it.
using DTypeSet = uint64_t;

inline constexpr DTypeSet kEveryDType = ~DTypeSet{0};

// A dtype by PyTorch's name, such as "float32", or one of the groups "floats" (bfloat16, float16
// and float32), "ints" (uint8, and int8 to int64), "complex" (64 and 128) and "float8".
ANYNPU_API std::optional<DTypeSet> find_dtypes(std::string_view word);

// The same for words with spaces between them. Throws for an unknown one.
ANYNPU_API DTypeSet parse_dtypes(std::string_view words);

// PyTorch's names, in a fixed order.
ANYNPU_API std::vector<std::string_view> dtype_names(DTypeSet dtypes);

// CANN's names, such as "DT_FLOAT,DT_FLOAT16".
ANYNPU_API std::string cann_dtype_names(DTypeSet dtypes);

}  // namespace anynpu
