#include "torch/backend.h"

#include "runtime/devices.h"
#include "runtime/findings.h"
#include "torch/aten/host_kernels.h"
#include "torch/aten/wrappers.h"
#include "torch/device/registration.h"
#include "torch/forward/forwarder.h"
#include "torch/forward/results.h"
#include "torch/guard.h"
#include "torch/measure/timeline.h"
#include "torch/npu_ops/core/record.h"

namespace anynpu::backend {

void activate() {
  if (!c10::impl::hasDeviceGuardImpl(c10::kCUDA)) rule_out_cuda("this PyTorch has no CUDA support");
  const bool on_host = engine_kind() == EngineKind::kHost;
  waived_rules();  // Refuses an unknown id now, like any other bad setting.

  register_guard();
  register_allocator();
  register_accelerator_hooks();
  register_profiler();
  register_thread_pool();
  register_format_metadata();

  // Registrations last as long as their library.
  static auto* const aten =
      new torch::Library(torch::Library::IMPL, "aten", std::nullopt, __FILE__, __LINE__);
  if (on_host) {
    register_cpu_allocator();
    register_pinned_allocator();
    register_host_kernels(*aten);
  }
  register_wrappers(*aten);
  register_forwarders(*aten);  // Takes the operators that are left.
  register_contiguous_composites(*aten);
  Operator::register_all();
}

}  // namespace anynpu::backend
