#include "runtime/gpu_probe.h"

#include <dlfcn.h>

#include <algorithm>
#include <numeric>
#include <optional>
#include <vector>

#include "runtime/text.h"

namespace anynpu {
namespace {

#ifdef ANYNPU_CUDA_MAJOR
constexpr int kCudaMajor = ANYNPU_CUDA_MAJOR;
constexpr int kMinCapability = ANYNPU_MIN_CAPABILITY;
#else
constexpr int kCudaMajor = 0;
constexpr int kMinCapability = 0;
#endif

// The few calls that we need of NVML, which comes with the driver.
class Nvml {
 public:
  Nvml() : library_(dlopen("libnvidia-ml.so.1", RTLD_LAZY)), ready_(call("nvmlInit_v2")) {}
  Nvml(const Nvml&) = delete;
  Nvml& operator=(const Nvml&) = delete;
  ~Nvml() {
    if (ready_) call("nvmlShutdown");
  }

  int gpu_count() const {
    unsigned count = 0;
    return ready_ && call("nvmlDeviceGetCount_v2", &count) ? static_cast<int>(count) : 0;
  }

  std::optional<int> cuda_major() const {
    int version = 0;
    if (!call("nvmlSystemGetCudaDriverVersion", &version)) return std::nullopt;
    return version / 1000;
  }

  // Such as 90.
  std::optional<int> capability(int gpu) const {
    void* handle = nullptr;
    int major = 0;
    int minor = 0;
    if (!call("nvmlDeviceGetHandleByIndex_v2", static_cast<unsigned>(gpu), &handle) ||
        !call("nvmlDeviceGetCudaComputeCapability", handle, &major, &minor)) {
      return std::nullopt;
    }
    return (major * 10) + minor;
  }

 private:
  template <class... Args>
  bool call(const char* name, Args... args) const {
    void* function = library_ != nullptr ? dlsym(library_, name) : nullptr;
    return function != nullptr && reinterpret_cast<int (*)(Args...)>(function)(args...) == 0;
  }

  void* library_;
  bool ready_;
};

// As CUDA reads the variable: the first invalid entry ends the list. -1 stands for a UUID.
std::vector<int> visible_gpus(int installed) {
  std::vector<int> gpus;
  const std::optional<std::string> list = environment("CUDA_VISIBLE_DEVICES");
  if (!list || installed == 0) {
    gpus.resize(installed);
    std::iota(gpus.begin(), gpus.end(), 0);
    return gpus;
  }
  for (const std::string_view entry : split(*list, ',')) {
    if (entry.starts_with("GPU-") || entry.starts_with("MIG-")) {
      gpus.push_back(-1);
      continue;
    }
    const int64_t index = parse_int(entry).value_or(-1);
    if (index < 0 || index >= installed) break;
    if (std::ranges::count(gpus, index) > 0) return {};
    gpus.push_back(static_cast<int>(index));
  }
  return gpus;
}

std::string find_obstacle(const Nvml& nvml, const std::vector<int>& gpus) {
  if (gpus.empty()) return "no NVIDIA GPU is visible";
  if (kCudaMajor == 0) return "anynpu was built without nvcc; put it on PATH and reinstall";
  if (const int driver = nvml.cuda_major().value_or(kCudaMajor); driver < kCudaMajor) {
    return concat("anynpu was built with CUDA ", kCudaMajor, " but the driver supports ", driver);
  }
  for (const int gpu : gpus) {
    const int capability = nvml.capability(gpu).value_or(kMinCapability);
    if (capability < kMinCapability) {
      return concat("anynpu was built for sm_", kMinCapability, " and later but GPU ", gpu,
                    " is sm_", capability, "; reinstall with CUDAARCHS=", capability);
    }
  }
  return {};
}

}  // namespace

GpuProbe probe_gpus() {
  const Nvml nvml;
  const std::vector<int> gpus = visible_gpus(nvml.gpu_count());
  return {.gpus = static_cast<int>(gpus.size()), .obstacle = find_obstacle(nvml, gpus)};
}

}  // namespace anynpu
