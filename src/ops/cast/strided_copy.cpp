#include "ops/cast/strided_copy.h"

namespace anynpu::ops {
namespace {

// Drops axes of size 1, and merges those that continue each other.
void set_axes(StridedCopy& copy, const Shape& shape, const Strides& strides) {
  for (int axis = shape.rank() - 1; axis >= 0; --axis) {
    if (shape[axis] == 1) continue;
    StridedCopy::Axis* inner = copy.rank > 0 ? &copy.axes[copy.rank - 1] : nullptr;
    if (inner != nullptr && strides[axis] == inner->size * inner->stride) {
      inner->size *= shape[axis];
    } else {
      copy.axes[copy.rank++] = {shape[axis], strides[axis]};
    }
  }
  if (copy.rank == 0) copy.axes[copy.rank++] = {1, 1};
}

// Whether neighbouring words can move as one.
bool can_pair_words(const StridedCopy& copy) {
  if (copy.word_bytes == sizeof(WordPair) || copy.axes[0].stride != 1) return false;
  int64_t counts = copy.axes[0].size;
  for (int axis = 1; axis < copy.rank; ++axis) counts |= copy.axes[axis].stride;
  const auto addresses =
      reinterpret_cast<uintptr_t>(copy.packed) | reinterpret_cast<uintptr_t>(copy.strided);
  return counts % 2 == 0 && addresses % (2 * copy.word_bytes) == 0;
}

void launch_copy(Call& call, const Tensor& packed, void* strided, const Strides& strides,
                 bool to_packed) {
  if (packed.numel() == 0) return;
  StridedCopy copy{packed.data, strided, to_packed, size_of(packed.dtype), packed.numel()};
  set_axes(copy, packed.shape, strides);
  while (can_pair_words(copy)) {
    copy.word_bytes *= 2;
    copy.count /= 2;
    copy.axes[0].size /= 2;
    for (int axis = 1; axis < copy.rank; ++axis) copy.axes[axis].stride /= 2;
  }
  call.launch(copy);
}

}  // namespace

void pack(Call& call, void* strided, const Strides& strides, const Tensor& packed) {
  launch_copy(call, packed, strided, strides, /*to_packed=*/true);
}

void unpack(Call& call, const Tensor& packed, void* strided, const Strides& strides) {
  launch_copy(call, packed, strided, strides, /*to_packed=*/false);
}

}  // namespace anynpu::ops
