#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <iosfwd>
#include <span>
#include <string_view>

#include "ops/core/dtype.h"
#include "ops/core/size.h"
#include "runtime/export.h"

namespace anynpu::ops {

// A negative axis counts from the end.
class ANYNPU_API Shape {
 public:
  // Above Ascend's 8, which is a chip rule that users can switch off.
  static constexpr int kMaxRank = 12;

  Shape() = default;
  // Throws for a negative size, a rank above kMaxRank, or more elements than memory can address.
  explicit Shape(Sizes sizes);
  explicit Shape(std::span<const int64_t> sizes);
  Shape(std::initializer_list<Size> sizes) : Shape(Sizes(sizes.begin(), sizes.size())) {}

  int rank() const { return rank_; }
  Size numel() const { return symbolic_ ? product() : numel_; }
  // False if only data can tell.
  bool empty() const { return numel() == 0; }
  Sizes sizes() const { return {sizes_.data(), static_cast<size_t>(rank_)}; }
  Size operator[](int64_t axis) const { return sizes_[index_of(axis)]; }

  Shape with_size(int64_t axis, Size size) const;
  Shape before(int64_t axis) const { return Shape(sizes().first(cut_at(axis))); }
  Shape from(int64_t axis) const { return Shape(sizes().subspan(cut_at(axis))); }
  // These axes, then those.
  Shape operator+(const Shape& rest) const;

  bool operator==(const Shape& other) const;
  bool broadcasts_to(const Shape& other) const;

 private:
  size_t index_of(int64_t axis) const { return within(axis, rank_); }
  size_t cut_at(int64_t axis) const { return within(axis, rank_ + 1); }
  size_t within(int64_t axis, size_t count) const {
    const auto index = static_cast<size_t>(axis < 0 ? axis + rank_ : axis);
    if (index >= count) refuse_axis(axis);
    return index;
  }
  [[noreturn]] void refuse_axis(int64_t axis) const;
  Size product() const;

  std::array<Size, kMaxRank> sizes_{};
  Size numel_ = 1;
  int rank_ = 0;
  bool symbolic_ = false;
};

// Contiguous device memory that somebody else owns, aligned to its element size. Front ends stage
// strided tensors, so operators and kernels never see strides. The default is an absent tensor.
struct Tensor {
  void* data = nullptr;  // Null while a call is only being planned.
  DType dtype = DType::kUndefined;
  Shape shape;
  std::string_view name;  // The argument, as the caller knows it.

  bool present() const { return dtype != DType::kUndefined; }
  int rank() const { return shape.rank(); }
  Size numel() const { return shape.numel(); }
  Size bytes() const { return numel() * size_of(dtype); }

  template <class T>
  T* as() const {
    return static_cast<T*>(data);
  }
};

ANYNPU_API std::ostream& operator<<(std::ostream& out, Sizes sizes);
ANYNPU_API std::ostream& operator<<(std::ostream& out, const Shape& shape);
// Its name and its shape.
ANYNPU_API std::ostream& operator<<(std::ostream& out, const Tensor& tensor);

}  // namespace anynpu::ops
