#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <iosfwd>
#include <span>

#include "ops/core/dtype.h"
#include "runtime/export.h"

namespace anynpu::ops {

class ANYNPU_API Shape {
 public:
  // Above Ascend's 8, which is a chip rule that users can switch off.
  static constexpr int kMaxRank = 12;

  Shape() = default;
  // Throws for a negative size, a rank above kMaxRank, or more elements than memory can address.
  explicit Shape(std::span<const int64_t> sizes);
  Shape(std::initializer_list<int64_t> sizes) : Shape(std::span(sizes.begin(), sizes.size())) {}

  int rank() const { return rank_; }
  int64_t numel() const { return numel_; }
  std::span<const int64_t> sizes() const { return {sizes_.data(), static_cast<size_t>(rank_)}; }
  // A negative axis counts from the end.
  int64_t operator[](int axis) const { return sizes_[axis < 0 ? axis + rank_ : axis]; }
  Shape with_size(int axis, int64_t size) const;

  bool operator==(const Shape&) const = default;

 private:
  std::array<int64_t, kMaxRank> sizes_{};
  int64_t numel_ = 1;
  int rank_ = 0;
};

ANYNPU_API std::ostream& operator<<(std::ostream& out, const Shape& shape);

// Contiguous device memory that somebody else owns, aligned to its element size. Front ends stage
// strided tensors, so operators and kernels never see strides. The default is an absent tensor.
struct Tensor {
  void* data = nullptr;  // Null while a call is only being planned.
  DType dtype = DType::kUndefined;
  Shape shape;

  bool present() const { return dtype != DType::kUndefined; }
  int64_t bytes() const { return shape.numel() * size_of(dtype); }

  template <class T>
  T* as() const {
    return static_cast<T*>(data);
  }
};

}  // namespace anynpu::ops
