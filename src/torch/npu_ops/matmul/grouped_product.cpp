#include <ATen/ops/_grouped_mm.h>
#include <ATen/ops/cat.h>

#include <algorithm>

#include "ops/matmul/groups.h"
#include "torch/graph/graph.h"
#include "torch/npu_ops/matmul/gpu_product.h"
#include "torch/npu_ops/matmul/grouped.h"
#include "torch/npu_ops/quant/arithmetic.h"

namespace anynpu::backend::matmul {
namespace {

// From so many rows in the mean group on, PyTorch's grouped GEMM is faster than our kernel.
constexpr int64_t kLongGroupRows = 1536;

struct Multiplier : GroupedProduct {
  bool along_k() const { return split == Split::kAlongK; }
  bool stacked() const { return layers[0].weight.dim() == 3; }
  int64_t outputs() const { return layers[0].outputs(); }
  int64_t split_length() const { return x[0].size(along_k() ? 1 : 0); }
  Layer layer_of(int64_t group) const {
    return stacked() ? layers[0].expert(group) : layers[group];
  }

  Tensor empty_result() const {
    return along_k() ? x[0].new_empty({group_count, x[0].size(0), outputs()})
                     : x[0].new_empty({x[0].size(0), outputs()}, to_scalar_type(result));
  }

  bool is_one_call() const {
    return single_result && !by_pairs && group_list.present() &&
           list_type != GroupListType::kPairs && (stacked() || along_k()) && group_count > 0;
  }

  bool fits_own_kernel(const Op& op) const {
    const Layer& layer = layers[0];
    const bool is_plain = layer.weight.scalar_type() == x[0].scalar_type();
    if (!is_one_call() || (is_plain && fits_grouped_gemm() && !layer.bias.defined() &&
                           split_length() >= kLongGroupRows * group_count)) {
      return false;
    }
    if (along_k()) {
      return is_plain && fits_gpu_outer_product(op, x[0].scalar_type(), split_length(),
                                                x[0].size(0), outputs());
    }
    return act_type == 0 && fits_gpu_layer(op, x[0], layer, result);
  }

  Tensor by_own_kernel(Op& op, const Tensor& ends) const {
    const Layer& layer = layers[0];
    const Tensor y = empty_result();
    if (along_k()) {
      gpu_outer_product(op, {x[0].t()}, {layer.weight}, ends, y);
    } else {
      gpu_layer(op, x[0], layer, token_scales.empty() ? Tensor() : token_scales[0], ends, y);
    }
    return y;
  }

  bool fits_grouped_gemm() const {
    const int64_t inner = x[0].size(along_k() ? 0 : 1);
    return x[0].scalar_type() == at::kBFloat16 && is_one_call() && group_count < kMaxGroups &&
           x[0].numel() > 0 && outputs() > 0 && inner % 8 == 0 && outputs() % 8 == 0 &&
           std::max({inner, split_length(), outputs()}) <= INT32_MAX;
  }

  Tensor rows_at_once(Op& op, const Tensor& ends) const {
    const Tensor weight = layers[0].matrix(x[0].scalar_type());
    Tensor y = at::_grouped_mm(
        with_aligned_rows(x[0]),
        weight.stride(-1) == 1 ? with_aligned_rows(weight) : with_aligned_rows(weight.mT()).mT(),
        ends);
    if (layers[0].bias.defined())
      y.add_(layers[0].bias.index_select(0, group_of_rows(ends, y.size(0))));
    op.launch(ops::ClearSpareRows{.last_end = ends.const_data_ptr<int32_t>() + group_count - 1,
                                  .rows = y.size(0),
                                  .row_words = outputs() / 4,
                                  .out = op.dense("y", y).as<uint64_t>()});
    return y;
  }

  Tensor along_k_at_once(Op& op, const Tensor& ends) const {
    // Only in this layout may groups have any size.
    Tensor y =
        at::_grouped_mm(with_aligned_rows(x[0].t()).t(), with_aligned_rows(layers[0].weight), ends);
    op.launch(ops::ClearEmptyGroups{.count = group_count * ops::ClearEmptyGroups::kLanesPerGroup,
                                    .ends = ends.const_data_ptr<int32_t>(),
                                    .group_words = y.size(1) * outputs() / 4,
                                    .out = op.dense("y", y).as<uint64_t>()});
    return y;
  }

  Tensor multiply(const Layer& layer, const Tensor& rows, const Tensor& scales) const {
    const Tensor column = scales.defined() ? scales.unsqueeze(1) : Tensor();
    if (act_type == 0) return layer.apply(rows, result, column);
    using enum Activation;
    constexpr std::array kByActType{kRelu, kTanhGelu, kGelu, kFastGelu, kSilu};
    return convert(activate(kByActType.at(act_type - 1), layer.apply(rows, kFloat32, column)),
                   result);
  }

  Tensors pair_by_pair(const TorchCall& call, const std::vector<Group>& groups) const {
    for (const Group& group : groups) check_rows(call, group, x[group.index].size(0));
    Tensors results;
    for (int64_t i = 0; i < std::ssize(x); ++i) {
      results.push_back(
          multiply(layer_of(i), x[i], token_scales.empty() ? Tensor() : token_scales[i]));
    }
    return single_result ? Tensors{at::cat(results)} : results;
  }

  Tensor rows_of(const Group& group) const {
    return multiply(layer_of(group.index), group.of(x[0]),
                    token_scales.empty() ? Tensor() : group.of(token_scales[0]));
  }

  Tensors group_by_group(const TorchCall& call) const {
    const std::vector<Group> groups =
        group_list.present() ? to_groups(call, "group_list", call.read(*group_list), list_type,
                                         by_pairs ? INT64_MAX : split_length())
                             : listed;
    if (by_pairs) return pair_by_pair(call, groups);
    if (!single_result && !along_k()) {
      Tensors results;
      for (const Group& group : groups) results.push_back(rows_of(group));
      return results;
    }
    const Tensor y = empty_result();
    for (const Group& group : groups) {
      if (along_k()) {
        multiply_into(y[group.index], group.of(x[0], 1), group.of(layers[0].weight));
      } else if (group.size() == 0) {
        continue;
      } else if (const Layer layer = layer_of(group.index);
                 layer.weight.is_floating_point() && !layer.bias.defined()) {
        multiply_into(group.of(y), group.of(x[0]), layer.weight);
      } else {
        group.of(y).copy_(rows_of(group));
      }
    }
    if (!along_k()) y.slice(0, groups.empty() ? 0 : groups.back().end).zero_();
    Tensors results = single_result ? Tensors{y} : y.unbind();
    if (!single_result) {
      for (Tensor& part : results) part = part.clone();  // Results must not share memory.
    }
    return results;
  }
};

}  // namespace

Tensors multiply_groups(Op& op, const GroupedProduct& product) {
  const Multiplier multiplier{product};
  const bool has_own_kernel = multiplier.fits_own_kernel(op);
  if (has_own_kernel || (!op.on_host() && multiplier.fits_grouped_gemm())) {
    const Tensor ends =
        group_ends(op, product.group_list, product.list_type, multiplier.split_length());
    if (has_own_kernel) return {multiplier.by_own_kernel(op, ends)};
    return {multiplier.along_k() ? multiplier.along_k_at_once(op, ends)
                                 : multiplier.rows_at_once(op, ends)};
  }
  // Ascend's kernel reads group_list on the device, so graphs may capture it.
  if (graph_of(op.stream()) == nullptr || !product.group_list.present() || !product.single_result ||
      product.by_pairs) {
    return multiplier.group_by_group(op);
  }
  const Tensor y = multiplier.empty_result();
  run_at_replay(op.stream(), op.name(), [multiplier, name = op.name(), out = y.detach()] {
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::DispatchKey::AutocastPrivateUse1);
    out.copy_(multiplier.group_by_group(TorchCall(name, out))[0]);
  });
  return {y};
}

}  // namespace anynpu::backend::matmul
