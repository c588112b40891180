#pragma once

#include <cstdint>
#include <string_view>

#include "ops/core/call.h"

namespace anynpu::ops {

// Between any two of the bool, integer, float and complex types. convert.h has the rules. Also
// between HiFloat8 and float32, float16 or bfloat16.
ANYNPU_API void cast(Call& call, const Tensor& self, DType dtype, Tensor& out);

// The latter casts, for front ends that have no HiFloat8 and keep its codes as uint8.
ANYNPU_API void encode_hifloat8(Call& call, const Tensor& self, DType code_dtype, Tensor& out);
ANYNPU_API void decode_hifloat8(Call& call, const Tensor& self, DType dtype, Tensor& out);

// The chip's limits on the dtypes of a cast.
ANYNPU_API void check_castable(const Call& call, DType from, DType to);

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
