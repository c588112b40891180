#pragma once

#include <cstdint>
#include <functional>

#include "runtime/export.h"

namespace anynpu {

using RangeWork = std::function<void(int64_t begin, int64_t end)>;

// Covers [0, count) with at most one range per thread, each at least `grain` long, and returns when
// all are done. `work` must not throw. A nested call runs on its caller.
ANYNPU_API void parallel_for(int64_t count, int64_t grain, const RangeWork& work);

// Replaces our own threads by the framework's, so that two pools do not fight for the cores.
using ParallelFor = void (*)(int64_t count, int64_t grain, const RangeWork& work);
ANYNPU_API void set_parallel_for(ParallelFor replacement);

}  // namespace anynpu
