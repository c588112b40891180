#pragma once

#include <cstdint>
#include <type_traits>

#include "ops/core/dtype.h"
#include "ops/core/grid.cuh"
#include "ops/core/half.h"

// A warp's matrix products and what feeds them, on any GPU from Ampere on.
namespace anynpu::ops {

inline constexpr int kWarpRows = 16;
inline constexpr int kStepDepth = 16;  // What one instruction takes of a 16-bit inner dimension.
inline constexpr int kPieceBytes = 16;

// Calls `body.operator()<T>()` for a 16-bit float.
template <class Body>
void dispatch_half(DType dtype, const Body& body) {
  if (dtype == DType::kFloat16) return body.template operator()<Float16>();
  body.template operator()<BFloat16>();
}

// One thread's share of its warp's 16 rows of float32. Each four lanes have two rows.
template <int kColumns>
struct Accumulator {
  static constexpr int kCount = kColumns / 2;

  float values[kCount];

  // Value i is in the warp's row `lane_row() + 8 * half(i)` and column `lane_column() + column(i)`.
  static constexpr int half(int i) { return i / 2 % 2; }
  static constexpr int column(int i) { return i / 4 * 8 + i % 2; }

  // Keeps the compiler from moving uses of the values across this point.
  __device__ void pin() {
#pragma unroll
    for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(values[i])::"memory");
  }

  __device__ void clear() {
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = 0;
  }
};

__device__ inline int lane_row() { return lane_id() / 4; }
__device__ inline int lane_column() { return lane_id() % 4 * 2; }

template <class T>
__device__ uint32_t rounded_pair(float first, float second) {
  if constexpr (std::is_same_v<T, Float16>) {
    return bit_cast<uint32_t>(__floats2half2_rn(first, second));
  } else {
    return bit_cast<uint32_t>(__floats2bfloat162_rn(first, second));
  }
}

__device__ inline uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// The copy engine's order of the pieces in rows of 32, 64 or 128 bytes. It spreads eight rows over
// all banks.
template <int kRowBytes>
__device__ uint32_t swizzled(int row, int piece) {
  return row * kRowBytes +
         (piece ^ (row * kRowBytes / 128 % (kRowBytes / kPieceBytes))) * kPieceBytes;
}

// Four matrices of 8 by 8 16-bit values. Each lane names one row in shared memory.
__device__ inline void load_matrices(uint32_t* to, uint32_t row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(row)
               : "memory");
}
__device__ inline void load_transposed(uint32_t* to, uint32_t row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(row)
               : "memory");
}

#define ANYNPU_MMA(shape_and_types, sum)                                 \
  asm("mma.sync.aligned." shape_and_types                                \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : sum(sums[0]), sum(sums[1]), sum(sums[2]), sum(sums[3])           \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

// sums += a @ b, for 16 rows, 8 columns, and 32 bytes of the inner dimension.
template <class T, class Sum>
__device__ void add_product(Sum* sums, const uint32_t* a, const uint32_t* b) {
  if constexpr (std::is_same_v<T, int8_t>) {
    ANYNPU_MMA("m16n8k32.row.col.s32.s8.s8.s32", "+r");
  } else if constexpr (std::is_same_v<T, Float16>) {
    ANYNPU_MMA("m16n8k16.row.col.f32.f16.f16.f32", "+f");
  } else {
    ANYNPU_MMA("m16n8k16.row.col.f32.bf16.bf16.f32", "+f");
  }
}

#undef ANYNPU_MMA

// Starts a copy to shared memory. Only the source's first `bytes` are read, and zeros follow them.
template <int kBytes = kPieceBytes>
__device__ void start_copy_of(uint32_t target, const void* source, int bytes) {
  if constexpr (kBytes == kPieceBytes) {
    asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(target),
                 "l"(source), "r"(bytes)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(target), "l"(source),
                 "n"(kBytes), "r"(bytes)
                 : "memory");
  }
}

template <int kBytes = kPieceBytes>
__device__ void start_copy(uint32_t target, const void* source, bool exists) {
  start_copy_of<kBytes>(target, source, exists ? kBytes : 0);
}

__device__ inline void end_batch_of_copies() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

// For all of this thread's batches but the last kLater.
template <int kLater>
__device__ void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kLater) : "memory");
}

}  // namespace anynpu::ops
