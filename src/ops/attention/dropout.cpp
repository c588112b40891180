#include "ops/attention/dropout.h"

#include <cmath>

#include "ops/attention/dropout_kernels.h"

namespace anynpu::ops {

using namespace dropout;

void dropout_gen_mask(Call& call, Size count, double keep_prob, Size seed, Size offset,
                      Tensor& mask) {
  constexpr int64_t kWordBytes = 16;
  const Size drawn = (count + 7) / 8;
  call.output(mask, DType::kUInt8, {(drawn + kWordBytes - 1) / kWordBytes * kWordBytes});
  if (call.traces() || count == 0) return;
  call.launch(
      DrawBits{.count = mask.numel(),
               .drawn = drawn,
               .seed = static_cast<uint64_t>(seed),
               .offset = static_cast<uint64_t>(offset),
               .keep_below = static_cast<uint32_t>(std::lround(keep_prob * DrawBits::kDraws)),
               .mask = mask.as<uint8_t>()});
}

void dropout_factors(Call& call, const Tensor& mask, int64_t first, std::array<int64_t, 2> steps,
                     const Shape& shape, float kept, Tensor& factors) {
  call.output(factors, DType::kFloat32, shape);
  if (shape.numel() == 0) return;
  const int64_t bits = first + (shape[0] - 1) * steps[0] + (shape[1] - 1) * steps[1] + shape[2];
  call.check(bits <= mask.bytes() * 8, "the dropout mask must have at least ", bits, " bits, got ",
             mask.bytes() * 8);
  call.launch(ReadBits{.count = shape.numel(),
                       .mask = mask.as<uint8_t>(),
                       .first = first,
                       .matrix_step = steps[0],
                       .row_step = steps[1],
                       .rows = shape[1],
                       .columns = shape[2],
                       .kept = kept,
                       .factors = factors.as<float>()});
}

}  // namespace anynpu::ops
