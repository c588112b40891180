#include "ops/quant/dynamic_quant.h"

#include "ops/index/checks.h"
#include "ops/quant/kernels.h"

namespace anynpu::ops {
namespace {

constexpr int64_t kInt4PerWord = 8;

// Returns the number of groups.
Size check_smoothing(const Call& call, const Tensor& x, const Tensor& smooth_scales,
                     const Tensor& group_index) {
  if (!smooth_scales.present()) {
    call.check(!group_index.present(), "group_index needs smooth_scales");
    return 1;
  }
  call.check_tensor(smooth_scales, {x.dtype, DType::kFloat32});
  if (!group_index.present()) {
    call.check_shape(smooth_scales, {x.shape[-1]});
    return 1;
  }
  call.check_tensor(group_index, {DType::kInt32});
  call.check_rank(group_index, 1);
  const Size groups = group_index.shape[0];
  call.check(groups != 0, "group_index must not be empty");
  call.check_shape(smooth_scales, {groups, x.shape[-1]});
  return groups;
}

}  // namespace

void quantize_rows(Call& call, const Tensor& x, const Tensor& smooth_scales,
                   const Tensor& group_index, bool int4, Tensor& y, Tensor& scale) {
  quantize_rows_to(call, x, smooth_scales, group_index, int4 ? DType::kInt4 : DType::kInt8, 0, y,
                   scale);
}

void quantize_rows_to(Call& call, const Tensor& x, const Tensor& smooth_scales,
                      const Tensor& group_index, DType dtype, float target, Tensor& y,
                      Tensor& scale) {
  const bool int4 = dtype == DType::kInt4;
  call.check_tensor(x, kFloats);
  call.check_rank(x, 2, Shape::kMaxRank);
  const Size width = x.shape[-1];
  call.check(!int4 || width % kInt4PerWord == 0,
             "for int4 the last axis must be a multiple of 8, got ", x);
  const Size groups = check_smoothing(call, x, smooth_scales, group_index);

  call.output(y, holder_of(dtype), x.shape.with_size(-1, int4 ? width / kInt4PerWord : width));
  call.output(scale, DType::kFloat32, x.shape.before(-1));
  if (call.traces()) return;

  if (group_index.present()) {
    call.launch(CheckAscending{
        .count = groups,
        .values = {group_index.data},
        .most = scale.numel(),
        .report = call.reporter(
            "group_index must hold ascending ends within the {bound} rows, got {value}")});
  }
  const Codec codec = Codec::of(dtype);
  auto* values = int4 ? call.scratch<uint8_t>(x.numel()) : y.as<uint8_t>();
  call.launch(DynamicQuant{.rows = scale.numel(),
                           .width = width,
                           .dtype = x.dtype,
                           .x = x.data,
                           .smooth = {smooth_scales.data, smooth_scales.dtype},
                           .groups = groups,
                           .group_ends = group_index.as<int32_t>(),
                           .codec = codec,
                           .target = target != 0 ? target : codec.largest,
                           .y = values,
                           .scale = scale.as<float>()});
  if (!int4) return;
  call.launch(PackInt4{.count = y.bytes(), .values = values, .out = y.as<uint8_t>()});
}

void dynamic_quant(Call& call, const Tensor& x, const Tensor& smooth_scales, Tensor& y,
                   Tensor& scale) {
  call.check_tensor(x, kHalves);
  quantize_rows(call, x, smooth_scales, {}, /*int4=*/false, y, scale);
}

}  // namespace anynpu::ops
