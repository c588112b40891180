#pragma once

#include <atomic>
#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "aclnn/acl_meta.h"
#include "ops/cast/strided_copy.h"
#include "ops/core/tensor.h"

// The objects that operators take as arguments.
namespace anynpu::acl {

// DType::kUndefined for a number that is out of its range.
// A float4 tensor counts single values here, where ours counts pairs.
constexpr ops::DType to_dtype(aclDataType type) {
  return 0 <= type && type < ACL_FLOAT4_E2M1 ? static_cast<ops::DType>(type)
                                             : ops::DType::kUndefined;
}

// Bytes [begin, end) from a tensor's address.
struct Extent {
  int64_t begin = 0;
  int64_t end = 0;
};

// Where a tensor's elements lie, as its creator stated it.
struct View {
  aclDataType type;
  aclFormat format;
  ops::Shape shape;
  ops::Strides strides;
  int64_t offset;
  std::optional<int64_t> storage_elements;

  bool contiguous() const;
  // Throws unless kernels can work with the view and it lies inside its storage.
  Extent checked_extent(std::string_view argument) const;
  // Throws if the view repeats elements by a stride of 0.
  void check_writable(std::string_view argument) const;
};

struct TensorObject {
  static constexpr std::string_view kKind = "aclTensor";
  TensorObject(const View& geometry, void* data) : view(geometry), address(data) {}

  const View view;
  std::atomic<void*> address;
};

struct IntArrayObject : std::vector<int64_t> {
  static constexpr std::string_view kKind = "aclIntArray";
  using vector::vector;
};

}  // namespace anynpu::acl
