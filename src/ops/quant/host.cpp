#include <array>
#include <cmath>

#include "ops/cast/hifloat8_tables.h"
#include "ops/core/grain.h"
#include "ops/quant/blocks.h"
#include "ops/quant/kernels.h"
#include "ops/simd/buffer.h"
#include "runtime/host/parallel.h"

#define ANYNPU_SIMD_SOURCE "ops/quant/host.inc"
#include "ops/simd/each_target.h"

namespace anynpu::ops {

void run_on_host(const DynamicQuant& quant) {
  dispatch_weighted(quant.dtype, quant.smooth.dtype, [&]<class T, class W> {
    parallel_for(quant.rows, grain(quant.width * 4), [&](int64_t begin, int64_t end) {
      ANYNPU_SIMD_SELECT(quantize_rows<T, W>)(quant, begin, end);
    });
  });
}

void run_on_host(const EncodeRows& encode) {
  encode.clear_unused();
  dispatch_float(encode.dtype, [&]<class T> {
    parallel_for(encode.rows, grain(encode.width * 4), [&](int64_t begin, int64_t end) {
      ANYNPU_SIMD_SELECT(encode_rows<T>)(encode, begin, end);
    });
  });
}

void run_on_host(const BlockQuant& quant) {
  const Blocks& blocks = quant.blocks;
  const int64_t together = std::max<int64_t>(simd::baseline::kStretch / blocks.width, 1);
  const int64_t pieces = (blocks.across + together - 1) / together;
  const int64_t piece_bytes =
      4 * std::min(blocks.height, blocks.rows) * std::min(together * blocks.width, blocks.columns);
  dispatch_float(quant.dtype, [&]<class T> {
    const auto quantize = ANYNPU_SIMD_SELECT(quantize_blocks<T>);
    parallel_for(blocks.matrices * blocks.strips * pieces, grain(piece_bytes),
                 [&](int64_t begin, int64_t end) {
                   for (int64_t piece = begin; piece < end; ++piece) {
                     const int64_t first = piece % pieces * together;
                     quantize(quant, blocks.strip(piece / pieces), first,
                              std::min(first + together, blocks.across));
                   }
                 });
  });
}

void run_on_host(const DualAxisQuant& quant) {
  run_on_host(quant.along_rows);
  run_on_host(quant.along_columns);
}

void run_on_host(const Dequantize& kernel) {
  const Blocks& blocks = kernel.blocks;
  std::array<float, 256> values{};
  for (uint32_t code = 0; code < 1U << kernel.codec.bits; ++code) {
    values[code] = kernel.decode(code, hifloat8::kOnHost.bits);
  }
  dispatch_float(kernel.dtype, [&]<class T> {
    auto* y = static_cast<T*>(kernel.y);
    parallel_for(
        blocks.matrices * blocks.rows, grain(blocks.columns * 8), [&](int64_t begin, int64_t end) {
          for (int64_t row = begin; row < end; ++row) {
            const int64_t row_end = (row + 1) * blocks.columns;
            for (int64_t i = row * blocks.columns, block = kernel.first_scale(row); i < row_end;) {
              const float scale = kernel.scale_at(block++);
              for (const int64_t stop = std::min(i + blocks.width, row_end); i < stop; ++i) {
                y[i] = T(values[kernel.code_at(i)] * scale);
              }
            }
          }
        });
  });
}

}  // namespace anynpu::ops
