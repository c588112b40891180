#include "torch/forward/index_guard.h"

#include <ATen/Context.h>
#include <ATen/ops/aminmax.h>
#include <ATen/ops/empty_like.h>
#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>
#include <utility>

#include "ops/core/kernel.h"
#include "runtime/error.h"

namespace anynpu::backend {
namespace {

thread_local std::string_view t_outer_operator;

// The same values, without the repeats of a broadcast, in one axis or dense in some order.
at::Tensor distinct_elements(const at::Tensor& indices) {
  if (indices.dim() <= 1 || indices.is_non_overlapping_and_dense()) return indices;
  c10::DimVector sizes(indices.sizes());
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    if (indices.strides()[axis] == 0) sizes[axis] = 1;
  }
  at::Tensor distinct = indices.as_strided(sizes, indices.strides());
  return distinct.is_non_overlapping_and_dense() ? distinct : distinct.contiguous();
}

bool is_plainly_within(const at::Tensor& indices, const ops::IndexRange& range) {
  constexpr int64_t kWorthAKernel = 4096;
  if (range.offsets || indices.numel() < kWorthAKernel) return false;
  const auto [least, most] = at::aminmax(indices);
  return least.item<int64_t>() >= range.low && most.item<int64_t>() < range.end;
}

}  // namespace

IndexScreen::IndexScreen(std::string_view op, const c10::FunctionSchema& schema, Stream& stream,
                         torch::jit::Stack& stack)
    : op_(op),
      schema_(schema),
      stream_(stream),
      values_(std::span(stack).last(schema.arguments().size())) {}

c10::IValue& IndexScreen::operator[](std::string_view argument) const {
  const std::optional<int> position = schema_.argumentIndexWithName(argument);
  if (!position) fail(ErrorCode::kInternal, schema_.name(), " has no argument ", argument);
  return values_[*position];
}

at::Tensor IndexScreen::add(const at::Tensor& indices, const ops::IndexRange& range,
                            std::string_view rule) {
  if (!indices.defined() || indices.numel() == 0) return indices;
  const c10::ScalarType dtype = indices.scalar_type();
  if (dtype != at::kLong && dtype != at::kInt && dtype != at::kByte) return indices;
  if (range.end <= range.low) {
    throw Error(ErrorDomain::kOps, ErrorCode::kValue,
                concat(op_, ": every index is out of bounds for a dimension of size 0"));
  }

  at::Tensor distinct = distinct_elements(indices);
  const ops::IndexList list{.data = distinct.const_data_ptr(),
                            .count = distinct.numel(),
                            .stride = distinct.dim() == 1 ? distinct.stride(0) : 1,
                            .width = distinct.element_size(),
                            .range = range};
  if (distinct.is_cpu()) {
    if (is_plainly_within(distinct, range)) return indices;
    for (int64_t i = 0; i < list.count; ++i) {
      if (!list.is_valid(i)) throw reported_error(op_, rule, list[i], range.bound);
    }
    return indices;
  }

  if (held_.size() == 2 * kernel_.parts.size()) launch();
  at::Tensor safe = range.offsets ? distinct.clone() : at::empty_like(distinct);
  kernel_.parts.at(held_.size() / 2) = {
      .list = list, .safe = safe.mutable_data_ptr(), .report = make_reporter(stream_, op_, rule)};
  kernel_.count = std::max(kernel_.count, list.count);
  held_.append({std::move(distinct), safe});
  return safe.sizes() == indices.sizes() ? safe : safe.expand(indices.sizes());
}

void IndexScreen::replace(std::string_view argument, const ops::IndexRange& range,
                          std::string_view rule) {
  if (c10::IValue& value = (*this)[argument]; value.isTensor()) {
    value = add(value.toTensor(), range, rule);
  }
}

void IndexScreen::launch() {
  if (held_.empty()) return;
  ops::launch_kernel(std::exchange(kernel_, {}), op_, stream_);
  held_.clear();
}

bool IndexScreen::try_copy_slices(std::string_view rule) {
  constexpr int64_t kMaxElements = 1 << 17;
  const at::Tensor &self = tensor("self"), &index = tensor("index"), &source = tensor("source");
  const int64_t rank = self.dim();
  const int64_t given = (*this)["dim"].toInt();
  const int64_t dim = given < 0 ? given + rank : given;
  if (self.is_cpu() || rank > ops::CopySlices::kMaxRank || dim < 0 || dim >= rank ||
      source.dim() != rank || source.dtype() != self.dtype() || self.element_size() > 8 ||
      source.numel() == 0 || source.numel() > kMaxElements || self.numel() == 0 ||
      index.scalar_type() != at::kLong || index.dim() != 1 || !index.is_contiguous() ||
      self.is_alias_of(source) || self.is_alias_of(index) ||
      at::globalContext().deterministicAlgorithms()) {
    return false;
  }
  ops::CopySlices copy{.count = static_cast<int32_t>(source.numel()),
                       .dim = static_cast<int>(dim),
                       .source = source.const_data_ptr(),
                       .target = self.mutable_data_ptr(),
                       .width = self.element_size(),
                       .index = index.const_data_ptr<int64_t>(),
                       .bound = self.size(dim),
                       .report = make_reporter(stream_, op_, rule)};
  for (int64_t axis = 0; axis < rank; ++axis) {
    const bool fits = source.size(axis) == (axis == dim ? index.numel() : self.size(axis));
    if (!fits || (self.stride(axis) == 0 && self.size(axis) > 1)) return false;
    copy.sizes.at(axis) = static_cast<uint32_t>(source.size(axis));
    copy.source_strides.at(axis) = source.stride(axis);
    copy.target_strides.at(axis) = self.stride(axis);
  }
  ops::launch_kernel(copy, op_, stream_);
  return true;
}

OuterOperator::OuterOperator(std::string_view op) : outer_(t_outer_operator) {
  if (outer_.empty()) t_outer_operator = op;
}

OuterOperator::~OuterOperator() { t_outer_operator = outer_; }

void GuardedKernel::adopt(const IndexRule& rule) {
  if (rule.trusts_autograd && torch::autograd::get_current_graph_task_id() >= 0) return;
  rule_ = &rule;
  name_ = t_outer_operator.empty() ? op_.schema().name() : t_outer_operator;
}

bool GuardedKernel::screen(Stream& stream, torch::jit::Stack& stack) const {
  const c10::FunctionSchema& schema = op_.schema();
  IndexScreen call(name_, schema, stream, stack);
  if (schema.name() == "aten::index_copy_" && call.try_copy_slices(kIndexOutOfBounds)) {
    torch::jit::drop(stack, schema.arguments().size() - 1);  // The first is the result.
    return false;
  }
  rule_->screen(call);
  call.launch();
  return true;
}

}  // namespace anynpu::backend
