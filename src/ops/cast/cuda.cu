#include <algorithm>

#include "ops/cast/cast.h"
#include "ops/cast/convert.h"
#include "ops/cast/strided_copy.h"
#include "ops/core/kernel.cuh"

namespace anynpu::ops {
namespace {

constexpr int kThreads = 256;
// Elements per thread and step. Their loads are in flight together.
constexpr int kItems = 4;
constexpr int64_t kTile = kThreads * kItems;

unsigned grid_for(int64_t count) {
  return static_cast<unsigned>(std::min<int64_t>((count + kTile - 1) / kTile, 1 << 20));
}

// Calls `body(first)` for each tile of this block; `first` is this thread's first element in it.
template <class Body>
__device__ void for_each_tile(int64_t count, const Body& body) {
  for (int64_t first = blockIdx.x * kTile + threadIdx.x; first < count;
       first += gridDim.x * kTile) {
    body(first);
  }
}

// Calls `body(item, index)` for this thread's elements in a tile.
template <class Body>
__device__ void for_each_item(int64_t first, int64_t count, const Body& body) {
#pragma unroll
  for (int item = 0; item < kItems; ++item) {
    const int64_t index = first + item * kThreads;
    if (index < count) body(item, index);
  }
}

template <class Word>
__global__ void copy_words(const __grid_constant__ StridedCopy copy) {
  const Word* from = static_cast<const Word*>(copy.to_packed ? copy.strided : copy.packed);
  Word* to = static_cast<Word*>(copy.to_packed ? copy.packed : copy.strided);
  for_each_tile(copy.count, [&](int64_t first) {
    Word words[kItems];
    for_each_item(first, copy.count, [&](int item, int64_t index) {
      words[item] = from[copy.to_packed ? copy.offset_of(index) : index];
    });
    for_each_item(first, copy.count, [&](int item, int64_t index) {
      to[copy.to_packed ? index : copy.offset_of(index)] = words[item];
    });
  });
}

// Every thread takes the same branch of each dispatch.
template <class Wide>
__global__ void convert_elements(const Convert kernel) {
  for_each_tile(kernel.count, [&](int64_t first) {
    Wide values[kItems] = {};
    convert::dispatch_element(kernel.from_dtype, [&]<class T>() {
      if constexpr (convert::kWidensTo<T, Wide>) {
        for_each_item(first, kernel.count, [&](int item, int64_t index) {
          values[item] = convert::widen(static_cast<const T*>(kernel.from)[index]);
        });
      }
    });
    convert::dispatch_element(kernel.to_dtype, [&]<class T>() {
      for_each_item(first, kernel.count, [&](int item, int64_t index) {
        static_cast<T*>(kernel.to)[index] = convert::narrow<T>(values[item]);
      });
    });
  });
}

void launch_copy(const StridedCopy& copy, cudaStream_t stream) {
  dispatch_word(copy.word_bytes, [&]<class Word>() {
    copy_words<Word><<<grid_for(copy.count), kThreads, 0, stream>>>(copy);
  });
}

void launch_convert(const Convert& kernel, cudaStream_t stream) {
  convert::dispatch_wide(kernel.from_dtype, [&]<class Wide>() {
    convert_elements<Wide><<<grid_for(kernel.count), kThreads, 0, stream>>>(kernel);
  });
}

}  // namespace

ANYNPU_CUDA_KERNEL(StridedCopy, launch_copy);
ANYNPU_CUDA_KERNEL(Convert, launch_convert);

}  // namespace anynpu::ops
