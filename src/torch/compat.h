// What differs between the versions of PyTorch. Only .cpp files include this.
#pragma once

#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/version.h>

#include <cstdint>

namespace anynpu::backend::compat {

// Whether quantile() casts its ranks to float64, and also traces with dynamic shapes.
inline constexpr bool kQuantileCastsToDouble = TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 16;

// The flag is BACKEND_DEFAULT in PyTorch 2.11, and the bit TIMING, of the same value, in 2.16.
inline bool is_timed(c10::EventFlag flag) { return (static_cast<unsigned>(flag) & 1U) != 0; }

// Lets a guard override, in any version, what PyTorch 2.16's interface has and 2.10's lacks.
// NOLINTBEGIN(readability-identifier-naming, modernize-use-override)
struct GuardInterface : c10::impl::DeviceGuardImplInterface {
  virtual void* getStreamNativeHandle(c10::Stream stream) const = 0;
  virtual bool isStreamCapturing(const c10::Stream& stream) const = 0;
  virtual uint64_t getStreamCaptureId(const c10::Stream& stream) const = 0;
  virtual void waitStream(const c10::Stream& waiter, const c10::Stream& source) const = 0;
};
// NOLINTEND(readability-identifier-naming, modernize-use-override)

}  // namespace anynpu::backend::compat
