#include "ops/attention/forward.h"

#include "ops/core/kernel.h"

namespace anynpu::ops {

bool has_cuda_attention(Stream& stream) {
  if (stream.as_host() != nullptr) return false;
  static const CudaLauncher ask = find_cuda_kernel(AttentionProbe::kName);
  bool answer = false;
  const AttentionProbe probe{&answer};
  ask(&probe, AttentionProbe::kName, stream);
  return answer;
}

}  // namespace anynpu::ops
