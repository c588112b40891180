// Quantisers that find an offset as well as a scale.

#include <ATen/ops/arange.h>
#include <ATen/ops/stack.h>

#include <cmath>
#include <limits>

#include "torch/npu_ops/core/indices.h"
#include "torch/npu_ops/core/record.h"
#include "torch/npu_ops/quant/arithmetic.h"
#include "torch/npu_ops/quant/options.h"

namespace anynpu::backend::quant {
namespace {

constexpr int64_t kMostCandidates = 4096;

void asymmetric_quant(Op& op, In input, In smooth, In group_index, MaybeInt /*dst_type*/,
                      std::string_view mode, Out y, Out scale, Out offset) {
  op.check_tensor(input, kFloats);
  op.check_rank(input, 2, Shape::kMaxRank);
  const DType dtype = check_code_dtype(op, "dst_type", kInt8, kByteCodesAndInt4);
  op.unsupported("dst_type", is_narrow_float(dtype), "as a narrow float");
  op.check_choice("quant_mode", mode, {"pertoken", "perchannel", "pertensor"});
  const bool by_token = mode == "pertoken", by_channel = mode == "perchannel";
  limit_dtype(op, kA2 | kA3, input, kHalves);
  limit_form(op, kA2 | kA3, by_token, "quant_mode should be pertoken, got ", mode);
  op.unsupported("group_index", group_index.present() && !by_token,
                 "unless quant_mode is pertoken");
  const Size groups = group_index.numel(), length = input.shape[by_channel ? -2 : -1];
  op.check_optional(group_index, {kInt32}, {{groups}});
  op.check(!group_index.present() || (smooth.present() && groups != 0),
           "group_index needs smooth_scales, and must not be empty");
  op.check_optional(smooth, {input.dtype, kFloat32},
                    {group_index.present() ? Shape{groups, length} : Shape{length}});
  op.check(length != 0 && (by_token || by_channel || !input.shape.empty()),
           "each scale must have values, got ", input);
  declare_codes(op, y, input.shape, dtype);
  const Shape scales = by_token     ? input.shape.before(-1)
                       : by_channel ? input.shape.before(-2) + input.shape.from(-1)
                                    : Shape{1};
  for (Output* each : {&scale, &offset}) Op::result(*each, kFloat32, scales);
  if (op.traces()) return;

  Tensor x = input->to(at::kFloat);
  if (group_index.present()) {
    const Tensor ends = group_ends(op, group_index, GroupListType::kEnds, scales.numel());
    x = x.mul(smooth->index_select(0, group_of_rows(ends, scales.numel())).view(x.sizes()));
  } else if (smooth.present()) {
    x = x.mul(by_channel ? smooth->unsqueeze(1) : *smooth);
  }
  c10::DimVector axes;  // None stands for all.
  if (by_token || by_channel) axes = {by_token ? -1 : -2};
  const Tensor most = x.amax(axes, true);
  const int64_t top = dtype == kInt4 ? 7 : 127;
  // The GPU would multiply by the reciprocal of a number.
  scale = most.sub(x.amin(axes, true)).div_(most.new_full({1}, (2 * top) + 1));
  offset = most.div(*scale).neg_().add_(top);
  y = quantize(x, Scaling::kDivide, *scale, *offset, dtype);
}

void search_scale(Op& op, In data, In data_min, In data_max, In cumsum, double min_percentile,
                  double max_percentile, double start, double end, double step, bool with_offset,
                  Out scale, Out offset) {
  op.check_tensor(data, {kFloat32, kFloat16});
  op.check_tensor(data_min, {data.dtype}, {{}, {1}});
  op.check_tensor(data_max, {data.dtype}, {{}, {1}});
  op.check_tensor(cumsum, {kInt32}, {{cumsum.numel()}});
  op.check(!data.shape.empty() && !cumsum.shape.empty(), "data and cumsum must not be empty, got ",
           data, " and ", cumsum);
  op.check(min_percentile >= 0 && min_percentile <= 1 && max_percentile >= 0 && max_percentile <= 1,
           "min_percentile and max_percentile must be from 0 to 1, got ", min_percentile, " and ",
           max_percentile);
  const double candidates = std::ceil((end - start) / step);
  op.check(start > 0 && step > 0 && candidates >= 1 && candidates <= kMostCandidates,
           "search_start must be positive, and search_step must lead to search_end in 1 to ",
           kMostCandidates, " steps, got ", start, ", ", step, " and ", end);
  for (Output* each : {&scale, &offset}) Op::result(*each, data.dtype, data_min.shape);
  if (op.traces()) return;

  const Tensor x = data->to(at::kFloat), shares = cumsum->to(at::kFloat).div_(x.numel());
  const Tensor least = data_min->to(at::kFloat), span = data_max->to(at::kFloat).sub(least);
  // Where the first bin that reaches this share of the values begins.
  const auto quantile = [&](double share) {
    return shares.lt(share).to(at::kFloat).mean().mul(span).add(least);
  };
  const Tensor low = quantile(1 - min_percentile), high = quantile(max_percentile);
  const Tensor factors =
      at::arange(static_cast<int64_t>(candidates), x.options()).mul_(step).add_(start);
  const Tensor scales = with_offset
                            ? factors.mul(high.clamp_min(0)).sub_(low.clamp_max(0)).div_(255)
                            : factors.mul(high.abs().maximum(low.abs())).div_(127);
  if (with_offset) scales.masked_fill_(scales.lt(std::numeric_limits<float>::epsilon()), 1);
  const Tensor offsets = with_offset ? low.clamp_max(0).div(scales).round_().add_(128).neg_()
                                     : scales.new_zeros(scales.sizes());
  Tensors errors;
  for (int64_t i = 0; i < scales.numel(); ++i) {
    const Tensor codes = x.div(scales[i]).round_().add_(offsets[i]).clamp_(-128, 127);
    errors.push_back(codes.sub_(offsets[i]).mul_(scales[i]).sub_(x).square_().sum());
  }
  const Tensor best = at::stack(errors).argmin(0, true);
  scale = scales.index_select(0, best);
  offset = offsets.index_select(0, best);
}

}  // namespace

const Operator kAsymmetricQuant({
    .schema = "npu_dynamic_quant_asymmetric(Tensor input, *, Tensor? smooth_scales=None, Tensor? "
              "group_index=None, int? dst_type=None, str quant_mode='pertoken', float "
              "dst_type_max=0.0) -> (Tensor, Tensor, Tensor)",
    .summary = "As `npu_dynamic_quant`, to `x / scale + offset`, which spreads each row over all "
               "codes of int8 or int4. A constant row has the scale 0, and no finite offset.",
    .examples = "half(n, 32), smooth_scales=half(2, 32), group_index=tensor([n // 2, n]).int()",
    .body = asymmetric_quant,
    .chips = kFromA2,
    .unsupported = "dst_type_max",
    .base_formats = kAllFamilies,
});

const Operator kSearchScale({
    .schema = "npu_ifmr(Tensor data, Tensor data_min, Tensor data_max, Tensor cumsum, float "
              "min_percentile, float max_percentile, float search_start, float search_end, float "
              "search_step, bool with_offset) -> (Tensor, Tensor)",
    .summary = "The int8 scale and offset with the least squared error, among multiples of the "
               "upper percentile that the cumulative histogram `cumsum` gives.",
    .examples = "full(n, 4), tensor([0.5]), tensor([1.5]), data(arange(1, 5).int() * n), 0.9, 0.9, "
                "0.7, 1.3, 0.2, True",
    .body = search_scale,
});

}  // namespace anynpu::backend::quant
