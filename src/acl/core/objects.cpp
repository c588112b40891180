#include "acl/core/objects.h"

#include <algorithm>

#include "runtime/error.h"

namespace anynpu::acl {
namespace {

// Beyond any memory, and small enough that counting it in bytes cannot overflow.
constexpr int64_t kMaxStorageElements = int64_t{1} << 48;

// These only name the axes. The others rearrange the elements.
bool is_plain(aclFormat format) {
  constexpr std::array kPlain{ACL_FORMAT_ND,   ACL_FORMAT_NC,   ACL_FORMAT_NCL,   ACL_FORMAT_NCHW,
                              ACL_FORMAT_NHWC, ACL_FORMAT_HWCN, ACL_FORMAT_NCDHW, ACL_FORMAT_NDHWC};
  return std::ranges::find(kPlain, format) != kPlain.end();
}

std::string describe(const View& view) {
  std::string strides;
  for (int axis = 0; axis < view.shape.rank(); ++axis) {
    strides += concat(axis > 0 ? ", " : "", view.strides[axis]);
  }
  return concat("shape ", view.shape, ", strides [", strides, "] and offset ", view.offset);
}

}  // namespace

bool View::contiguous() const {
  if (shape.numel() == 0) return true;
  int64_t expected = 1;
  for (int axis = shape.rank() - 1; axis >= 0; --axis) {
    if (shape[axis] != 1 && strides[axis] != expected) return false;
    expected *= shape[axis];
  }
  return true;
}

Extent View::checked_extent(std::string_view argument) const {
  const int64_t element_bytes = ops::size_of(to_dtype(type));
  if (element_bytes == 0) {
    fail(ErrorCode::kType, argument, " has the unsupported aclDataType ", static_cast<int>(type));
  }
  if (!is_plain(format)) {
    fail(ErrorCode::kType, argument, " must have the format ND, got aclFormat ",
         static_cast<int>(format));
  }
  if (shape.numel() == 0) return {};

  int64_t lowest = offset;
  int64_t highest = offset;
  bool overflow = false;
  for (int axis = 0; axis < shape.rank(); ++axis) {
    int64_t reach = 0;
    overflow |= __builtin_mul_overflow(int64_t{shape[axis]} - 1, strides[axis], &reach);
    int64_t& bound = reach < 0 ? lowest : highest;
    overflow |= __builtin_add_overflow(bound, reach, &bound);
  }
  const int64_t storage = storage_elements.value_or(kMaxStorageElements);
  if (overflow || lowest < 0 || highest >= storage) {
    fail(ErrorCode::kParam, argument, " must lie inside its storage of ", storage,
         " elements, got ", describe(*this));
  }
  return {lowest * element_bytes, (highest + 1) * element_bytes};
}

void View::check_writable(std::string_view argument) const {
  for (int axis = 0; axis < shape.rank(); ++axis) {
    if (shape.numel() > 0 && shape[axis] > 1 && strides[axis] == 0) {
      fail(ErrorCode::kParam, argument, " is written, so its elements must be distinct, got ",
           describe(*this));
    }
  }
}

}  // namespace anynpu::acl
