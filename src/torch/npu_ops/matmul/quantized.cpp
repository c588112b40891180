// Products with a weight of integers.

#include <algorithm>

#include "torch/npu_ops/core/record.h"
#include "torch/npu_ops/matmul/layer.h"
#include "torch/npu_ops/quant/arithmetic.h"

namespace anynpu::backend::matmul {
namespace {

// The axes before the last two.
Shape broadcast_batches(const Op& op, In x1, In x2) {
  const Shape a = x1.shape.before(-2), b = x2.shape.before(-2);
  Shape batch = a.rank() >= b.rank() ? a : b;
  for (int axis = -std::min(a.rank(), b.rank()); axis < 0; ++axis)
    batch = batch.with_size(axis, a[axis] == 1 ? b[axis] : a[axis]);
  op.check(a.broadcasts_to(batch) && b.broadcasts_to(batch),
           "the batches of x1 and x2 must broadcast, got ", a, " and ", b);
  return batch;
}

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

void quant_matmul(Op& op, In x1, In x2, In scale, In offset, In token_scale, In bias,
                  MaybeInt output_dtype, Ints group_sizes, Out y) {
  op.check_tensor(x1, {kInt8, kInt32});
  op.check_rank(x1, 2, 6);
  op.check_rank(x2, 2, 6);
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
  Op::result(y, result, batch + Shape{m, n});
  if (op.traces()) return;

  const Tensor x = x1.dtype == kInt32 ? unpack_int4(*x1) : *x1;
  Layer layer{.weight = *x2, .bias = *bias, .scale = *scale, .offset = *offset};
  if (scale.dtype == kFloat32 && !token_scale.present() &&
      (result == kInt8 || result == kFloat16)) {
    layer.scale = pack_scale(*scale, std::exchange(layer.offset, Tensor()));
  }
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

const Operator kQuantMatmul({
    .schema = "npu_quant_matmul(Tensor x1, Tensor x2, Tensor scale, *, Tensor? offset=None, "
              "Tensor? pertoken_scale=None, Tensor? bias=None, int? output_dtype=None, int? "
              "x1_dtype=None, int? x2_dtype=None, int? pertoken_scale_dtype=None, int? "
              "scale_dtype=None, int[]? group_sizes=None, Tensor? y_scale=None) -> Tensor",
    .summary = "int8 or int4 by the same, summed exactly: `(sum + int32 bias) * scale * "
               "pertoken_scale + offset + float bias`, by default as int8. An int32 result is the "
               "plain sum. With `group_sizes=[0, 0, g]` also int8 by int4: `((x1 - 8) @ (x2 * "
               "scale) + offset) * pertoken_scale`.",
    .examples = "int8(n, 32), int8(32, 16), full(1) / 9\nint8(2, n, 32), int8(2, 32, 16), "
                "full(16), pertoken_scale=full(n), output_dtype=torch.float16",
    .body = quant_matmul,
    .unsupported = "x1_dtype x2_dtype pertoken_scale_dtype scale_dtype y_scale",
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
