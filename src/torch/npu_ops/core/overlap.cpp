#include "torch/npu_ops/core/overlap.h"

#include <algorithm>
#include <utility>

#include "torch/trace/accesses.h"

namespace anynpu::backend {
namespace {

bool is_symbolic(const at::Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->has_symbolic_sizes_strides();
}

bool has_own_data(const at::Tensor& tensor) {
  return tensor.is_privateuseone() && tensor.has_storage() && !tensor._is_zerotensor() &&
         !tensor.key_set().has_any(c10::python_ks.add(c10::DispatchKey::Functionalize));
}

std::pair<const char*, const char*> extent_of(const at::Tensor& tensor) {
  int64_t last = 0;
  for (int64_t axis = 0; axis < tensor.dim(); ++axis) {
    last += (tensor.size(axis) - 1) * tensor.stride(axis);
  }
  const auto* first = static_cast<const char*>(tensor.const_data_ptr());
  return {first, first + (last + 1) * tensor.element_size()};
}

}  // namespace

bool overlaps_itself(const at::Tensor& tensor) {
  if (is_symbolic(tensor) || tensor.is_contiguous()) return false;
  c10::SmallVector<std::pair<int64_t, int64_t>, 8> axes;
  for (int64_t axis = 0; axis < tensor.dim(); ++axis) {
    if (tensor.size(axis) > 1) axes.emplace_back(tensor.stride(axis), tensor.size(axis));
  }
  std::ranges::sort(axes);
  int64_t last = 0;
  for (const auto& [stride, size] : axes) {
    if (stride <= last) return true;
    last += (size - 1) * stride;
  }
  return false;
}

bool overlap(const at::Tensor& a, const at::Tensor& b) {
  if (a.sym_numel().maybe_as_int() == 0 || b.sym_numel().maybe_as_int() == 0) return false;
  if (!has_own_data(a) || !has_own_data(b)) return a.is_same(b);
  const auto [a_begin, a_end] = extent_of(a);
  const auto [b_begin, b_end] = extent_of(b);
  return std::less<>()(a_begin, b_end) && std::less<>()(b_begin, a_end) &&
         bytes_of(a).overlaps(bytes_of(b));
}

}  // namespace anynpu::backend
