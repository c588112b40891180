#pragma once

#include <cstdint>
#include <string_view>
#include <type_traits>

#include "runtime/export.h"
#include "runtime/host/host_stream.h"
#include "runtime/stream.h"

namespace anynpu::ops {

// A kernel is a plain struct of pointers and sizes with a unique `kName`. Its host form is the
// function `run_on_host(const K&)`; its CUDA form is registered with ANYNPU_CUDA_KERNEL. Both trust
// their arguments, and neither allocates device memory nor waits.
template <class K>
concept Kernel = std::is_trivially_copyable_v<K> && requires(const K& kernel) {
  std::string_view(K::kName);
  run_on_host(kernel);
};

// The CUDA forms live in a library that is loaded at run time, so they are found by name.
using CudaLauncher = void (*)(const void* kernel, std::string_view op, Stream& stream);
ANYNPU_API bool register_cuda_kernel(std::string_view name, CudaLauncher launcher) noexcept;
ANYNPU_API CudaLauncher find_cuda_kernel(std::string_view name);

// Ends a CUDA launch: waits for it under ASCEND_LAUNCH_BLOCKING.
ANYNPU_API void finish_cuda_launch(Stream& stream);

// Also for a kernel that has no host form.
template <class K>
void launch_on_gpu(const K& kernel, std::string_view op, Stream& stream) {
  static const CudaLauncher launcher = find_cuda_kernel(K::kName);
  launcher(&kernel, op, stream);
  finish_cuda_launch(stream);
}

template <Kernel K>
void launch_kernel(const K& kernel, std::string_view op, Stream& stream) {
  if (HostStream* host = stream.as_host()) {
    host->launch(op, [kernel] { run_on_host(kernel); });
  } else {
    launch_on_gpu(kernel, op, stream);
  }
}

// What a stream can run in this build. A later kind of GPU also runs an earlier one's kernels.
enum class Instructions : uint8_t { kHost, kAmpere, kHopper, kHopperWithCutlass };
ANYNPU_API Instructions instructions_of(Stream& stream);

// How that question reaches the CUDA library. It is answered at once, and launches nothing.
struct InstructionsProbe {
  static constexpr std::string_view kName = "InstructionsProbe";
  Instructions* answer;
};

}  // namespace anynpu::ops
