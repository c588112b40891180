#pragma once

#include <string>

namespace anynpu {

struct GpuProbe {
  int gpus = 0;          // Those that CUDA_VISIBLE_DEVICES leaves.
  std::string obstacle;  // Why our kernels cannot run on them; empty if they can.
};

// Asks the driver's management library, because initialising CUDA would spoil later forks.
GpuProbe probe_gpus();

}  // namespace anynpu
