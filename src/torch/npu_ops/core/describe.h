#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <string_view>
#include <vector>

#include "ops/core/tensor.h"

// PyTorch's dtypes and sizes as those of src/ops, and back.
namespace anynpu::backend {

using at::Tensor;
using ops::DType;
using ops::Shape;
using ops::Size;
using ops::Sizes;
using enum ops::DType;

// kUndefined for a dtype that Ascend does not have.
DType to_dtype(c10::ScalarType dtype);
c10::ScalarType to_scalar_type(DType dtype);

// An `int` argument that names a dtype takes a torch.dtype, which arrives as its ScalarType, or one
// of torch_npu's codes, which are 256 more than the aclDataType. A quantised dtype stands for its
// integers. kUndefined if the number names nothing.
DType dtype_named(int64_t number);

inline bool is_float(DType dtype) {
  return dtype == kFloat32 || dtype == kFloat16 || dtype == kBFloat16;
}

// The SymInts of one call.
class TracedSizes final : public ops::Symbols {
 public:
  Size size_of(c10::SymInt value);
  c10::SymInt value_of(Size size) const;

  size_t count() const override { return values_.size(); }
  Size apply(Size::Operation operation, Size a, Size b) override;
  bool holds(Size::Relation relation, Size a, Size b) override;
  int64_t fix(Size size) override { return value_of(size).guard_int(__FILE__, __LINE__); }
  void print(std::ostream& out, Size size) const override { out << value_of(size); }

 private:
  std::vector<c10::SymInt> values_;
};

// For a call that runs, and so has no symbols.
inline c10::IntArrayRef plain(Sizes sizes) {
  return {reinterpret_cast<const int64_t*>(sizes.data()), sizes.size()};
}
inline c10::IntArrayRef plain(const Shape& shape) { return plain(shape.sizes()); }

}  // namespace anynpu::backend
