#pragma once

#include <cstdint>
#include <type_traits>

#include "ops/core/tma.cuh"

// Hopper's asynchronous matrix products, which a warpgroup of four warps issues together.
namespace anynpu::ops::hopper {

inline constexpr int kGroupWarps = 4;
inline constexpr int kGroupThreads = kGroupWarps * kWarpSize;
inline constexpr int kGroupRows = kGroupWarps * kWarpRows;

// Warpgroups that need few registers hand them to those that need many.
template <int kRegisters>
__device__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}
template <int kRegisters>
__device__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// A left operand in registers: pairs of 16-bit values, in an Accumulator's order.
template <int kColumns>
struct RegisterTile {
  uint32_t pairs[kColumns / 4];

  template <class T>
  __device__ void round_from(const Accumulator<kColumns>& from) {
#pragma unroll
    for (int i = 0; i < kColumns / 4; ++i) {
      pairs[i] = rounded_pair<T>(from.values[2 * i], from.values[2 * i + 1]);
    }
  }

  // `first_row` is the warp's.
  template <int kRows>
  __device__ void load(const SharedTile<kRows, kColumns>& tile, int first_row) {
    const int row = first_row + lane_id() % 16;
#pragma unroll
    for (int step = 0; step < kColumns / kStepDepth; ++step) {
      const int piece = (step % 4 * 2 + lane_id() / 16) ^ (row % 8);
      load_matrices(pairs + 4 * step, shared_address(&tile.pieces[step / 4][row][piece]));
    }
  }

  __device__ void pin() {
#pragma unroll
    for (int i = 0; i < kColumns / 4; ++i) asm volatile("" : "+r"(pairs[i])::"memory");
  }
};

// The inverse of load_transposed().
__device__ inline void store_transposed(void* row, uint4 from) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                   shared_address(row)),
               "r"(from.x), "r"(from.y), "r"(from.z), "r"(from.w)
               : "memory");
}

// Where an operand's panels lie in shared memory. Addresses and distances count 16 bytes.
struct Descriptor {
  uint32_t start_and_panel_distance;

  __device__ Descriptor(uint32_t address, int panel_bytes)
      : start_and_panel_distance(address % (1 << 18) / 16 | panel_bytes / 16 << 16) {}
  template <int kRows, int kColumns>
  __device__ explicit Descriptor(const SharedTile<kRows, kColumns>& tile)
      : Descriptor(shared_address(&tile), tile.kPanelBytes) {}

  __device__ uint64_t at(int bytes) const {
    constexpr uint64_t kEightRows = 8 * kPanelRowBytes / 16, kSwizzle128 = 1;
    return kSwizzle128 << 62 | kEightRows << 32 | (start_and_panel_distance + bytes / 16);
  }
};

namespace detail {

// The bytes before a step's columns, in a tile of kRows rows.
template <int kRows>
constexpr int columns_of_step(int step) {
  return (step / 4 * kRows * kPanelColumns + step % 4 * kStepDepth) * 2;
}

// clang-format off
#define ANYNPU_SUMS_4(i) "+f"(d[i]), "+f"(d[(i) + 1]), "+f"(d[(i) + 2]), "+f"(d[(i) + 3])
#define ANYNPU_SUMS_16(i) \
  ANYNPU_SUMS_4(i), ANYNPU_SUMS_4((i) + 4), ANYNPU_SUMS_4((i) + 8), ANYNPU_SUMS_4((i) + 12)
#define ANYNPU_SUMS_N64 ANYNPU_SUMS_16(0), ANYNPU_SUMS_16(16)
#define ANYNPU_SUMS_N128 ANYNPU_SUMS_N64, ANYNPU_SUMS_16(32), ANYNPU_SUMS_16(48)
#define ANYNPU_NAMES_N64 \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define ANYNPU_NAMES_N128 ANYNPU_NAMES_N64 ", " \
  "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
  "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define ANYNPU_WGMMA_OF(type, n, operands, ...)                                      \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type " {"  \
               ANYNPU_NAMES_N##n "}, " operands ";" : ANYNPU_SUMS_N##n : __VA_ARGS__)
#define ANYNPU_WGMMA(...)                                                            \
  if constexpr (std::is_same_v<T, Float16>) { ANYNPU_WGMMA_OF("f16", __VA_ARGS__); } \
  else { ANYNPU_WGMMA_OF("bf16", __VA_ARGS__); }
// clang-format on

// One instruction. kByRows says that the rows of `b` are the inner dimension.
template <class T, int kColumns, bool kAdds, bool kByRows>
__device__ __forceinline__ void step(float* d, const uint32_t* a, uint64_t b) {
  if constexpr (kColumns == 64) {
    ANYNPU_WGMMA(64, "{%32, %33, %34, %35}, %36, %37, 1, 1, %38", "r"(a[0]), "r"(a[1]), "r"(a[2]),
                 "r"(a[3]), "l"(b), "n"(int{kAdds}), "n"(int{kByRows}))
  } else {
    static_assert(kColumns == 128);
    ANYNPU_WGMMA(128, "{%64, %65, %66, %67}, %68, %69, 1, 1, %70", "r"(a[0]), "r"(a[1]), "r"(a[2]),
                 "r"(a[3]), "l"(b), "n"(int{kAdds}), "n"(int{kByRows}))
  }
}

template <class T, int kColumns, bool kAdds, bool kByRows>
__device__ __forceinline__ void step(float* d, uint64_t a, uint64_t b) {
  if constexpr (kColumns == 64) {
    ANYNPU_WGMMA(64, "%32, %33, %34, 1, 1, 0, %35", "l"(a), "l"(b), "n"(int{kAdds}),
                 "n"(int{kByRows}))
  } else {
    static_assert(kColumns == 128);
    ANYNPU_WGMMA(128, "%64, %65, %66, 1, 1, 0, %67", "l"(a), "l"(b), "n"(int{kAdds}),
                 "n"(int{kByRows}))
  }
}

#undef ANYNPU_WGMMA
#undef ANYNPU_WGMMA_OF
#undef ANYNPU_NAMES_N128
#undef ANYNPU_NAMES_N64
#undef ANYNPU_SUMS_N128
#undef ANYNPU_SUMS_N64
#undef ANYNPU_SUMS_16
#undef ANYNPU_SUMS_4

__device__ inline void open_product() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void close_product() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <class T, int kColumns, int kDepth, class Left>
__device__ __forceinline__ void start_transposed(Accumulator<kColumns>& out, const Left& left,
                                                 const SharedTile<kColumns, kDepth>& b) {
  const Descriptor right(b);
  out.pin();
  open_product();
  step<T, kColumns, false, false>(out.values, left(0), right.at(0));
#pragma unroll
  for (int i = 1; i < kDepth / kStepDepth; ++i) {
    step<T, kColumns, true, false>(out.values, left(i), right.at(columns_of_step<kColumns>(i)));
  }
  close_product();
}

}  // namespace detail

// Each of these starts a product. Its operands and its result must be left alone until it ends.

// out = a @ b^T.
template <class T, int kColumns, int kDepth>
__device__ __forceinline__ void start_product_transposed(Accumulator<kColumns>& out,
                                                         const RegisterTile<kDepth>& a,
                                                         const SharedTile<kColumns, kDepth>& b) {
  detail::start_transposed<T>(out, [&](int step) { return a.pairs + 4 * step; }, b);
}

// The same for the 64 rows of `a` from `first_row` on.
template <class T, int kRows, int kColumns, int kDepth>
__device__ __forceinline__ void start_product_transposed(Accumulator<kColumns>& out,
                                                         const SharedTile<kRows, kDepth>& a,
                                                         int first_row,
                                                         const SharedTile<kColumns, kDepth>& b) {
  Descriptor left(a);
  left.start_and_panel_distance += first_row * (kPanelRowBytes / 16);
  detail::start_transposed<T>(
      out, [&](int step) { return left.at(detail::columns_of_step<kRows>(step)); }, b);
}

// out += a @ b.
template <class T, int kColumns, int kDepth>
__device__ __forceinline__ void start_adding_product(Accumulator<kColumns>& out,
                                                     RegisterTile<kDepth>& a,
                                                     const SharedTile<kDepth, kColumns>& b) {
  constexpr int kWidth = kColumns % 128 == 0 ? 128 : 64;
  const Descriptor right(b);
  a.pin();
  out.pin();
  detail::open_product();
#pragma unroll
  for (int step = 0; step < kDepth / kStepDepth; ++step) {
#pragma unroll
    for (int column = 0; column < kColumns; column += kWidth) {
      const int bytes = column / kPanelColumns * b.kPanelBytes + step * kStepDepth * kPanelRowBytes;
      detail::step<T, kWidth, true, true>(out.values + column / 2, a.pairs + 4 * step,
                                          right.at(bytes));
    }
  }
  detail::close_product();
}

// Waits for the product into `out`, after which kLater others were started.
template <int kLater, int kColumns>
__device__ __forceinline__ void finish_product(Accumulator<kColumns>& out) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kLater) : "memory");
  out.pin();
}

}  // namespace anynpu::ops::hopper
