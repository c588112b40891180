#pragma once

#include <cstdint>
#include <string_view>

#include "ops/core/call.h"

namespace anynpu::ops {

// Between any two of the bool, integer, float and complex types. convert.h has the rules.
ANYNPU_API void cast(Call& call, const Tensor& self, DType dtype, Tensor& out);

struct Convert {
  static constexpr std::string_view kName = "convert";

  const void* from;
  DType from_dtype;
  void* to;
  DType to_dtype;
  int64_t count;
};

void run_on_host(const Convert& kernel);

}  // namespace anynpu::ops
