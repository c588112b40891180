#include "ops/core/tensor.h"

#include <algorithm>
#include <ostream>

#include "runtime/error.h"

namespace anynpu::ops {
namespace {

// Far beyond any memory, and small enough that sums of byte counts cannot overflow.
constexpr int64_t kMaxElements = int64_t{1} << 48;

template <class... Parts>
[[noreturn]] void reject(const Parts&... parts) {
  throw Error(ErrorDomain::kOps, ErrorCode::kValue, concat(parts...));
}

}  // namespace

Shape::Shape(std::span<const int64_t> sizes) {
  if (sizes.size() > kMaxRank) {
    reject("a tensor can have at most ", kMaxRank, " dimensions, got ", sizes.size());
  }
  rank_ = static_cast<int>(sizes.size());
  std::ranges::copy(sizes, sizes_.begin());

  // Zeros count as 1 here, so that every product of some of the sizes is safe too.
  int64_t bound = 1;
  for (const int64_t size : sizes) {
    if (size < 0) reject("sizes must not be negative, got shape ", *this);
    if (__builtin_mul_overflow(bound, std::max<int64_t>(size, 1), &bound) || bound > kMaxElements) {
      reject("a tensor can have at most 2^48 elements, got shape ", *this);
    }
    numel_ *= size;
  }
}

Shape Shape::with_size(int axis, int64_t size) const {
  std::array<int64_t, kMaxRank> sizes = sizes_;
  sizes[axis < 0 ? axis + rank_ : axis] = size;
  return Shape(std::span(sizes).first(rank_));
}

std::ostream& operator<<(std::ostream& out, const Shape& shape) {
  out << '[';
  for (int axis = 0; axis < shape.rank(); ++axis) out << (axis > 0 ? ", " : "") << shape[axis];
  return out << ']';
}

}  // namespace anynpu::ops
