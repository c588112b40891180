#include "torch/device/engine_scope.h"

#include "runtime/devices.h"
#include "torch/device/streams.h"

namespace anynpu::backend {
namespace {

thread_local Stream* t_active = nullptr;

constexpr c10::DispatchKeySet kExcludedKeys =
    c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset;

}  // namespace

c10::Device engine_device(int device) {
  if (engine_kind() == EngineKind::kHost) return c10::kCPU;
  return {c10::kCUDA, static_cast<c10::DeviceIndex>(physical_device(device))};
}

c10::DispatchKey engine_key(c10::DispatchKey npu_key) {
  const auto backend = engine_kind() == EngineKind::kHost ? c10::BackendComponent::CPUBit
                                                          : c10::BackendComponent::CUDABit;
  return c10::toRuntimePerBackendFunctionalityKey(c10::toFunctionalityKey(npu_key), backend);
}

StreamScope::StreamScope(Stream& stream) : outer_(t_active) {
  if (stream.as_host() == nullptr) make_current_on_cuda(stream);
  t_active = &stream;
}

StreamScope::~StreamScope() { t_active = outer_; }

Stream* StreamScope::active() noexcept { return t_active; }

EngineScope::EngineScope(Stream& stream)
    : stream_(stream), keys_(c10::default_included_set, kExcludedKeys) {}

}  // namespace anynpu::backend
