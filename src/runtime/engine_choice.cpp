#include "runtime/engine_choice.h"

#include <dlfcn.h>

#include <filesystem>

#include "runtime/devices.h"
#include "runtime/error.h"
#include "runtime/gpu_probe.h"
#include "runtime/hooks.h"

namespace anynpu {
namespace {

struct Choice {
  EngineKind kind;
  int physical_devices;
  std::string reason;
};

std::string& callers_obstacle() {
  static std::string obstacle;
  return obstacle;
}

Choice choose() {
  const auto host = [](std::string reason) {
    return Choice{.kind = EngineKind::kHost, .physical_devices = 1, .reason = std::move(reason)};
  };
  const std::optional<EngineKind> wanted = settings().engine;
  if (wanted == EngineKind::kHost) return host("ANYNPU_ENGINE asks for the host engine");

  const GpuProbe probe = probe_gpus();
  const std::string& obstacle = probe.obstacle.empty() ? callers_obstacle() : probe.obstacle;
  if (obstacle.empty()) {
    return {.kind = EngineKind::kCuda,
            .physical_devices = probe.gpus,
            .reason = concat("anynpu's kernels run on this machine's ", probe.gpus, " GPU",
                             probe.gpus == 1 ? "" : "s")};
  }
  if (wanted) fail(ErrorCode::kUnavailable, "ANYNPU_ENGINE=cuda cannot be used: ", obstacle);
  if (probe.gpus > 0) {
    warn_once("unused GPU", concat("anynpu runs on the CPU although there is a GPU: ", obstacle,
                                   ". Set ANYNPU_ENGINE=host to silence this."));
  }
  return host(obstacle);
}

const Choice& choice() {
  static const Choice chosen = choose();
  return chosen;
}

std::unique_ptr<Engine> load_cuda_engine() {
  Dl_info self{};
  dladdr(reinterpret_cast<void*>(&load_cuda_engine), &self);
  const auto path = std::filesystem::path(self.dli_fname).replace_filename("libanynpu_cuda.so");
  void* library = dlopen(path.c_str(), RTLD_NOW);
  void* factory = library != nullptr ? dlsym(library, "anynpu_make_cuda_engine") : nullptr;
  if (factory == nullptr) {
    fail(ErrorCode::kUnavailable, "cannot load the cuda engine: ", dlerror(),
         ". Reinstall anynpu, or set ANYNPU_ENGINE=host");
  }
  return std::unique_ptr<Engine>(
      reinterpret_cast<Engine* (*)(int)>(factory)(choice().physical_devices));
}

}  // namespace

void rule_out_cuda(const std::string& reason) { callers_obstacle() = reason; }

EngineKind engine_kind() { return choice().kind; }

const std::string& engine_reason() { return choice().reason; }

int physical_device_count() { return choice().physical_devices; }

std::unique_ptr<Engine> make_engine() {
  return engine_kind() == EngineKind::kCuda ? load_cuda_engine() : make_host_engine();
}

}  // namespace anynpu
