// Products with a quantised weight.

#include "torch/npu_ops/matmul/quantized.h"

#include <algorithm>

#include "torch/device/formats.h"
#include "torch/npu_ops/core/record.h"
#include "torch/npu_ops/matmul/coded.h"
#include "torch/npu_ops/quant/arithmetic.h"
#include "torch/npu_ops/quant/options.h"

namespace anynpu::backend::matmul {
namespace {

// int8 by int4, with a scale for each run of K. Ascend multiplies by x - 8, and leaves it to the
// caller's offset to make up for that.
void int8_by_int4(Op& op, In x1, In x2, In scale, In offset, In token_scale, Size n,
                  MaybeInt output_dtype, Ints sizes, Out y) {
  op.check_rank(x1, 2);
  op.check_rank(x2, 2);
  const Size m = x1.shape[0], k = x1.shape[1];
  op.check(sizes.size() == 3 && sizes[0] == 0 && sizes[1] == 0 && sizes[2] > 0 && k != 0 &&
               k % sizes[2] == 0,
           "int8 x1 with int4 x2 needs group_sizes [0, 0, g], where g divides K = ", k, ", got ",
           c10::IntArrayRef(sizes.data(), sizes.size()));
  op.check_tensor(scale, {kInt64}, {{k / sizes[2], n}});
  op.check_tensor(offset, {kFloat32}, {{n}});
  op.check_tensor(token_scale, {kFloat32}, {{m, 1}});
  Op::result(y, op.check_dtype_named("output_dtype", output_dtype, kInt8, kHalves), {m, n});
  if (op.traces()) return;

  const Layer layer{.weight = *x2, .bias = *offset, .antiquant_scale = read_scale(*scale).scale};
  y = layer.apply(x1->to(at::kFloat).sub_(8), kFloat32).mul_(*token_scale);
}

void narrow_floats(Op& op, In x1, In x2, In scale, In token_scale, In bias, MaybeInt output_dtype,
                   Ints group_sizes, Out y) {
  const auto [group_m, group_n, group_k] = check_group_sizes(op, group_sizes);
  const DType scale_dtype = check_real_dtype(op, scale, "scale_dtype");
  Coded left(op, Coded::Side::kLeft, x1, check_real_dtype(op, x1, "x1_dtype"));
  // A float32 holds eight float4 values.
  Coded right(op, Coded::Side::kRight, x2,
              x2.dtype == kFloat32 ? kFloat4E2M1 : check_real_dtype(op, x2, "x2_dtype"));
  check_depths(op, left, right);
  left.set_scale(op, token_scale, check_real_dtype(op, token_scale, "pertoken_scale_dtype"),
                 group_m, group_k);
  // Ascend packs a lone float32 scale, and so loses 13 bits.
  const bool packs = scale_dtype == kFloat32 && !token_scale.present() && !op.traces();
  right.set_scale(op, packs ? op.describe(scale.name, pack_scale(scale->contiguous(), {})) : scale,
                  packs ? kInt64 : scale_dtype, group_n, group_k);
  if (left.has_blocks() && x2.dtype != kFloat32) {
    for (const Coded* side : {&left, &right}) side->limit_layout(op);
  }
  const Shape batch = broadcast_batches(op, x1, x2);
  const Size n = right.breadth();
  op.check_optional(bias, kFloats,
                    {bias.rank() == 3 && batch.rank() == 1 ? Shape{batch[0], 1, n} : Shape{n}});
  Op::result(y, op.check_dtype_named("output_dtype", output_dtype, kInt8, kFloats),
             batch + Shape{left.breadth(), n});
  if (!op.traces()) y = multiply_coded(op, left, right, *bias, y.dtype);
}

// The manual's tables of dtypes.
void limit_integers(const Op& op, In x1, In scale, In offset, In token_scale, In bias,
                    DType result) {
  limit_dtype(op, k310P, x1, {kInt8});
  limit_form(op, k310P, !token_scale.present() && (result == kInt8 || result == kFloat16),
             "there should be no pertoken_scale, and the result int8 or float16");
  limit_form(op, kBefore950, !offset.present() || result == kInt8, "offset is for an int8 result");
  limit_form(op, kBefore950, !token_scale.present() || result != kInt8,
             "pertoken_scale is for a 16-bit result");
  if (result == kBFloat16 || result == kInt32) {
    limit_dtype(op, kBefore950, scale, {kFloat32, kBFloat16}, "for this result");
    limit_dtype(op, kBefore950, bias, {kInt32, kFloat32, kBFloat16}, "for this result");
  } else if (token_scale.present()) {
    limit_dtype(op, kBefore950, scale, {kFloat32}, "with pertoken_scale and a float16 result");
  } else {
    limit_dtype(op, kBefore950, scale, {kFloat32, kInt64}, "for this result");
    limit_dtype(op, kBefore950, bias, {kInt32}, "for this result without pertoken_scale");
  }
}

void quant_matmul(Op& op, In x1, In x2, In scale, In offset, In token_scale, In bias,
                  MaybeInt output_dtype, MaybeInt /*x1_dtype*/, MaybeInt /*x2_dtype*/,
                  MaybeInt /*pertoken_scale_dtype*/, MaybeInt /*scale_dtype*/, Ints group_sizes,
                  Out y) {
  op.check_rank(x1, 2, 6);
  op.check_rank(x2, 2, 6);
  const int64_t format = op.traces() ? 0 : format_of(*x2);
  op.limit(rules::kWeightFormat, !is_internal(format) || is_fractal_nz(format),
           "x2 should be in the original image format or nz format, but it is ", format);
  for (const Arg* each : {&x1, &x2}) limit_not_empty(op, *each);
  if (is_narrow_float(check_real_dtype(op, x1, "x1_dtype"))) {
    op.unsupported("offset", offset.present(), "with narrow floats");
    return narrow_floats(op, x1, x2, scale, token_scale, bias, output_dtype, group_sizes, y);
  }
  op.check_tensor(x1, {kInt8, kInt32});
  check_own_dtype(op, x2, "x2_dtype");
  check_own_dtype(op, scale, "scale_dtype");
  check_own_dtype(op, token_scale, "pertoken_scale_dtype");
  limit_inner_axis(op, x1);
  const Size m = x1.shape[-2],
             n = check_weight(op, x2, x1.shape[-1] * (x1.dtype == kInt32 ? kInt4PerWord : 1));
  if (x1.dtype == kInt8 && x2.dtype == kInt32) {
    op.unsupported("bias", bias.present(), "with int8 x1 and int4 x2");
    return int8_by_int4(op, x1, x2, scale, offset, token_scale, n, output_dtype, group_sizes, y);
  }

  op.check_tensor(x2, {x1.dtype});
  op.unsupported("group_sizes", std::ranges::any_of(group_sizes, std::identity()),
                 "unless x1 is int8 and x2 int4");
  const Shape batch = broadcast_batches(op, x1, x2);
  const DType result = op.check_dtype_named("output_dtype", output_dtype, kInt8,
                                            {kInt8, kFloat16, kBFloat16, kInt32});
  op.check_tensor(scale, {kFloat32, kBFloat16, kInt64}, {{1}, {n}});
  op.check_optional(offset, {kFloat32}, {{1}, {n}});
  op.check_optional(token_scale, {kFloat32}, {{m}});
  const bool bias_by_batch = bias.rank() == 3 && batch.rank() == 1;
  op.check_optional(bias, {kInt32, kFloat32, kFloat16, kBFloat16},
                    {bias_by_batch ? Shape{batch[0], 1, n} : Shape{n}});
  if (result == kInt32) {
    for (const Arg* each : {&offset, &token_scale})
      op.unsupported(each->name, each->present(), "with an int32 result");
    op.check_optional(bias, {kInt32});
  }
  limit_integers(op, x1, scale, offset, token_scale, bias, result);
  Op::result(y, result, batch + Shape{m, n});
  if (op.traces()) return;

  const Tensor x = x1.dtype == kInt32 ? unpack_int4(*x1) : *x1;
  Layer layer{.weight = *x2, .bias = *bias, .scale = *scale, .offset = *offset};
  layer.packs_scale =
      scale.dtype == kFloat32 && !token_scale.present() && (result == kInt8 || result == kFloat16);
  const Tensor column = token_scale.present() ? token_scale->unsqueeze(1) : Tensor();
  if (x2.rank() == 2) {
    y = layer.apply(x, result, column);
    return;
  }
  const auto by_item = [&](const Tensor& matrices) {
    const int64_t rows = matrices.size(-2), columns = matrices.size(-1);
    return matrices.expand(plain(batch + Shape{rows, columns}))
        .reshape({batch.numel(), rows, columns});
  };
  const Tensor inputs = by_item(x), weights = by_item(layer.matrix(at::kChar));
  y = x.new_empty({batch.numel(), m, n}, to_scalar_type(result));
  for (int64_t i = 0; i < batch.numel(); ++i) {
    layer.weight = weights[i];
    if (bias_by_batch) layer.bias = (*bias)[i];
    (*y)[i].copy_(layer.apply(inputs[i], result, column));
  }
}

void weight_quant_matmul(Op& op, In x, In weight, In scale, In offset, In quant_scale,
                         In quant_offset, In bias, int64_t run, Out y) {
  op.check_tensor(x, kHalves);
  op.check_tensor(weight, {kInt8, kInt32});
  op.check_rank(x, 2);
  op.check_rank(weight, 2);
  const Size k = x.shape[1], n = check_weight(op, weight, k);
  op.check(run == 0 || (run > 0 && run % 32 == 0 && run < k),
           "antiquant_group_size must be 0 or a multiple of 32 below K = ", k, ", got ", run);
  const auto check_parameter = [&](In values, DTypes dtypes, bool by_run) {
    if (by_run) return op.check_optional(values, dtypes, {{(k + run - 1) / run, n}});
    op.check_optional(values, dtypes, {{1}, {n}, {1, 1}, {1, n}});
  };
  check_parameter(scale, {x.dtype}, run > 0);
  check_parameter(offset, {x.dtype}, run > 0);
  check_parameter(quant_scale, {kFloat32, kInt64}, false);
  op.unsupported("quant_offset", quant_offset.present() && !quant_scale.present(),
                 "without quant_scale");
  check_parameter(quant_offset, {kFloat32}, false);
  op.check_optional(bias, kFloats, {{n}, {1, n}});
  limit_bias_dtype(op, bias, x.dtype);
  limit_inner_axis(op, x);
  for (const Arg* each : {&x, &weight}) limit_not_empty(op, *each);
  limit_form(op, kBefore950, k < 65536 && n < 65536, "K and N should be below 65536, got ", k,
             " and ", n);
  limit_form(op, kBefore950,
             (!offset.present() || offset.shape == scale.shape) &&
                 (!quant_offset.present() || quant_offset.shape == quant_scale.shape),
             "each offset should have the shape of its scale");
  limit_dtype(op, k310P, weight, {kInt8});
  limit_form(op, k310P, !quant_scale.present(), "quant_scale is for later chips");
  if (!op.traces() && is_fractal_nz(format_of(*weight))) {
    limit_form(op, kA2 | kA3, !quant_scale.present(),
               "quant_scale is for a weight in the ND format");
    const bool transposed = weight->stride(1) != 1;
    limit_form(op, kA2 | kA3,
               weight.dtype != kInt32 || (run == 0 ? transposed
                                                   : !transposed && (run == 64 || run == 128) &&
                                                         k % run == 0 && n % 64 == 0),
               "a FRACTAL_NZ int4 weight should be transposed, or else have groups of 64 or 128 "
               "that divide K, "
               "and N a multiple of 64");
  }
  Op::result(y, quant_scale.present() ? kInt8 : x.dtype, {x.shape[0], n});
  if (op.traces()) return;

  const Layer layer{.weight = *weight,
                    .bias = *bias,
                    .antiquant_scale = *scale,
                    .antiquant_offset = *offset,
                    .group_size = run};
  y = layer.apply(*x, quant_scale.present() ? kFloat32 : x.dtype);
  if (!quant_scale.present()) return;
  const Affine affine = read_scale(*quant_scale, *quant_offset);
  y = quantize(*y, Scaling::kMultiply, affine.scale, affine.offset);
}

}  // namespace

Shape broadcast_batches(const Op& op, In x1, In x2) {
  const Shape a = x1.shape.before(-2), b = x2.shape.before(-2);
  Shape batch = a.rank() >= b.rank() ? a : b;
  for (int axis = -std::min(a.rank(), b.rank()); axis < 0; ++axis)
    batch = batch.with_size(axis, a[axis] == 1 ? b[axis] : a[axis]);
  op.check(a.broadcasts_to(batch) && b.broadcasts_to(batch),
           "the batches of x1 and x2 must broadcast, got ", a, " and ", b);
  return batch;
}

const Operator kQuantMatmul({
    .schema = "npu_quant_matmul(Tensor x1, Tensor x2, Tensor scale, *, Tensor? offset=None, "
              "Tensor? pertoken_scale=None, Tensor? bias=None, int? output_dtype=None, int? "
              "x1_dtype=None, int? x2_dtype=None, int? pertoken_scale_dtype=None, int? "
              "scale_dtype=None, int[]? group_sizes=None, Tensor? y_scale=None) -> Tensor",
    .summary = "int8 or int4 by the same, summed exactly: `(sum + int32 bias) * scale * "
               "pertoken_scale + offset + float bias`, by default as int8. An int32 result is the "
               "plain sum. With `group_sizes=[0, 0, g]` also int8 by int4: `((x1 - 8) @ (x2 * "
               "scale) + offset) * pertoken_scale`. Also [narrow "
               "floats](matmul-and-quantisation.md#products-of-narrow-floats).",
    .examples = "int8(n, 32), int8(32, 16), full(1) / 9\nint8(2, n, 32), int8(2, 32, 16), "
                "full(16), pertoken_scale=full(n), output_dtype=torch.float16\nfp8(n, 64), fp8(64, "
                "16), full(16), "
                "pertoken_scale=full(n), output_dtype=torch.float16",
    .body = quant_matmul,
    .unsupported = "y_scale",
});

const Operator kWeightQuantMatmul({
    .schema = "npu_weight_quant_batchmatmul(Tensor x, Tensor weight, Tensor antiquant_scale, "
              "Tensor? antiquant_offset=None, Tensor? quant_scale=None, Tensor? quant_offset=None, "
              "Tensor? bias=None, int antiquant_group_size=0, int inner_precise=0, int? "
              "weight_dtype=None) -> Tensor",
    .summary =
        "`x @ ((weight + antiquant_offset) * antiquant_scale) + bias`, with int8 or int4 weights.",
    .examples = "half(n, 32), int8(32, 16), half(16)",
    .body = weight_quant_matmul,
    .unsupported = "weight_dtype",
    .hints = "inner_precise",
});

}  // namespace anynpu::backend::matmul
