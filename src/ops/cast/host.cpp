#include <algorithm>
#include <array>
#include <cstring>

#include "ops/cast/cast.h"
#include "ops/cast/convert.h"
#include "ops/cast/strided_copy.h"
#include "runtime/host/parallel.h"

namespace anynpu::ops {
namespace {

constexpr int64_t kGrain = 1 << 15;

template <class Word>
void copy_run(Word* to, int64_t to_stride, const Word* from, int64_t from_stride, int64_t count) {
  if (to_stride == 1 && from_stride == 1) {
    std::memcpy(to, from, count * sizeof(Word));
    return;
  }
  for (int64_t i = 0; i < count; ++i) {
    std::memcpy(to + i * to_stride, from + i * from_stride, sizeof(Word));
  }
}

template <class Word>
void copy_range(const StridedCopy& copy, int64_t begin, int64_t end) {
  const StridedCopy::Axis inner = copy.axes[0];
  while (begin < end) {
    const int64_t count = std::min(end - begin, inner.size - begin % inner.size);
    Word* packed = static_cast<Word*>(copy.packed) + begin;
    Word* strided = static_cast<Word*>(copy.strided) + copy.offset_of(begin);
    if (copy.to_packed) {
      copy_run(packed, 1, strided, inner.stride, count);
    } else {
      copy_run(strided, inner.stride, packed, 1, count);
    }
    begin += count;
  }
}

// Widens a block that stays in the cache, then narrows it: two loops that the compiler vectorises.
template <class Wide>
void convert_range(const Convert& kernel, int64_t begin, int64_t end) {
  constexpr int64_t kBlock = 256;
  std::array<Wide, kBlock> block{};
  for (; begin < end; begin += kBlock) {
    const int64_t count = std::min(kBlock, end - begin);
    convert::dispatch_element(kernel.from_dtype, [&]<class T> {
      if constexpr (convert::kWidensTo<T, Wide>) {
        std::transform(static_cast<const T*>(kernel.from) + begin,
                       static_cast<const T*>(kernel.from) + begin + count, block.begin(),
                       [](T value) { return convert::widen(value); });
      }
    });
    convert::dispatch_element(kernel.to_dtype, [&]<class T> {
      std::transform(block.begin(), block.begin() + count, static_cast<T*>(kernel.to) + begin,
                     [](Wide value) { return convert::narrow<T>(value); });
    });
  }
}

}  // namespace

void run_on_host(const StridedCopy& copy) {
  parallel_for(copy.count, kGrain, [&](int64_t begin, int64_t end) {
    dispatch_word(copy.word_bytes, [&]<class Word> { copy_range<Word>(copy, begin, end); });
  });
}

void run_on_host(const Convert& kernel) {
  parallel_for(kernel.count, kGrain, [&](int64_t begin, int64_t end) {
    convert::dispatch_wide(kernel.from_dtype,
                           [&]<class Wide> { convert_range<Wide>(kernel, begin, end); });
  });
}

}  // namespace anynpu::ops
