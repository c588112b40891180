#include "ops/attention/dropout.h"

#include "ops/attention/dropout_kernels.h"

namespace anynpu::ops {

using namespace dropout;

void dropout_gen_mask(Call& call, Size count, double keep_prob, Size seed, Size offset,
                      Tensor& mask) {
  constexpr int64_t kWordBytes = 16;
  const Size drawn = (count + 7) / 8;
  call.output(mask, DType::kUInt8, {(drawn + kWordBytes - 1) / kWordBytes * kWordBytes});
  if (call.traces() || count == 0) return;
  call.launch(DrawBits{.count = mask.numel(),
                       .drawn = drawn,
                       .bits = {.seed = static_cast<uint64_t>(seed),
                                .offset = static_cast<uint64_t>(offset),
                                .keep_below = Bits::threshold_for(keep_prob)},
                       .mask = mask.as<uint8_t>()});
}

void dropout_factors(Call& call, const Bits& bits, int64_t first, std::array<int64_t, 2> steps,
                     const Shape& shape, float kept, Tensor& factors) {
  call.output(factors, DType::kFloat32, shape);
  if (shape.numel() == 0) return;
  const int64_t row_bytes = (shape[2] + 14) / 8;
  call.launch(ReadBits{.count = shape[0] * shape[1] * row_bytes,
                       .row_bytes = row_bytes,
                       .bits = bits,
                       .first = first,
                       .matrix_step = steps[0],
                       .row_step = steps[1],
                       .rows = shape[1],
                       .columns = shape[2],
                       .kept = kept,
                       .factors = factors.as<float>()});
}

}  // namespace anynpu::ops
