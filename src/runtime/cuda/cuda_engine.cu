#include <mutex>
#include <thread>

#include "runtime/capture.h"
#include "runtime/cuda/cuda_support.cuh"
#include "runtime/engine.h"
#include "runtime/exit.h"
#include "runtime/status.h"
#include "runtime/wait.h"

namespace anynpu::cuda {
namespace {

__global__ void spin_for(uint64_t nanoseconds, const volatile uint64_t* exiting) {
  const auto now = [] {
    uint64_t time;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
    return time;
  };
  for (const uint64_t start = now(); now() - start < nanoseconds;) {
    __nanosleep(500);
    if (now() - start > 1'000'000 && *exiting != 0) return;
  }
}

bool is_done(cudaError_t status, std::string_view what) {
  if (status == cudaErrorNotReady) {
    cudaGetLastError();
    return false;
  }
  check(status, what);
  return true;
}

// CUDA's own waits cannot be interrupted, so we poll: busily at first, as they do.
template <class Query>
void wait_for(Timeout timeout, const Query& query) {
  if (query()) return;
  const Clock::time_point rest_from = Clock::now() + std::chrono::milliseconds(100);
  wait_interruptibly(timeout, [&](Clock::time_point until) {
    while (!query()) {
      const Clock::time_point now = Clock::now();
      if (now >= until) return false;
      if (now >= rest_from) std::this_thread::sleep_for(std::chrono::microseconds(50));
    }
    return true;
  });
}

class CudaStream final : public Stream {
 public:
  CudaStream(int device, StreamKind kind) : Stream(device) {
    if (kind == StreamKind::kDefault) return;
    const DeviceScope scope(device);
    const int priority = kind == StreamKind::kHighPriority ? -1 : 0;
    check(cudaStreamCreateWithPriority(&stream_, cudaStreamNonBlocking, priority),
          "creating a stream");
  }

  ~CudaStream() override {
    if (stream_ != nullptr) cudaStreamDestroy(stream_);
  }

  void* native() const override { return stream_; }

  bool query() override {
    if (capture_of(*this) != nullptr) return false;
    const DeviceScope scope(device());
    return is_done(cudaStreamQuery(stream_), "work on an npu stream");
  }

  void wait(Timeout timeout) override {
    refuse_in_capture(*this, "synchronizing");
    // Other threads may keep the stream busy for ever, so a long wait goes on with an event.
    const Clock::time_point mark_from = Clock::now() + std::chrono::milliseconds(10);
    std::unique_ptr<Event> mark;
    wait_for(timeout, [&] {
      if (!mark && Clock::now() > mark_from) {
        mark = engine().make_event(/*timing=*/false);
        mark->record(*this);
      }
      return mark ? mark->query() : query();
    });
  }

  // During a capture, CUDA refuses questions about the default stream.
  void settle() override {
    if (phase() != Phase::kFinishing || any_stream_captures()) return;
    int gpu = 0;
    if (cudaGetDevice(&gpu) == cudaErrorCudartUnloading) return;
    const DeviceScope scope(device());
    check(cudaStreamSynchronize(stream_), "work on an npu stream");
  }

  void copy(void* dst, const void* src, size_t bytes) override {
    launch("memcpy", [&] { return cudaMemcpyAsync(dst, src, bytes, cudaMemcpyDefault, stream_); });
  }

  void fill(void* dst, uint8_t value, size_t bytes) override {
    launch("memset", [&] { return cudaMemsetAsync(dst, value, bytes, stream_); });
  }

  void sleep(std::chrono::nanoseconds duration) override {
    launch("sleep", [&] {
      spin_for<<<1, 1, 0, stream_>>>(duration.count(), &status_table(device()).exiting);
      return cudaGetLastError();
    });
  }

 private:
  template <class Work>
  void launch(std::string_view name, const Work& work) {
    const DeviceScope scope(device());
    check(work(), name);
    synchronize_if_blocking(*this);
  }

  cudaStream_t stream_ = nullptr;
};

// A CUDA event belongs to one GPU, so it is created when it is recorded.
class CudaEvent final : public Event {
 public:
  explicit CudaEvent(bool timing) : timing_(timing) {}

  ~CudaEvent() override {
    if (event_ != nullptr && !is_forked_child()) cudaEventDestroy(event_);
  }

  void record_on(Stream& stream) override {
    const DeviceScope scope(stream.device());
    const std::scoped_lock lock(mutex_);
    if (const int gpu = physical_device(stream.device()); gpu != gpu_) {
      cudaEvent_t created = nullptr;
      check(cudaEventCreateWithFlags(&created, timing_ ? cudaEventDefault : cudaEventDisableTiming),
            "creating an event");
      if (event_ != nullptr) cudaEventDestroy(event_);
      event_ = created;
      gpu_ = gpu;
    }
    check(cudaEventRecord(event_, cuda::native(stream)), "recording an event");
  }

  void hold_back(Stream& stream) override {
    const DeviceScope scope(stream.device());
    const std::scoped_lock lock(mutex_);
    if (event_ == nullptr) return;
    check(cudaStreamWaitEvent(cuda::native(stream), event_), "waiting for an event");
  }

  bool query() override {
    const std::scoped_lock lock(mutex_);
    return event_ == nullptr || is_done(cudaEventQuery(event_), "work before an npu event");
  }

  void wait(Timeout timeout) override {
    wait_for(timeout, [&] { return query(); });
  }

  double milliseconds_since(Event& start) override {
    const cudaEvent_t begin = dynamic_cast<CudaEvent&>(start).timed_handle();
    float milliseconds = 0;
    check(cudaEventElapsedTime(&milliseconds, begin, timed_handle()), "timing events");
    return milliseconds;
  }

 private:
  cudaEvent_t timed_handle() {
    const bool complete = query();
    const std::scoped_lock lock(mutex_);
    check_timed_event(timing_, event_ != nullptr, complete);
    return event_;
  }

  bool timing_;
  std::mutex mutex_;
  cudaEvent_t event_ = nullptr;
  int gpu_ = -1;
};

void* null_if_exhausted(cudaError_t status, void* block) {
  if (status == cudaErrorMemoryAllocation) {
    cudaGetLastError();
    return nullptr;
  }
  check(status, "allocating memory");
  return block;
}

class CudaEngine final : public Engine {
 public:
  void* allocate(int device, size_t bytes) override {
    const DeviceScope scope(device);
    void* block = nullptr;
    const cudaError_t status = cudaMalloc(&block, bytes);
    return null_if_exhausted(status, block);
  }

  void free(int device, void* block, size_t /*bytes*/) override {
    const DeviceScope scope(device);
    check(cudaFree(block), "freeing memory");
  }

  void* allocate_pinned(size_t bytes) override {
    void* block = nullptr;
    const cudaError_t status = cudaHostAlloc(&block, bytes, cudaHostAllocPortable);
    return null_if_exhausted(status, block);
  }

  void free_pinned(void* block, size_t /*bytes*/) override {
    check(cudaFreeHost(block), "freeing pinned memory");
  }

  void* allocate_mapped(int device, size_t bytes) override {
    const DeviceScope scope(device);
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    cudaThreadExchangeStreamCaptureMode(&mode);
    void* block = nullptr;
    const cudaError_t status =
        cudaHostAlloc(&block, bytes, cudaHostAllocPortable | cudaHostAllocMapped);
    cudaThreadExchangeStreamCaptureMode(&mode);
    check(status, "allocating the status words");
    return block;
  }

  MemoryInfo memory_info(int device) override {
    const DeviceScope scope(device);
    size_t free_bytes = 0;
    size_t total_bytes = 0;
    check(cudaMemGetInfo(&free_bytes, &total_bytes), "cudaMemGetInfo");
    return {.free = free_bytes, .total = total_bytes};
  }

  std::unique_ptr<Event> make_event(bool timing) override {
    return std::make_unique<CudaEvent>(timing);
  }

  std::unique_ptr<Stream> make_stream(int device, StreamKind kind) override {
    return std::make_unique<CudaStream>(device, kind);
  }
};

}  // namespace
}  // namespace anynpu::cuda

// The library's one entry point.
extern "C" ANYNPU_API anynpu::Engine* anynpu_make_cuda_engine(int expected_gpus) {
  using namespace anynpu;
  int gpus = 0;
  cuda::check(cudaGetDeviceCount(&gpus), "initialising CUDA (ANYNPU_ENGINE=host avoids it)");
  if (gpus < expected_gpus) {
    fail(ErrorCode::kUnavailable, "CUDA sees ", gpus, " GPUs but there were ", expected_gpus,
         " when anynpu was loaded. Set CUDA_VISIBLE_DEVICES before importing torch_npu");
  }
  return new cuda::CudaEngine;
}
