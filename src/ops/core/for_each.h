#pragma once

#include <concepts>
#include <cstdint>

#include "runtime/host/parallel.h"

namespace anynpu::ops {

// A kernel that is written once for both engines, as a step `kernel(i)` that runs for every i below
// `count`, in any order. Its CUDA form is `ANYNPU_CUDA_KERNEL(K, launch_for_each<K>)`.
template <class K>
concept ForEach = std::invocable<const K&, int64_t> && std::integral<decltype(K::count)>;

template <ForEach K>
void run_on_host(const K& kernel) {
  constexpr int64_t kGrain = 4096;
  parallel_for(kernel.count, kGrain, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) kernel(i);
  });
}

}  // namespace anynpu::ops
