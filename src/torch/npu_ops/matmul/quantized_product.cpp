#include "torch/npu_ops/matmul/quantized_product.h"

#include "ops/matmul/quantized.h"
#include "runtime/devices.h"
#include "torch/npu_ops/matmul/gpu_product.h"

namespace anynpu::backend::matmul {
namespace {

bool lies_transposed(const Layer& layer) {
  const Tensor& weight = layer.weight;
  if (weight.scalar_type() == at::kInt) return layer.is_packed_along_k();
  return weight.stride(0) == 1 && (weight.stride(1) != 1 || weight.size(1) == 1);
}

// Hopper's kernel does not split the inputs, so it needs enough tiles of results.
bool fills_gpu(int64_t rows, int64_t outputs) {
  constexpr int64_t kLeastResults = int64_t{56} * 128 * 256;
  return rows > ops::QuantizedMatmul::kGpuRows && rows * outputs >= kLeastResults;
}

bool fits_gpu_form(const Layer& layer, const Tensor& x) {
  const Tensor& weight = layer.weight;
  const int inner = lies_transposed(layer) ? 0 : 1;
  const int64_t spans = (weight.size(inner) | weight.stride(1 - inner)) * weight.element_size() |
                        layer.inputs() * x.element_size() |
                        (x.is_floating_point() ? layer.outputs() * x.element_size() : 0);
  return x.element_size() <= 2 && layer.inputs() <= ops::QuantizedMatmul::kMaxGpuInputs &&
         weight.stride(inner) == 1 && starts_aligned(weight) && spans % kRowAlignment == 0 &&
         has_gpu_runs(layer);
}

ops::IntegerWeight integer_weight(TorchCall& call, const Layer& layer) {
  const bool transposed = lies_transposed(layer);
  const ops::Strided values = call.strided(call.describe("weight", layer.weight), !transposed);
  return {.data = values.tensor.data,
          .bits = values.tensor.dtype == kInt32 ? 4 : 8,
          .transposed = transposed,
          .stride = values.strides[transposed] * layer.weight.element_size(),
          .scale = weight_parameter(call, layer.antiquant_scale, layer.outputs()),
          .offset = weight_parameter(call, layer.antiquant_offset, layer.outputs()),
          .run = static_cast<int32_t>(layer.run())};
}

ops::SumsToResult sums_to_result(TorchCall& call, const Layer& layer, const ops::Tensor& y,
                                 const Tensor& row_scale) {
  ops::SumsToResult result{
      .dtype = y.dtype, .y = y.data, .outputs = static_cast<int32_t>(layer.outputs())};
  const ops::Tensor bias = call.dense("bias", layer.bias);
  if (bias.dtype == kInt32) {
    result.sum_bias = bias.as<int32_t>();
  } else {
    result.bias = {bias.data, bias.dtype};
  }
  if (y.dtype == kInt32 || !layer.scale.defined()) return result;

  const ops::Tensor scale = call.dense("scale", layer.scale);
  if (scale.dtype == kInt64) {
    result.packed_scale = scale.as<int64_t>();
  } else {
    result.scale = {scale.data, scale.dtype};
  }
  result.row_scale = call.dense("the tokens' scales", row_scale).as<float>();
  result.offset = call.dense("offset", layer.offset).as<float>();
  result.packs_scale = layer.packs_scale;
  result.scale_stride = layer.scale.numel() > 1;
  result.offset_stride = layer.offset.defined() && layer.offset.numel() > 1;
  return result;
}

}  // namespace

bool fits_quantized_product(const Layer& layer, const Tensor& x) {
  const c10::ScalarType dtype = x.scalar_type();
  const bool dtypes_fit =
      dtype == at::kChar
          ? !layer.antiquant_scale.defined() && layer.weight.scalar_type() == at::kChar
          : layer.antiquant_scale.defined() && layer.antiquant_scale.scalar_type() == dtype;
  if (!dtypes_fit || x.numel() == 0 || layer.weight.numel() == 0) return false;
  constexpr int64_t kMaxSize = 1 << 30;
  return std::max({x.numel() / x.size(-1), layer.inputs(), layer.outputs()}) <= kMaxSize &&
         (engine_kind() == EngineKind::kHost || fits_gpu_form(layer, x));
}

Tensor quantized_product(const Layer& layer, const Tensor& x, DType result,
                         const Tensor& token_scale) {
  TorchCall call("quantized_matmul", x);
  const Tensor flat = x.dim() == 2 ? x : x.flatten(0, -2);
  const ops::Strided rows =
      call.strided(call.describe("x", call.on_host() ? flat : with_aligned_rows(flat)), 1);
  const Shape leading = call.describe("x", x).shape.before(-1);
  const Tensor row_scale = !token_scale.defined() || token_scale.numel() == flat.size(0)
                               ? token_scale
                               : token_scale.expand(plain(leading + Shape{1}));
  ops::Tensor y;
  call.output(y, result, leading + Shape{layer.outputs()});

  if (fills_gpu(flat.size(0), layer.outputs()) && fits_gpu_layer(call, flat, layer, result)) {
    gpu_layer(call, flat, layer, row_scale, {}, call.made(y).view({flat.size(0), -1}));
    return call.made(y);
  }

  ops::QuantizedMatmul product{.dtype = rows.tensor.dtype,
                               .rows = static_cast<int32_t>(flat.size(0)),
                               .inputs = static_cast<int32_t>(layer.inputs()),
                               .outputs = static_cast<int32_t>(layer.outputs()),
                               .x = rows.tensor.data,
                               .x_stride = rows.strides[0] * x.element_size(),
                               .weight = integer_weight(call, layer),
                               .result = sums_to_result(call, layer, y, row_scale)};
  if (!call.on_host()) product.sums = call.scratch<uint32_t>(product.parts() * int64_t{y.numel()});
  call.launch(product);
  return call.made(y);
}

Tensor expand_columns(const Layer& layer, int64_t first, int64_t count, const Tensor& buffer) {
  TorchCall call("quantized_matmul", buffer);
  const ops::Tensor out = call.dense("the buffer", buffer);
  const int64_t inputs = layer.inputs();
  call.launch(ops::ExpandColumns{.product = {.dtype = out.dtype,
                                             .inputs = static_cast<int32_t>(inputs),
                                             .outputs = static_cast<int32_t>(layer.outputs()),
                                             .weight = integer_weight(call, layer)},
                                 .first = first,
                                 .count = count,
                                 .out = out.data});
  return lies_transposed(layer) ? buffer.as_strided({inputs, count}, {1, inputs})
                                : buffer.as_strided({inputs, count}, {count, 1});
}

}  // namespace anynpu::backend::matmul
