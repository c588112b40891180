// The host forms of the kernels that are written for a team.

#include <vector>

#include "ops/core/grain.h"
#include "ops/core/team.h"
#include "ops/moe/kernels/gate.h"
#include "ops/moe/kernels/quantize.h"
#include "runtime/host/parallel.h"

namespace anynpu::ops::moe {

void run_on_host(const Gate& gate) {
  constexpr int64_t kBytesPerScore = 32;  // What could be copied in the time that a score takes.
  parallel_for(gate.tokens, grain(gate.experts * kBytesPerScore), [&](int64_t begin, int64_t end) {
    std::vector<uint32_t> ranks(gate.ranks_per_token());
    for (int64_t token = begin; token < end; ++token) gate.run(token, ranks.data(), SoloTeam{});
  });
}

void run_on_host(const Quantize& quantize) {
  dispatch_float(quantize.tokens.dtype, [&]<class T> {
    parallel_for(quantize.rows, grain(quantize.width * 4), [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) quantize.run<T>(row, SoloTeam{});
    });
  });
}

}  // namespace anynpu::ops::moe
