#include "torch/distributed/limits.h"

#include <algorithm>
#include <array>

#include "runtime/rule_table.h"
#include "runtime/text.h"

namespace anynpu::hccl {
namespace {

constexpr std::array kCarriedDtypes{at::kFloat,  at::kBFloat16,      at::kHalf,       at::kDouble,
                                    at::kLong,   at::kInt,           at::kShort,      at::kChar,
                                    at::kByte,   at::kBool,          at::kUInt16,     at::kUInt32,
                                    at::kUInt64, at::kFloat8_e4m3fn, at::kFloat8_e5m2};

bool has_layout(const at::Tensor& tensor, Layout layout) {
  // check_tensors() refuses the others in every mode.
  if (tensor.layout() != c10::kStrided || tensor.is_nested()) return true;
  return layout == Layout::kDense ? tensor.is_non_overlapping_and_dense()
                                  : tensor.is_contiguous(tensor.suggest_memory_format());
}

}  // namespace

void check_carried(std::string_view op, at::TensorList tensors, Layout layout) {
  for (const at::Tensor& tensor : tensors) {
    if (!has_layout(tensor, layout)) {
      refuse(rules::kHcclContiguous,
             concat("Tensors must be ",
                    layout == Layout::kDense ? "non-overlapping and dense" : "contiguous", ": ", op,
                    " got shape ", tensor.sizes(), " with strides ", tensor.strides()),
             ErrorDomain::kDist, ErrorCode::kType);
    }
    if (std::ranges::find(kCarriedDtypes, tensor.scalar_type()) == kCarriedDtypes.end()) {
      refuse(rules::kHcclDtype,
             concat("Unsupported data type for HCCL process group: ", op, " got ",
                    tensor.scalar_type()),
             ErrorDomain::kDist, ErrorCode::kNotSupported);
    }
  }
}

void check_scattered_sizes(at::TensorList inputs, const at::Tensor& output) {
  for (const at::Tensor& input : inputs) {
    if (input.is_nested() || output.is_nested() || input.sizes() == output.sizes()) continue;
    refuse(rules::kHcclScatterSize,
           concat("scatter: invalid tensor size (expected ", output.sizes(), ", got ",
                  input.sizes(), ")"),
           ErrorDomain::kDist);
  }
}

}  // namespace anynpu::hccl
