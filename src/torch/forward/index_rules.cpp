// Which arguments of PyTorch's operators hold indices, and what bounds them. A rule runs before the
// operator's own checks, so it leaves alone a call that those will refuse.

#include <ATen/ExpandUtils.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/where.h>
#include <c10/util/accumulate.h>

#include <algorithm>
#include <array>
#include <optional>

#include "torch/forward/index_guard.h"

namespace anynpu::backend {
namespace {

using ops::IndexRange;

constexpr std::string_view kElementOutOfBounds =
    "index {value} is out of bounds for {bound} elements";
constexpr std::string_view kRowOutOfBounds =
    "index {value} is out of bounds for {bound} embeddings";
constexpr std::string_view kClassOutOfBounds =
    "target {value} is out of bounds for {bound} classes";

IndexRange between(int64_t low, int64_t end, int64_t bound) {
  return {.low = low, .end = end, .bound = bound, .exempt = low};
}
IndexRange below(int64_t size) { return between(0, size, size); }
IndexRange up_to(int64_t size) { return between(0, size + 1, size); }
// A negative index counts from the end.
IndexRange wrapping(int64_t size) { return between(-size, size, size); }
IndexRange below_or(int64_t size, int64_t exempt) {
  return {.end = size, .bound = size, .exempt = exempt};
}

// A tensor without axes counts as one of size 1.
std::optional<int64_t> size_along(const at::Tensor& tensor, int64_t dim) {
  const int64_t rank = std::max<int64_t>(tensor.dim(), 1);
  if (dim < -rank || dim >= rank) return std::nullopt;
  return tensor.dim() == 0 ? 1 : tensor.size(dim);
}

template <IndexRange (*range)(int64_t)>
void along_dim(IndexScreen& call) {
  const std::optional<int64_t> size = size_along(call.tensor("self"), call["dim"].toInt());
  if (size && call.tensor("index").element_size() > 1) {
    call.replace("index", range(*size), kIndexOutOfBounds);
  }
}

void for_each_axis(IndexScreen& call) {
  const at::Tensor& self = call.tensor("self");
  const c10::impl::GenericList list = call["indices"].toList().copy();
  int64_t axis = 0;
  for (size_t i = 0; i < list.size() && axis < self.dim(); ++i) {
    const at::Tensor index = list.get(i).isTensor() ? list.get(i).toTensor() : at::Tensor();
    const bool is_mask = index.defined() && index.element_size() == 1;
    if (index.defined() && !is_mask) {
      list.set(i, call.add(index, wrapping(self.size(axis)), kIndexOutOfBounds));
    }
    axis += is_mask ? index.dim() : 1;
  }
  call["indices"] = list;
}

void flattened(IndexScreen& call) {
  call.replace("index", wrapping(call.tensor("self").numel()), kElementOutOfBounds);
}

void rows_of(IndexScreen& call, std::string_view table) {
  if (call.tensor(table).dim() != 2) return;
  call.replace("indices", below(call.tensor(table).size(0)), kRowOutOfBounds);
}

void rows_of_gradient(IndexScreen& call) {
  call.replace("indices", below(call["num_weights"].toInt()), kRowOutOfBounds);
}

void bag_offsets(IndexScreen& call) {
  if (call.tensor("offsets").dim() != 1) return;
  IndexRange range = up_to(call.tensor("indices").numel());
  range.offsets = true;
  call.replace(
      "offsets", range,
      "offset {value} is out of bounds: offsets must start at 0, never decrease, and be at "
      "most the {bound} indices");
}

void bags(IndexScreen& call) {
  rows_of(call, "weight");
  bag_offsets(call);
}

void bags_of_gradient(IndexScreen& call) {
  rows_of_gradient(call);
  bag_offsets(call);
}

void likelihood_targets(IndexScreen& call) {
  const at::Tensor& self = call.tensor("self");
  if (self.dim() == 0) return;
  call.replace(
      "target", below_or(self.size(self.dim() == 1 ? 0 : 1), call["ignore_index"].toInt()),
      "target {value} is out of bounds for the {bound} classes of nll_loss or cross_entropy");
}

template <int64_t kLowest>
void margin_targets(IndexScreen& call) {
  const int64_t classes = size_along(call.tensor("self"), -1).value_or(0);
  call.replace("target", between(kLowest, classes, classes), kClassOutOfBounds);
}

// What lies beyond a sequence's length is padding, and may be anything.
void sequence_targets(IndexScreen& call) {
  const at::Tensor &targets = call.tensor("targets"), &log_probs = call.tensor("log_probs");
  const c10::IValue& given = call["target_lengths"];
  at::Tensor lengths =
      given.isTensor() ? given.toTensor() : at::tensor(given.toIntVector(), at::kLong);
  const bool padded = targets.dim() == 2 && targets.size(0) == lengths.numel();
  if (log_probs.dim() != 3 || (!padded && targets.dim() != 1)) return;
  lengths = (padded ? lengths.reshape({-1, 1}) : lengths.sum()).to(targets.device());
  const at::Tensor used = at::arange(targets.size(-1), lengths.options()).lt(lengths);
  call["targets"] = call.add(targets.mul(used), below(log_probs.size(2)), kClassOutOfBounds);
}

void unpooled(IndexScreen& call) {
  const int64_t size = c10::multiply_integers(call["output_size"].toIntVector());
  call.replace("indices", below(size), kElementOutOfBounds);
}

template <int64_t kAxes>
void pooled(IndexScreen& call) {
  const c10::IntArrayRef sizes = call.tensor("self").sizes();
  if (std::ssize(sizes) <= kAxes) return;
  const int64_t size = c10::multiply_integers(sizes.slice(sizes.size() - kAxes));
  call.replace("indices", below(size), kElementOutOfBounds);
}

void pivots_of(IndexScreen& call, std::string_view pivots, std::string_view factors) {
  const int64_t rows = size_along(call.tensor(factors), -2).value_or(0);
  if (rows == 0) return;
  call.replace(pivots, between(1, rows + 1, rows),
               "pivot {value} is out of bounds: pivots count from 1 to {bound}");
}

void unpacked_pivots(IndexScreen& call) {
  if (call["unpack_pivots"].toBool()) pivots_of(call, "LU_pivots", "LU_data");
}

// The sign of a pivot tells the size of its block.
void signed_pivots(IndexScreen& call) {
  const at::Tensor pivots = call.tensor("pivots"), rows = pivots.abs();
  call["pivots"] = rows;
  pivots_of(call, "pivots", "LD");
  call.launch();
  call["pivots"] = at::where(call.tensor("pivots").eq(rows), pivots, call.tensor("pivots"));
}

void sorted_order(IndexScreen& call) {
  const int64_t size = size_along(call.tensor("sorted_sequence"), -1).value_or(0);
  call.replace("sorter", below(size), kIndexOutOfBounds);
}

void segment_offsets(IndexScreen& call) {
  if (const auto size = size_along(call.tensor("data"), call["axis"].toInt())) {
    call.replace("offsets", up_to(*size), "offset {value} is out of bounds for {bound} elements");
  }
}

void repeats(IndexScreen& call) {
  const at::Tensor given = call.tensor("repeats");
  const int64_t size = call["output_size"].toOptional<int64_t>().value_or(-1);
  const bool has_integers = given.scalar_type() == at::kLong || given.scalar_type() == at::kInt;
  if (given.dim() != 1 || given.numel() == 0 || !has_integers) return;
  if (size < 0) return call.replace("repeats", below(INT64_MAX), "repeat {value} is negative");
  const at::Tensor each =
      call.add(given, up_to(size), "repeat {value} is out of bounds for an output_size of {bound}");
  call.launch();
  const at::Tensor total = each.sum();
  const at::Tensor safe =
      call.add(total, between(size, size + 1, size),
               "the repeats must add up to the output_size {bound}, got {value}");
  call.launch();
  if (safe.is_same(total)) return;
  const at::Tensor all_first = at::arange(given.numel(), given.options()).eq(0).mul(size);
  call["repeats"] = at::where(safe.eq(total), each, all_first.to(given.scalar_type()));
}

void enough_source(IndexScreen& call) {
  const at::Tensor &self = call.tensor("self"), mask = call.tensor("mask");
  if (mask.scalar_type() != at::kBool || !at::is_expandable_to(mask.sizes(), self.sizes())) return;
  const int64_t size = call.tensor("source").numel();
  if (size >= self.numel()) return;
  const at::Tensor count = mask.expand(self.sizes()).sum();
  const at::Tensor safe =
      call.add(count, up_to(size),
               "the mask picks {value} elements, which is out of bounds for the {bound} of source");
  call.launch();
  if (!safe.is_same(count)) call["mask"] = mask.logical_and(safe.eq(count));
}

constexpr auto kIndexRules = std::to_array<IndexRule>({
    {"index", for_each_axis},
    {"_index_put_impl", for_each_axis},
    {"index_select", along_dim<below>},
    {"index_add", along_dim<below>},
    {"index_copy", along_dim<below>},
    {"index_reduce", along_dim<below>},
    {"index_fill", along_dim<wrapping>},
    {"gather", along_dim<below>},
    {"scatter", along_dim<below>},
    {"scatter_add", along_dim<below>},
    {"scatter_reduce", along_dim<below>},
    {"take", flattened},
    {"put", flattened},
    {"masked_scatter", enough_source},
    {"repeat_interleave", repeats},
    {"searchsorted", sorted_order},
    {"segment_reduce", segment_offsets},
    {"_segment_reduce_backward", segment_offsets},

    {"embedding_renorm", [](IndexScreen& call) { rows_of(call, "self"); }},
    {"embedding_dense_backward", rows_of_gradient},
    {"_embedding_bag", bags},
    {"_embedding_bag_forward_only", bags},
    {"_embedding_bag_per_sample_weights_backward", bags},
    {"_embedding_bag_backward", bags_of_gradient},
    {"_embedding_bag_dense_backward", rows_of_gradient},

    {"nll_loss_forward", likelihood_targets},
    {"nll_loss_backward", likelihood_targets},
    {"nll_loss2d_forward", likelihood_targets},
    {"nll_loss2d_backward", likelihood_targets},
    {"multi_margin_loss", margin_targets<0>},
    {"multi_margin_loss_backward", margin_targets<0>},
    {"multilabel_margin_loss_forward", margin_targets<-1>},
    {"multilabel_margin_loss_backward", margin_targets<-1>},
    {"_ctc_loss", sequence_targets},
    {"_ctc_loss_backward", sequence_targets},

    {"max_unpool2d", unpooled},
    {"max_unpool3d", unpooled},
    {"max_pool2d_with_indices_backward", pooled<2>, true},
    {"max_pool3d_with_indices_backward", pooled<3>, true},
    {"adaptive_max_pool2d_backward", pooled<2>, true},
    {"adaptive_max_pool3d_backward", pooled<3>, true},
    {"fractional_max_pool2d_backward", pooled<2>, true},
    {"fractional_max_pool3d_backward", pooled<3>, true},

    {"linalg_lu_solve", [](IndexScreen& call) { pivots_of(call, "pivots", "LU"); }},
    {"linalg_ldl_solve", signed_pivots},
    {"lu_unpack", unpacked_pivots},
});

}  // namespace

const IndexRule* index_rule_of(std::string_view family) {
  family.remove_prefix(family.find("::") + 2);
  const auto* found = std::ranges::find(kIndexRules, family, &IndexRule::op);
  return found != kIndexRules.end() ? found : nullptr;
}

}  // namespace anynpu::backend
