// Both directions are one look-up in shared memory for each element. A thread moves 16-byte vectors
// of floats, and its neighbours the next ones, so the codes' narrower accesses are coalesced too.

#include "ops/cast/hifloat8.h"
#include "ops/cast/hifloat8_tables.cuh"
#include "ops/core/dispatch.h"
#include "ops/core/grid.cuh"
#include "ops/core/pack.cuh"

namespace anynpu::ops {
namespace {

using hifloat8::kKeys;
using hifloat8::kOnDevice;

constexpr int kThreads = kKeys / sizeof(uint4);  // Each copies one vector of the table.
// Packs per thread. Their loads are in flight together, and while the table is copied.
constexpr int kPacks = 4;
constexpr int64_t kTile = kThreads * kPacks;

template <int kSize>
using Codes =
    std::conditional_t<kSize == 8, uint64_t, std::conditional_t<kSize == 4, uint32_t, uint8_t>>;

template <class T, int kSize>
__global__ void __launch_bounds__(kThreads)
    encode(const T* __restrict__ values, Codes<kSize>* __restrict__ codes, int64_t packs) {
  __shared__ alignas(16) uint8_t table[kKeys];
  const uint4 piece = reinterpret_cast<const uint4*>(kOnDevice.codes)[threadIdx.x];
  const int64_t first = blockIdx.x * kTile + threadIdx.x;
  await_earlier_kernels();

  Pack<T, kSize> loaded[kPacks];
#pragma unroll
  for (int p = 0; p < kPacks; ++p) {
    if (first + p * kThreads < packs) loaded[p].load(values + (first + p * kThreads) * kSize);
  }
  reinterpret_cast<uint4*>(table)[threadIdx.x] = piece;
  __syncthreads();

#pragma unroll
  for (int p = 0; p < kPacks; ++p) {
    if (first + p * kThreads >= packs) return;
    uint32_t words[2] = {};
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      const uint32_t key = __float_as_uint(__fadd_rn(loaded[p][i], 0.F)) >> hifloat8::kKeyShift;
      words[i / 4] += uint32_t{table[key]} << (i % 4 * 8);
    }
    codes[first + p * kThreads] = static_cast<Codes<kSize>>(uint64_t{words[1]} << 32 | words[0]);
  }
}

template <class T, int kSize>
__global__ void __launch_bounds__(kThreads)
    decode(const Codes<kSize>* __restrict__ codes, T* __restrict__ values, int64_t packs) {
  using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, uint16_t>;
  __shared__ Bits table[256];
  const float entry = __uint_as_float(kOnDevice.bits[threadIdx.x % 256]);
  const int64_t first = blockIdx.x * kTile + threadIdx.x;
  await_earlier_kernels();

  Codes<kSize> loaded[kPacks];
#pragma unroll
  for (int p = 0; p < kPacks; ++p) {
    if (first + p * kThreads < packs) loaded[p] = codes[first + p * kThreads];
  }
  if (threadIdx.x < 256) table[threadIdx.x] = static_cast<Bits>(narrow<T>(entry, 0.F));
  __syncthreads();

#pragma unroll
  for (int p = 0; p < kPacks; ++p) {
    if (first + p * kThreads >= packs) return;
    T* to = values + (first + p * kThreads) * kSize;
    if constexpr (kSize == 1) {
      *reinterpret_cast<Bits*>(to) = table[loaded[p]];
    } else {
      constexpr int kPerWord = kSize / 4;
      uint32_t words[4] = {};
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        const auto four = static_cast<uint32_t>(loaded[p] >> (i / 4 * 32));
        const uint32_t code = __byte_perm(four, 0, 0x4440 + i % 4);
        words[i / kPerWord] += uint32_t{table[code]} << (i % kPerWord * 16);
      }
      store_vector(to, {words[0], words[1], words[2], words[3]});
    }
  }
}

// Calls `launch.operator()<kSize>(first, packs)` for whole vectors, then for what they leave.
template <class T, class Launch>
void in_packs(const T* values, const uint8_t* codes, int64_t count, const Launch& launch) {
  constexpr int kSize = kVectorSize<T>;
  const int64_t packs = aligned_to(16, values) && aligned_to(kSize, codes) ? count / kSize : 0;
  launch.template operator()<kSize>(0, packs);
  launch.template operator()<1>(packs * kSize, count - packs * kSize);
}

void launch_encode(const EncodeHiFloat8& kernel, cudaStream_t stream) {
  dispatch_float(kernel.dtype, [&]<class T>() {
    const auto* values = static_cast<const T*>(kernel.values);
    in_packs(values, kernel.codes, kernel.count, [&]<int kSize>(int64_t first, int64_t packs) {
      launch_grid(encode<T, kSize>, {ceil_div(packs, kTile), kThreads}, stream, values + first,
                  reinterpret_cast<Codes<kSize>*>(kernel.codes + first), packs);
    });
  });
}

void launch_decode(const DecodeHiFloat8& kernel, cudaStream_t stream) {
  dispatch_float(kernel.dtype, [&]<class T>() {
    auto* values = static_cast<T*>(kernel.values);
    in_packs(values, kernel.codes, kernel.count, [&]<int kSize>(int64_t first, int64_t packs) {
      launch_grid(decode<T, kSize>, {ceil_div(packs, kTile), kThreads}, stream,
                  reinterpret_cast<const Codes<kSize>*>(kernel.codes + first), values + first,
                  packs);
    });
  });
}

}  // namespace

ANYNPU_CUDA_KERNEL(EncodeHiFloat8, launch_encode);
ANYNPU_CUDA_KERNEL(DecodeHiFloat8, launch_decode);

}  // namespace anynpu::ops
