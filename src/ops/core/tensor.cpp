#include "ops/core/tensor.h"

#include <algorithm>
#include <bit>
#include <ostream>

#include "runtime/error.h"

namespace anynpu::ops {
namespace {

// Far beyond any memory, and small enough that sums of byte counts cannot overflow.
constexpr int64_t kMaxElements = int64_t{1} << 48;

[[noreturn, gnu::cold, gnu::noinline]] void reject(Message message) {
  throw Error(ErrorDomain::kOps, ErrorCode::kValue, to_text(message));
}

}  // namespace

// A Size that is not a symbol has the bits of its value.
Shape::Shape(std::span<const int64_t> sizes)
    : Shape(Sizes(reinterpret_cast<const Size*>(sizes.data()), sizes.size())) {}

Shape::Shape(Sizes sizes) : rank_(static_cast<int>(sizes.size())) {
  if (sizes.size() > kMaxRank) {
    reject({"a tensor can have at most ", kMaxRank, " dimensions, got ", sizes.size()});
  }
  // Zeros count as 1 in the bound, so that every product of some of the sizes is safe too.
  int64_t bound = 1;
  bool has_zero = false;
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    sizes_[axis] = sizes[axis];
    const auto size = std::bit_cast<int64_t>(sizes[axis]);
    if (size < 0) [[unlikely]] {  // As the bits of every symbol are.
      if (!sizes[axis].symbolic()) reject({"sizes must not be negative, got shape ", sizes});
      symbolic_ = true;
    } else if (size == 0) {
      has_zero = true;
    } else if (__builtin_mul_overflow(bound, size, &bound) || bound > kMaxElements) {
      reject({"a tensor can have at most 2^48 elements, got shape ", sizes});
    }
  }
  numel_ = has_zero ? 0 : bound;
}

Size Shape::product() const {
  Size all = 1;
  for (const Size size : sizes()) all = all * size;
  return all;
}

void Shape::refuse_axis(int64_t axis) const { reject({"shape ", *this, " has no axis ", axis}); }

Shape Shape::with_size(int64_t axis, Size size) const {
  std::array<Size, kMaxRank> changed = sizes_;
  changed[index_of(axis)] = size;
  return Shape(Sizes(changed).first(rank_));
}

Shape Shape::operator+(const Shape& rest) const {
  std::array<Size, size_t{2} * kMaxRank> both;
  std::copy_n(rest.sizes_.begin(), rest.rank_, std::copy_n(sizes_.begin(), rank_, both.begin()));
  return Shape(Sizes(both).first(rank_ + rest.rank_));
}

bool Shape::operator==(const Shape& other) const {
  return rank_ == other.rank_ &&
         std::equal(sizes_.begin(), sizes_.begin() + rank_, other.sizes_.begin());
}

bool Shape::broadcasts_to(const Shape& other) const {
  bool fits = rank_ <= other.rank_;
  for (int axis = -rank_; fits && axis < 0; ++axis) {
    fits = (*this)[axis] == 1 || (*this)[axis] == other[axis];
  }
  return fits;
}

std::ostream& operator<<(std::ostream& out, Sizes sizes) {
  out << '[';
  for (size_t i = 0; i < sizes.size(); ++i) out << (i > 0 ? ", " : "") << sizes[i];
  return out << ']';
}

std::ostream& operator<<(std::ostream& out, const Shape& shape) { return out << shape.sizes(); }

std::ostream& operator<<(std::ostream& out, const Tensor& tensor) {
  return out << tensor.name << ' ' << tensor.shape;
}

}  // namespace anynpu::ops
