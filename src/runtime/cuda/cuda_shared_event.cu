#include <cstring>
#include <mutex>
#include <thread>

#include "runtime/cuda/cuda_support.cuh"
#include "runtime/shared_event.h"
#include "runtime/wait.h"

namespace anynpu::cuda {
namespace {

static_assert(sizeof(cudaIpcEventHandle_t) == SharedEvent::kHandleBytes);

// A CUDA event belongs to one GPU, so a new one is created when it is first recorded or named.
class CudaSharedEvent final : public SharedEvent {
 public:
  CudaSharedEvent(int device, std::string_view handle) : device_(device), handle_(handle) {
    if (handle.empty()) return;
    cudaIpcEventHandle_t theirs;
    std::memcpy(&theirs, handle.data(), sizeof(theirs));
    const DeviceScope scope(device);
    check(cudaFree(nullptr), "setting up the GPU");
    check(cudaIpcOpenEventHandle(&event_, theirs), "opening another process's event");
  }

  ~CudaSharedEvent() override {
    if (event_ != nullptr && !is_forked_child()) cudaEventDestroy(event_);
  }

  std::string handle() override {
    const std::scoped_lock lock(mutex_);
    if (handle_.empty()) {
      const DeviceScope scope(device_);
      cudaIpcEventHandle_t ours;
      check(cudaIpcGetEventHandle(&ours, created()), "naming an interprocess event");
      handle_.assign(reinterpret_cast<const char*>(&ours), sizeof(ours));
    }
    return handle_;
  }

  void record_on(Stream& stream) override {
    const DeviceScope scope(stream.device());
    const std::scoped_lock lock(mutex_);
    if (event_ == nullptr) device_ = stream.device();
    check(cudaEventRecord(created(), native(stream)), "recording an interprocess event");
  }

  void hold_back(Stream& stream) override {
    const DeviceScope scope(stream.device());
    const std::scoped_lock lock(mutex_);
    if (event_ == nullptr) return;
    check(cudaStreamWaitEvent(native(stream), event_), "waiting for an interprocess event");
  }

  bool query() override {
    const std::scoped_lock lock(mutex_);
    if (event_ == nullptr) return true;
    const DeviceScope scope(device_);
    const cudaError_t status = cudaEventQuery(event_);
    if (status == cudaErrorNotReady) {
      cudaGetLastError();
      return false;
    }
    check(status, "work before an interprocess event");
    return true;
  }

  void wait(Timeout timeout) override {
    wait_interruptibly(timeout, [&](Clock::time_point until) {
      while (!query()) {
        if (Clock::now() >= until) return false;
        std::this_thread::sleep_for(std::chrono::microseconds(50));
      }
      return true;
    });
  }

 private:
  cudaEvent_t created() {
    if (event_ == nullptr) {
      check(cudaEventCreateWithFlags(&event_, cudaEventInterprocess | cudaEventDisableTiming),
            "creating an interprocess event");
    }
    return event_;
  }

  std::mutex mutex_;
  int device_;
  std::string handle_;
  cudaEvent_t event_ = nullptr;
};

std::unique_ptr<SharedEvent> make(int device, std::string_view handle) {
  return std::make_unique<CudaSharedEvent>(device, handle);
}

[[maybe_unused]] const bool kRegistered = register_cuda_shared_events(&make);

}  // namespace
}  // namespace anynpu::cuda
