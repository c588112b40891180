// npu_grouped_matmul. On the GPU, bfloat16 goes through PyTorch's grouped GEMM and the group sizes
// stay on the device. Everything else reads them and multiplies group by group.

#include <ATen/ops/_grouped_mm.h>
#include <ATen/ops/cat.h>

#include <algorithm>
#include <deque>
#include <vector>

#include "ops/groups/groups.h"
#include "runtime/hooks.h"
#include "runtime/rule_table.h"
#include "torch/device/streams.h"
#include "torch/graph/graph.h"
#include "torch/npu_ops/define.h"
#include "torch/npu_ops/groups.h"
#include "torch/npu_ops/layer.h"
#include "torch/npu_ops/quantize.h"
#include "torch/npu_ops/types.h"

namespace anynpu::backend {
namespace {

using MaybeList = std::optional<at::TensorList>;
using Tensors = std::vector<Tensor>;

constexpr const char* kName = "npu_grouped_matmul";
constexpr int64_t kMaxGroups = 1024;
constexpr int64_t kMaxListed = 128;

// The values of group_type.
enum class Split : int8_t { kNone = -1, kRows = 0, kAlongK = 2 };

// What the two overloads have in common.
struct Arguments {
  at::TensorList x, weight;
  MaybeList bias, scale, offset, antiquant_scale, antiquant_offset, per_token_scale;
  MaybeList activation_input, activation_quant_scale, activation_quant_offset;
  Tensor group_list;
  std::optional<std::vector<int64_t>> group_ends;  // In place of group_list.
  GroupListType group_list_type = GroupListType::kEnds;
  Split split = Split::kRows;
  int64_t split_item = 0;
  int64_t act_type = 0;
  MaybeInt output_dtype;
};

bool is_given(const MaybeList& list) { return list.has_value() && !list->empty(); }

bool is_transposed(const Tensor& matrix) { return matrix.mT().is_contiguous(); }

// With rows that are contiguous and aligned to 16 bytes, as the grouped GEMM needs.
Tensor with_aligned_rows(const Tensor& matrix) {
  const auto is_whole = [](int64_t stride) { return stride % 8 == 0; };
  const bool ready = matrix.stride(-1) == 1 && matrix.stride(-2) >= matrix.size(-1) &&
                     std::ranges::all_of(matrix.strides().slice(0, matrix.dim() - 1), is_whole) &&
                     reinterpret_cast<uintptr_t>(matrix.const_data_ptr()) % 16 == 0;
  return ready ? matrix : matrix.clone(c10::MemoryFormat::Contiguous);
}

class GroupedMatmul {
 public:
  explicit GroupedMatmul(const Arguments& arguments)
      : in_(arguments), x_(first_of(arguments.x)), op_(kName, "x", x_) {
    check_options();
    check_inputs();
    check_weights();
    check_group_list();
    check_result();
  }

  Tensors run() {
    if (must_run_at_replay()) return {run_at_each_replay()};
    if (in_.split == Split::kAlongK) return along_k();
    if (takes_pairs()) return pair_by_pair();
    return fits_grouped_gemm(x_.size(1)) ? Tensors{rows_at_once()} : rows_by_group();
  }

 private:
  static const Tensor& first_of(at::TensorList x) {
    if (x.empty()) fail(ErrorCode::kValue, kName, ": x must hold a tensor, got an empty list");
    return x.front();
  }

  bool single_result() const { return in_.split_item >= 2; }
  bool has_groups() const { return in_.group_list.defined() || in_.group_ends.has_value(); }
  // Whether x has a tensor for each group.
  bool takes_pairs() const { return in_.x.size() > 1 || !has_groups(); }
  bool stacked() const { return layers_.front().weight.dim() == 3; }
  int64_t outputs() const { return layers_.front().outputs(); }
  int64_t split_length() const { return x_.size(in_.split == Split::kAlongK ? 1 : 0); }

  int64_t group_count() const {
    if (in_.split == Split::kAlongK) return in_.group_list.size(0);
    return stacked() ? layers_.front().weight.size(0) : std::ssize(layers_);
  }

  Layer layer_of(int64_t group) const {
    return stacked() ? layers_.front().expert(group) : layers_[group];
  }

  // Ascend's kernel reads group_list on the device, so graphs may capture it.
  bool must_run_at_replay() const {
    const bool along_k = in_.split == Split::kAlongK;
    return graph_of(peek_current_stream(x_.device().index())) != nullptr &&
           in_.group_list.defined() && single_result() && (along_k || !takes_pairs()) &&
           !fits_grouped_gemm(x_.size(along_k ? 0 : 1));
  }

  Tensor run_at_each_replay() const {
    const auto lists = std::make_shared<std::deque<Tensors>>();
    Arguments kept = in_;
    kept.x = lists->emplace_back(in_.x.vec());
    kept.weight = lists->emplace_back(in_.weight.vec());
    for (MaybeList* list : {&kept.bias, &kept.scale, &kept.antiquant_scale, &kept.antiquant_offset,
                            &kept.per_token_scale}) {
      if (list->has_value()) *list = lists->emplace_back((*list)->vec());
    }
    Tensor y = in_.split == Split::kAlongK ? x_.new_empty({group_count(), x_.size(0), outputs()})
                                           : x_.new_empty({x_.size(0), outputs()}, result_);
    run_at_replay(current_stream(x_.device().index()), kName, [lists, kept, out = y.detach()] {
      out.copy_(GroupedMatmul(kept).run().front());
    });
    return y;
  }

  std::vector<Group> read_groups(int64_t total) const {
    const std::vector<int64_t> list = in_.group_ends ? *in_.group_ends : op_.read(in_.group_list);
    return to_groups(op_, "group_list", list, in_.group_list_type, total);
  }

  // The element of an optional list that goes with element `index` of a list of `count`.
  Tensor pick(std::string_view argument, const MaybeList& list, size_t index, size_t count) const {
    if (!is_given(list)) return {};
    op_.check(list->size() == count, argument, " must hold ", count, " tensors, got ",
              list->size());
    return (*list)[index];
  }

  Tensor token_scale(size_t input) const {
    return pick("per_token_scale", in_.per_token_scale, input, in_.x.size());
  }

  void check_options() const {
    op_.unsupported("offset", is_given(in_.offset));
    op_.unsupported("activation_input", is_given(in_.activation_input));
    op_.unsupported("activation_quant_scale", is_given(in_.activation_quant_scale));
    op_.unsupported("activation_quant_offset", is_given(in_.activation_quant_offset));
    op_.check(0 <= in_.split_item && in_.split_item <= 3, "split_item must be 0 to 3, got ",
              in_.split_item);
    op_.check(in_.split != Split::kNone || !single_result(),
              "split_item must be 0 or 1 with group_type -1, got ", in_.split_item);
    op_.check(0 <= in_.act_type && in_.act_type <= 5 && in_.act_type != 3,
              "act_type must be 0, 1, 2, 4 or 5, got ", in_.act_type);
    op_.unsupported("act_type", in_.act_type != 0 && !is_given(in_.per_token_scale),
                    "without per_token_scale");
  }

  void check_inputs() const {
    op_.expect("x", x_, {at::kFloat, at::kHalf, at::kBFloat16, at::kChar});
    op_.unsupported("per_token_scale", x_.is_floating_point() && is_given(in_.per_token_scale),
                    "with float inputs");
    for (size_t i = 0; i < in_.x.size(); ++i) {
      const Tensor& x = in_.x[i];
      op_.expect("x", x, {x_.scalar_type()});
      op_.expect_rank("x", x, 2, in_.split == Split::kNone ? 6 : 2);
      op_.expect_if_given("per_token_scale", token_scale(i), {at::kFloat}, {{x.size(-2)}});
      limit_inner_axis(op_, "x", x);
      const bool as_expected = in_.split == Split::kAlongK ? is_transposed(x) || !x.is_contiguous()
                                                           : x.is_contiguous() || !is_transposed(x);
      op_.limit(rules::kGroupedMatmulForm, as_expected, "x has strides ", x.strides());
    }
  }

  void check_weights() {
    const size_t count = in_.weight.size();
    op_.check(count > 0, "weight must hold a tensor, got an empty list");
    for (size_t i = 0; i < count; ++i) {
      op_.expect_rank("weight", in_.weight[i], 2, count == 1 && in_.split == Split::kRows ? 3 : 2);
      layers_.push_back(
          {.weight = in_.weight[i],
           .bias = pick("bias", in_.bias, i, count),
           .scale = pick("scale", in_.scale, i, count),
           .antiquant_scale = pick("antiquant_scale", in_.antiquant_scale, i, count),
           .antiquant_offset = pick("antiquant_offset", in_.antiquant_offset, i, count)});
    }
    if (in_.split == Split::kAlongK) {
      op_.check(in_.x.size() == 1 && count == 1 && has_groups(),
                "group_type 2 takes one x, one weight and a group_list");
      op_.expect("weight", in_.weight.front(), kFloatTypes);
      op_.unsupported("bias", is_given(in_.bias), "with group_type 2");
    } else if (takes_pairs()) {
      op_.check(std::ssize(in_.x) == group_count(), "x must hold a tensor for each of the ",
                group_count(), " weights, or be one tensor with a group_list, got ", in_.x.size());
    }
    for (size_t i = 0; i < std::max(count, in_.x.size()); ++i) {
      const Layer& layer = layers_[std::min(i, count - 1)];
      const Tensor& x = in_.x[std::min(i, in_.x.size() - 1)];
      check_layer(op_, layer, x.scalar_type(), x.size(-1), "scale");
      op_.check(!single_result() || layer.outputs() == outputs(),
                "a single result needs the same N in each weight, got ", outputs(), " and ",
                layer.outputs());
    }
    op_.limit(rules::kMatmulSize, count <= kMaxListed, "weight holds ", count, " tensors");
  }

  void check_group_list() const {
    if (!has_groups()) return;
    op_.check(in_.split != Split::kNone, "group_list must be None with group_type -1");
    if (in_.group_ends) {
      op_.check(std::ssize(*in_.group_ends) == group_count(), "group_list must hold ",
                group_count(), " ends, got ", in_.group_ends->size());
    } else {
      const bool pairs = in_.group_list_type == GroupListType::kPairs;
      op_.unsupported("group_list_type 2", pairs && (in_.split != Split::kRows || takes_pairs()),
                      "unless one x is split into rows");
      op_.expect_rank("group_list", in_.group_list, 1, 2);
      const std::array<c10::SymInt, 2> shape{group_count(), 2};
      op_.expect("group_list", in_.group_list, {at::kLong}, {{shape.data(), pairs ? 2U : 1U}});
      op_.limit(rules::kGroupedMatmulForm, single_result(), "split_item is ", in_.split_item);
    }
    op_.limit(rules::kMatmulSize, group_count() <= kMaxGroups, "there are ", group_count(),
              " groups");
  }

  void check_result() {
    const c10::ScalarType input = x_.scalar_type();
    if (x_.is_floating_point()) {
      result_ = op_.dtype_argument("output_dtype", in_.output_dtype, input, {input});
      return;
    }
    result_ = op_.dtype_argument("output_dtype", in_.output_dtype, input,
                                 {at::kChar, at::kHalf, at::kBFloat16, at::kInt});
    op_.check(result_ == at::kInt || is_given(in_.scale), "int8 inputs need a scale");
    if (result_ != at::kInt) return;
    op_.unsupported("per_token_scale", is_given(in_.per_token_scale), "with an int32 result");
    for (const Layer& layer : layers_) op_.expect_if_given("bias", layer.bias, {at::kInt});
  }

  Tensor product(const Layer& layer, const Tensor& x, const Tensor& token_scales) const {
    const Tensor column = token_scales.defined() ? token_scales.unsqueeze(1) : Tensor();
    if (in_.act_type == 0) return layer.apply(x, result_, column);
    using enum Activation;
    constexpr std::array kByActType{kRelu, kTanhGelu, kGelu, kFastGelu, kSilu};
    return convert(activate(kByActType.at(in_.act_type - 1), layer.apply(x, at::kFloat, column)),
                   result_);
  }

  Tensors pair_by_pair() const {
    if (has_groups()) {
      for (const Group& group : read_groups(INT64_MAX)) {
        op_.check(group.size() == in_.x[group.index].size(0), "group_list gives group ",
                  group.index, ' ', group.size(), " rows, but its x has shape ",
                  in_.x[group.index].sizes());
      }
    }
    Tensors results;
    for (int64_t i = 0; i < std::ssize(in_.x); ++i) {
      results.push_back(product(layer_of(i), in_.x[i], token_scale(i)));
    }
    return single_result() ? Tensors{at::cat(results)} : results;
  }

  Tensors rows_by_group() const {
    const std::vector<Group> groups = read_groups(x_.size(0));
    const Tensor scales = token_scale(0);
    const auto multiply = [&](const Group& group) {
      return product(layer_of(group.index), group.of(x_),
                     scales.defined() ? group.of(scales) : scales);
    };
    if (!single_result()) {
      Tensors results(groups.size());
      std::ranges::transform(groups, results.begin(), multiply);
      return results;
    }

    const Tensor y = x_.new_empty({x_.size(0), outputs()}, result_);
    for (const Group& group : groups) {
      if (group.size() == 0) continue;
      const Layer layer = layer_of(group.index);
      if (layer.weight.is_floating_point() && !layer.bias.defined()) {
        multiply_into(group.of(y), group.of(x_), layer.weight);
      } else {
        group.of(y).copy_(multiply(group));
      }
    }
    y.slice(0, groups.empty() ? 0 : groups.back().end).zero_();
    return {y};
  }

  // `inner` is the length of the axis of x that is not split.
  bool fits_grouped_gemm(int64_t inner) const {
    return !op_.on_host() && x_.scalar_type() == at::kBFloat16 && single_result() &&
           in_.group_list.defined() && in_.group_list_type != GroupListType::kPairs &&
           (stacked() || in_.split == Split::kAlongK) && 0 < group_count() &&
           group_count() < kMaxGroups && x_.numel() > 0 && outputs() > 0 && inner % 8 == 0 &&
           outputs() % 8 == 0 && std::max({inner, split_length(), outputs()}) <= INT32_MAX;
  }

  Tensor ends_on_device() {
    return group_ends(op_, in_.group_list, in_.group_list_type, split_length());
  }

  Tensor rows_at_once() {
    const Layer& layer = layers_.front();
    const Tensor ends = ends_on_device();
    const Tensor weight = layer.matrix(x_.scalar_type());
    Tensor y = at::_grouped_mm(
        with_aligned_rows(x_),
        weight.stride(-1) == 1 ? with_aligned_rows(weight) : with_aligned_rows(weight.mT()).mT(),
        ends);
    if (layer.bias.defined()) y.add_(layer.bias.index_select(0, group_of_rows(ends, y.size(0))));
    op_.launch(ops::ClearSpareRows{.last_end = ends.const_data_ptr<int32_t>() + group_count() - 1,
                                   .rows = y.size(0),
                                   .row_words = outputs() / 4,
                                   .out = op_.input("y", y).as<uint64_t>()});
    return y;
  }

  Tensor along_k_at_once() {
    const Tensor ends = ends_on_device();
    // Only in this layout may groups have any size.
    Tensor y =
        at::_grouped_mm(with_aligned_rows(x_.t()).t(), with_aligned_rows(in_.weight.front()), ends);
    op_.launch(ops::ClearEmptyGroups{.count = group_count() * ops::ClearEmptyGroups::kLanesPerGroup,
                                     .ends = ends.const_data_ptr<int32_t>(),
                                     .group_words = y.size(1) * outputs() / 4,
                                     .out = op_.input("y", y).as<uint64_t>()});
    return y;
  }

  Tensors along_k() {
    if (fits_grouped_gemm(x_.size(0))) return {along_k_at_once()};
    const Tensor y = x_.new_empty({group_count(), x_.size(0), outputs()});
    Tensors parts = y.unbind();
    for (const Group& group : read_groups(x_.size(1))) {
      multiply_into(parts[group.index], group.of(x_, 1), group.of(in_.weight.front()));
    }
    if (single_result()) return {y};
    for (Tensor& part : parts) part = part.clone();  // Results must not share memory.
    return parts;
  }

  const Arguments& in_;
  const Tensor& x_;  // The first of them.
  Composition op_;
  std::vector<Layer> layers_;
  c10::ScalarType result_ = at::kFloat;
};

Tensors grouped_matmul(at::TensorList x, at::TensorList weight, MaybeList bias, MaybeList scale,
                       MaybeList offset, MaybeList antiquant_scale, MaybeList antiquant_offset,
                       MaybeList per_token_scale, const MaybeTensor& group_list,
                       MaybeList activation_input, MaybeList activation_quant_scale,
                       MaybeList activation_quant_offset, MaybeInt split_item, MaybeInt group_type,
                       MaybeInt group_list_type, MaybeInt act_type,
                       at::OptionalIntArrayRef /*tuning_config*/, MaybeInt output_dtype,
                       MaybeInt x_dtype, MaybeInt weight_dtype, MaybeInt scale_dtype,
                       MaybeInt per_token_scale_dtype) {
  const auto require = [](bool holds, const auto&... parts) {
    if (!holds) throw Error(ErrorDomain::kOps, ErrorCode::kValue, concat(kName, ": ", parts...));
  };
  require(group_type.has_value(), "Requires manual passing group_type (-1, 0 or 2), got None");
  require(group_type == -1 || group_type == 0 || group_type == 2,
          "The group type must be -1, 0 or 2, got group_type ", *group_type);
  const int64_t list_type = group_list_type.value_or(0);
  require(0 <= list_type && list_type <= 2, "group_list_type must be 0, 1 or 2, got ", list_type);
  require(!x_dtype, "x_dtype is not supported");
  require(!weight_dtype, "weight_dtype is not supported");
  require(!scale_dtype, "scale_dtype is not supported");
  require(!per_token_scale_dtype, "per_token_scale_dtype is not supported");
  return GroupedMatmul({x, weight, bias, scale, offset, antiquant_scale, antiquant_offset,
                        per_token_scale, activation_input, activation_quant_scale,
                        activation_quant_offset, given(group_list), std::nullopt,
                        static_cast<GroupListType>(list_type), static_cast<Split>(*group_type),
                        split_item.value_or(0), act_type.value_or(0), output_dtype})
      .run();
}

// Upstream's overload for a list of integers takes some arguments that it does not read.
void warn_unread_with_list(const char* argument, int64_t value) {
  warn_once(concat("npu_grouped_matmul ", argument),
            concat("npu_grouped_matmul: ", argument, "=", value,
                   " has no effect when group_list is a Python list, here or on Ascend. Such a "
                   "list holds the ends of groups of rows. Pass a tensor instead."));
}

Tensors grouped_matmul_by_list(at::TensorList x, at::TensorList weight, MaybeList bias,
                               MaybeList scale, MaybeList offset, MaybeList antiquant_scale,
                               MaybeList antiquant_offset, MaybeList per_token_scale,
                               at::OptionalIntArrayRef group_list, MaybeList activation_input,
                               MaybeList activation_quant_scale, MaybeList activation_quant_offset,
                               MaybeInt split_item, MaybeInt group_type, MaybeInt group_list_type,
                               MaybeInt act_type, std::optional<c10::ScalarType> output_dtype) {
  if (group_type.value_or(0) > 0) warn_unread_with_list("group_type", *group_type);
  if (group_list_type.value_or(0) != 0) warn_unread_with_list("group_list_type", *group_list_type);
  if (act_type.value_or(0) != 0) warn_unread_with_list("act_type", *act_type);
  Arguments arguments{x,
                      weight,
                      bias,
                      scale,
                      offset,
                      antiquant_scale,
                      antiquant_offset,
                      per_token_scale,
                      activation_input,
                      activation_quant_scale,
                      activation_quant_offset};
  arguments.split_item = split_item.value_or(0);
  if (group_list.has_value() && !group_list->empty()) {
    arguments.group_ends = group_list->vec();
  } else if (arguments.split_item < 2) {
    arguments.split = Split::kNone;
  }
  if (output_dtype) arguments.output_dtype = static_cast<int64_t>(*output_dtype);
  return GroupedMatmul(arguments).run();
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(npu, m) {
  const std::string before =
      "(Tensor[] x, Tensor[] weight, *, Tensor[]? bias=None, Tensor[]? scale=None, "
      "Tensor[]? offset=None, Tensor[]? antiquant_scale=None, Tensor[]? antiquant_offset=None, "
      "Tensor[]? per_token_scale=None, ";
  const std::string after =
      " group_list=None, Tensor[]? activation_input=None, Tensor[]? activation_quant_scale=None, "
      "Tensor[]? activation_quant_offset=None, int? split_item=0, int? group_type=None, "
      "int? group_list_type=0, int? act_type=0, ";
  define(m,
         concat(kName, before, "Tensor?", after,
                "int[]? tuning_config=None, int? output_dtype=None, int? x_dtype=None, "
                "int? weight_dtype=None, int? scale_dtype=None, int? per_token_scale_dtype=None) "
                "-> Tensor[]")
             .c_str(),
         TORCH_FN(grouped_matmul));
  define(
      m,
      concat(kName, ".List", before, "int[]?", after, "ScalarType? output_dtype=None) -> Tensor[]")
          .c_str(),
      TORCH_FN(grouped_matmul_by_list));
}

}  // namespace anynpu::backend
