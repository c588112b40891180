#pragma once

#include <cstdint>
#include <string_view>

#include "ops/core/dispatch.h"

namespace anynpu::ops {

struct SwiGlu {
  static constexpr std::string_view kName = "SwiGlu";

  int64_t rows = 0;
  int64_t width = 0;
  DType dtype = DType::kFloat32;
  const void* x = nullptr;   // [rows, 2, width]
  const void* dy = nullptr;  // [rows, width]. If set, `out` is dx, and otherwise y.
  void* out = nullptr;
};

ANYNPU_API void run_on_host(const SwiGlu& glu);

}  // namespace anynpu::ops
