#include "ops/core/kernel.h"

#include <map>

#include "runtime/capture.h"
#include "runtime/error.h"

namespace anynpu::ops {
namespace {

// Written while the CUDA library loads, which is before any launch.
std::map<std::string_view, CudaLauncher>& launchers() {
  static auto* table = new std::map<std::string_view, CudaLauncher>;
  return *table;
}

}  // namespace

bool register_cuda_kernel(std::string_view name, CudaLauncher launcher) noexcept {
  return launchers().emplace(name, launcher).second;
}

CudaLauncher find_cuda_kernel(std::string_view name) {
  const auto found = launchers().find(name);
  if (found == launchers().end()) fail(ErrorCode::kInternal, name, " has no CUDA kernel");
  return found->second;
}

Instructions instructions_of(Stream& stream) {
  Instructions answer = Instructions::kHost;
  if (stream.as_host() != nullptr) return answer;
  static const CudaLauncher ask = find_cuda_kernel(InstructionsProbe::kName);
  const InstructionsProbe probe{&answer};
  ask(&probe, InstructionsProbe::kName, stream);
  return answer;
}

void finish_cuda_launch(Stream& stream) { synchronize_if_blocking(stream); }

}  // namespace anynpu::ops
