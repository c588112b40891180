#include <ATen/Parallel.h>

#include "runtime/host/parallel.h"
#include "torch/device/registration.h"

namespace anynpu::backend {

void register_thread_pool() {
  set_parallel_for([](int64_t count, int64_t grain, const RangeWork& work) {
    at::parallel_for(0, count, grain, work);
  });
}

}  // namespace anynpu::backend
