#pragma once

#include <cstdint>

#include "ops/core/mma.cuh"

// Hopper's copy engine, between global and shared memory. Addresses and sizes are multiples of 16.
#if __CUDA_ARCH__ >= 900
namespace anynpu::ops::moe {

// Lives in shared memory, and completes once: when each lane of a warp has fetched and all is
// there.
class BulkFetch {
 public:
  __device__ void init() {
    if (threadIdx.x == 0) {
      asm volatile("mbarrier.init.shared.b64 [%0], 32; fence.proxy.async.shared::cta;" ::"r"(
                       shared_address(this))
                   : "memory");
    }
    __syncwarp();
  }

  // `bytes` may be 0.
  __device__ void fetch(void* to, const void* from, unsigned bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(this)),
                 "r"(bytes)
                 : "memory");
    if (bytes == 0) return;
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
            "r"(shared_address(to)),
        "l"(from), "r"(bytes), "r"(shared_address(this))
        : "memory");
  }

  __device__ void wait() const {
    for (unsigned done = 0; done == 0;) {
      asm volatile(
          "{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], 0; selp.u32 %0, 1, 0, p; }"
          : "=r"(done)
          : "r"(shared_address(this))
          : "memory");
    }
  }

 private:
  uint64_t barrier_;
};

// Returns when `from` has been read.
__device__ inline void bulk_store(void* to, const void* from, unsigned bytes, bool evict_first) {
  uint64_t policy = 0;
  if (evict_first) {
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  } else {
    asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
  }
  asm volatile(
      "cp.async.bulk.global.shared::cta.bulk_group.L2::cache_hint [%0], [%1], %2, %3;"
      "cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::"l"(to),
      "r"(shared_address(from)), "r"(bytes), "l"(policy)
      : "memory");
}

}  // namespace anynpu::ops::moe
#endif
