#pragma once

#include "ops/cast/hifloat8_tables.h"

namespace anynpu::ops::hifloat8 {

// Each unit that uses them has a copy.
static __device__ constexpr Tables kOnDevice = make_tables();

}  // namespace anynpu::ops::hifloat8
