#include <ATen/Context.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>

#include "runtime/devices.h"
#include "torch/device/allocator.h"
#include "torch/device/generator.h"
#include "torch/device/pinned_allocator.h"
#include "torch/device/registration.h"
#include "torch/device/storage.h"
#include "torch/device/streams.h"

namespace anynpu::backend {
namespace {

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return device_count() > 0; }
  bool hasPrimaryContext(c10::DeviceIndex /*device*/) const override { return is_initialized(); }

  void init() const override {
    engine();
    configure_allocator(AllocatorConfig::from_environment());
    if (engine_kind() == EngineKind::kCuda) at::globalContext().lazyInitDevice(c10::kCUDA);
  }

  c10::DeviceIndex deviceCount() const override {
    return static_cast<c10::DeviceIndex>(device_count());
  }
  c10::DeviceIndex getCurrentDevice() const override { return npu(current_device()).index(); }
  void setCurrentDevice(c10::DeviceIndex device) const override { set_current_device(device); }
  c10::DeviceIndex exchangeDevice(c10::DeviceIndex device) const override {
    const c10::DeviceIndex previous = getCurrentDevice();
    if (device >= 0) set_current_device(device);
    return previous;
  }
  c10::DeviceIndex maybeExchangeDevice(c10::DeviceIndex device) const override {
    return exchangeDevice(device);
  }

  const at::Generator& getDefaultGenerator(c10::DeviceIndex device) const override {
    return default_generator(index_of(npu(device)));
  }
  at::Generator getNewGenerator(c10::DeviceIndex device) const override {
    return new_generator(index_of(npu(device)));
  }

  bool isPinnedPtr(const void* data) const override { return is_pinned(data); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator(); }

  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    resize_storage(storage, bytes);
  }
};

}  // namespace

void register_accelerator_hooks() { at::RegisterPrivateUse1HooksInterface(new Hooks); }

}  // namespace anynpu::backend
