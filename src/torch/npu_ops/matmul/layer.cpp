#include "torch/npu_ops/matmul/layer.h"

#include <ATen/TensorOperators.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/_int_mm.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/mm.h>
#include <ATen/ops/silu.h>

#include "runtime/devices.h"
#include "runtime/rule_table.h"
#include "torch/npu_ops/matmul/quantized_product.h"
#include "torch/npu_ops/quant/arithmetic.h"

namespace anynpu::backend::matmul {

namespace {

bool is_int4(const Tensor& weight) { return weight.scalar_type() == at::kInt; }

bool on_host() { return engine_kind() == EngineKind::kHost; }

int64_t round_up(int64_t value, int64_t step) { return (value + step - 1) / step * step; }

// With zeros after it up to these sizes, contiguous and aligned to 16 bytes.
Tensor padded(const Tensor& matrix, int64_t rows, int64_t columns) {
  const bool fits = matrix.size(0) == rows && matrix.size(1) == columns;
  if (fits && matrix.is_contiguous() &&
      reinterpret_cast<uintptr_t>(matrix.const_data_ptr()) % 16 == 0) {
    return matrix;
  }
  if (fits) return matrix.clone(c10::MemoryFormat::Contiguous);
  Tensor result = matrix.new_zeros({rows, columns});
  result.narrow(0, 0, matrix.size(0)).narrow(1, 0, matrix.size(1)).copy_(matrix);
  return result;
}

// int8 by int8, exactly, in int32.
Tensor integer_product(const Tensor& x, const Tensor& weight) {
  const int64_t m = x.size(0), k = x.size(1), n = weight.size(1);
  if (m == 0 || k == 0 || n == 0) return x.new_zeros({m, n}, at::kInt);
  // cuBLAS has int8 kernels for every GPU only in this layout, and for sizes like these.
  const int64_t depth = round_up(k, 16);
  const Tensor sums = at::_int_mm(padded(x, std::max<int64_t>(m, 32), depth),
                                  padded(weight.t(), round_up(n, 16), depth).t());
  return sums.narrow(0, 0, m).narrow(1, 0, n).contiguous();
}

// Asks PyTorch, which has the question only if it was built with oneDNN.
bool onednn_says(const char* question) {
  const auto op = c10::Dispatcher::singleton().findSchema({question, ""});
  torch::jit::Stack stack;
  if (op) op->callBoxed(stack);
  return op && stack.back().toBool();
}

// On a CPU without 16-bit arithmetic, PyTorch's products of all but a few rows are many times
// slower than widening both sides.
bool is_faster_in_float32(const Tensor& x) {
  if (!on_host() || x.scalar_type() == at::kFloat || x.size(0) < 4) return false;
  static const bool has_float16 = onednn_says("mkldnn::_is_mkldnn_fp16_supported");
  static const bool has_bfloat16 = onednn_says("mkldnn::_is_mkldnn_bf16_supported");
  return !(x.scalar_type() == at::kHalf ? has_float16 : has_bfloat16);
}

// Rounds once, after adding the bias.
Tensor float_product(const Tensor& x, const Tensor& weight, const Tensor& bias,
                     c10::ScalarType result) {
  if (result == x.scalar_type() && !is_faster_in_float32(x)) {
    if (!bias.defined()) return at::mm(x, weight);
    if (bias.scalar_type() == result) return at::addmm(bias, x, weight);
  }
  const bool widen_first = on_host() || x.scalar_type() == at::kFloat || weight.numel() == 0;
  const Tensor sums =
      widen_first ? at::mm(x.to(at::kFloat), weight.to(at::kFloat)) : at::mm(x, weight, at::kFloat);
  return (bias.defined() ? sums.add_(bias) : sums).to(result);
}

// A CPU with 16-bit arithmetic multiplies many rows faster than our kernel, which uses float32.
bool is_faster_by_slices(const Tensor& x) {
  constexpr int64_t kManyRows = 48;
  return on_host() && x.element_size() == 2 && x.numel() >= kManyRows * x.size(-1) &&
         !is_faster_in_float32(x.flatten(0, -2));
}

// Expands only as many columns of the weight at a time as a cache holds.
Tensor product_by_slices(const Layer& layer, const Tensor& rows) {
  constexpr int64_t kSliceValues = 1 << 21, kStep = 256;
  const int64_t outputs = layer.outputs();
  const int64_t width =
      std::min(round_up(std::max<int64_t>(kSliceValues / layer.inputs(), 1), kStep), outputs);
  const Tensor buffer = rows.new_empty({layer.inputs() * width});
  const Tensor y = rows.new_empty({rows.size(0), outputs});
  for (int64_t first = 0; first < outputs; first += width) {
    const int64_t count = std::min(width, outputs - first);
    const Tensor bias = layer.bias.defined() ? layer.bias.narrow(-1, first, count) : Tensor();
    y.narrow(1, first, count)
        .copy_(float_product(rows, expand_columns(layer, first, count, buffer), bias,
                             rows.scalar_type()));
  }
  return y;
}

}  // namespace

void multiply_into(Tensor out, const Tensor& x, const Tensor& weight) {
  if (is_faster_in_float32(x)) {
    out.copy_(float_product(x, weight, {}, at::kFloat));
  } else {
    at::mm_out(out, x, weight);
  }
}

bool Layer::is_packed_along_k() const {
  return is_int4(weight) && weight.stride(-2) == 1 &&
         (weight.stride(-1) != 1 || weight.size(-2) == 1);
}

int64_t Layer::inputs() const { return weight.size(-2) * (is_packed_along_k() ? kInt4PerWord : 1); }

int64_t Layer::outputs() const {
  return weight.size(-1) * (is_int4(weight) && !is_packed_along_k() ? kInt4PerWord : 1);
}

int64_t Layer::run() const {
  const bool has_runs = antiquant_scale.defined() && antiquant_scale.dim() == weight.dim();
  if (!has_runs || antiquant_scale.size(-2) == 1) return inputs();
  return group_size > 0 ? group_size : inputs() / antiquant_scale.size(-2);
}

Layer Layer::expert(int64_t index) const {
  Layer one = *this;
  for (Tensor* part : {&one.weight, &one.bias, &one.scale, &one.offset, &one.antiquant_scale,
                       &one.antiquant_offset}) {
    if (part->defined()) *part = part->select(0, index);
  }
  return one;
}

Tensor Layer::matrix(c10::ScalarType input) const {
  Tensor values = weight;
  if (is_int4(weight)) {
    values = is_packed_along_k() ? unpack_int4(weight.mT()).mT() : unpack_int4(weight);
  }
  if (!antiquant_scale.defined()) return values;

  // Everything is brought to [..., runs, rows of a run, N].
  const auto by_run = [&](const Tensor& parameter) {
    if (!parameter.defined()) return parameter;
    return (parameter.dim() < weight.dim() ? parameter.unsqueeze(-2) : parameter).unsqueeze(-2);
  };
  const Tensor scales = by_run(antiquant_scale);
  const int64_t runs = scales.size(-3);
  const int64_t length = group_size > 0 ? group_size : inputs() / runs;
  if (runs * length > inputs()) {
    values = at::constant_pad_nd(values, {0, 0, 0, runs * length - inputs()});
  }
  return dequantize(values.unflatten(-2, {runs, length}), scales, by_run(antiquant_offset),
                    to_scalar_type(working_type(to_dtype(input))))
      .to(input)
      .flatten(-3, -2)
      .narrow(-2, 0, inputs());
}

Tensor Layer::apply(const Tensor& x, DType result, const Tensor& token_scale) const {
  const bool fits_kernel = fits_quantized_product(*this, x);
  // With a float32 bias or result, PyTorch would widen both sides too.
  const bool by_slices = fits_kernel && is_faster_by_slices(x) &&
                         to_scalar_type(result) == x.scalar_type() &&
                         (!bias.defined() || bias.scalar_type() == x.scalar_type());
  if (fits_kernel && !by_slices) return quantized_product(*this, x, result, token_scale);
  c10::DimVector shape(x.sizes());
  shape.back() = outputs();
  const Tensor rows = x.flatten(0, -2);
  if (by_slices) return product_by_slices(*this, rows).view(shape);
  if (x.is_floating_point()) {
    return float_product(rows, matrix(x.scalar_type()), bias, to_scalar_type(result)).view(shape);
  }

  Tensor sums = integer_product(rows, matrix(at::kChar)).view(shape);
  const bool float_bias = bias.defined() && bias.is_floating_point();
  if (bias.defined() && !float_bias) sums.add_(bias);
  if (result == kInt32) return sums;

  const Affine affine =
      packs_scale ? read_scale(pack_scale(scale, offset)) : read_scale(scale, offset);
  const Tensor y = sums * affine.scale;
  if (token_scale.defined()) y.mul_(token_scale);
  if (affine.offset.defined()) y.add_(affine.offset);
  return convert(float_bias ? y.add_(bias) : y, result);
}

Size check_weight(Op& op, In weight, Size width) {
  const bool int4 = weight.dtype == kInt32;
  const bool along_k =
      int4 && op.stride(weight, -2) == 1 && (op.stride(weight, -1) != 1 || weight.shape[-2] == 1);
  op.check(weight.shape[-2] * (along_k ? kInt4PerWord : 1) == width, weight.name,
           " must be [K, N] with K = ", width, ", got shape ", weight.shape,
           int4 ? " of packed int4" : "");
  limit_inner_axis(op, weight);
  return weight.shape[-1] * (int4 && !along_k ? kInt4PerWord : 1);
}

Size LayerArguments::check(Op& op, DType input, Size width) const {
  const bool is_quantized = input == kInt8;
  op.check_tensor(weight, {input, kInt8, is_quantized ? kInt8 : kInt32});
  const Size outputs = check_weight(op, weight, width);
  const Shape experts = weight.shape.before(-2), per_output = experts + Shape{outputs};
  const DTypes any_bias = {kInt32, kFloat32, kFloat16, kBFloat16};
  op.check_optional(bias, is_quantized ? any_bias : kFloats, {per_output});
  if (!is_quantized) limit_bias_dtype(op, bias, input);
  op.unsupported(scale.name, !is_quantized && scale.present(), "with float inputs");
  op.check_optional(scale, {kFloat32, kBFloat16, kInt64}, {per_output});

  if (is_quantized || is_float(weight.dtype)) {
    for (const Arg* each : {&antiquant_scale, &antiquant_offset}) {
      op.unsupported(each->name, each->present(), "unless x holds floats and the weight integers");
    }
    return outputs;
  }
  const Size runs = antiquant_scale.rank() == weight.rank() ? antiquant_scale.shape[-2] : Size(1);
  op.check_tensor(antiquant_scale, {input}, {per_output, experts + Shape{runs, outputs}});
  op.check(runs != 0 && width % runs == 0, "the ", runs, " groups of ", antiquant_scale.name,
           " must divide K = ", width);
  op.check_optional(antiquant_offset, {input}, {antiquant_scale.shape});
  return outputs;
}

bool check_order(const Op& op, std::string_view argument, Ints given, c10::IntArrayRef usual,
                 c10::IntArrayRef other) {
  const c10::IntArrayRef order(given.data(), given.size());
  op.check(order.empty() || order == usual || order == other, argument, " should be ", usual,
           other == usual ? "" : concat(" or ", other), ", got ", order);
  return order == other;
}

void limit_inner_axis(Op& op, In matrix) {
  const Size inner = op.traces() ? Size(0) : matrix.shape[op.stride(matrix, -1) == 1 ? -1 : -2];
  op.limit(rules::kMatmulSize, inner < 65536, "the inner axis of ", matrix.name, " has length ",
           inner);
}

void limit_bias_dtype(const Op& op, In bias, DType input) {
  op.limit(rules::kMatmulBiasDtype, !bias.present() || bias.dtype == working_type(input),
           "the bias is ", bias.dtype, " and x is ", input);
}

Tensor activate(Activation activation, const Tensor& x) {
  switch (activation) {
    case Activation::kRelu: return x.relu();
    case Activation::kGelu: return at::gelu(x);
    case Activation::kTanhGelu: return at::gelu(x, "tanh");
    case Activation::kFastGelu: return (x.to(at::kFloat) * 1.702).sigmoid_().mul_(x).to(x.dtype());
    case Activation::kSilu: break;
  }
  return at::silu(x);
}

}  // namespace anynpu::backend::matmul
