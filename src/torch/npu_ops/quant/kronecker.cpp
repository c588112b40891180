// FlatQuant (arXiv 2410.09426): each token is a matrix, multiplied on both sides and then
// quantised.

#include "ops/quant/dynamic_quant.h"
#include "torch/npu_ops/core/record.h"
#include "torch/npu_ops/quant/options.h"

namespace anynpu::backend::quant {
namespace {

void kronecker_quant(Op& op, Out y, Out scale) {
  const Arg x = op.tensor("x"), left = op.tensor("kronecker_p1"), right = op.tensor("kronecker_p2");
  op.check_tensor(x, kHalves);
  op.check_rank(x, 3);
  const Size tokens = x.shape[0], m = x.shape[1], n = x.shape[2];
  op.check_tensor(left, {x.dtype}, {{m, m}});
  op.check_tensor(right, {x.dtype}, {{n, n}});
  const double ratio = op.arguments()["clip_ratio"].toOptional<double>().value_or(1);
  op.check(ratio >= 0x1p-100 && ratio <= 1, "clip_ratio must be above 0 and at most 1, got ",
           ratio);
  op.unsupported("dst_type_max",
                 op.arguments()["dst_type_max"].toOptional<double>().value_or(0) != 0);
  const bool mx = check_code_dtype(op, "dst_dtype", kInt32, {kInt32, kFloat4E2M1}) == kFloat4E2M1;
  op.unsupported("clip_ratio", mx && ratio != 1, "with a float4 result");
  const Shape packed = ops::shape_of_codes(op, x.shape, mx ? kFloat4E2M1 : kInt4);
  Op::result(y, mx ? kFloat4E2M1 : kInt32, mx ? Shape{tokens, m * packed[2]} : packed);
  Op::result(scale, mx ? kFloat8E8M0 : kFloat32,
             mx ? ops::shape_of_mx_scales({tokens, m * n}, 1) : Shape{tokens});
  if (op.traces()) return;

  const ops::Tensor rows = op.dense("x", left->matmul(x->matmul(*right)).flatten(1));
  ops::Tensor codes, scales;
  if (mx) {
    ops::quantize_mx(op, rows, 1, ops::kMxBlock, mx_format_of(kFloat4E2M1), codes, scales);
  } else {
    const auto target = static_cast<float>(ops::Codec::of(kInt4).largest * ratio);
    ops::quantize_rows_to(op, rows, {}, {}, kInt4, target, codes, scales);
  }
  y = op.made(codes).view(to_scalar_type(y.dtype));
  scale = op.made(scales).view(to_scalar_type(scale.dtype));
}

}  // namespace

const Operator kKroneckerQuant({
    .schema = "npu_kronecker_quant(Tensor x, Tensor kronecker_p1, Tensor kronecker_p2, float? "
              "clip_ratio=None, int? dst_dtype=None, float? dst_type_max=None) -> (Tensor out, "
              "Tensor quant_scale)",
    .summary = "`kronecker_p1 @ x[i] @ kronecker_p2` as MX float4, or as packed int4 whose largest "
               "size is `7 * clip_ratio`, as in upstream's tests.",
    .examples = "half(n, 4, 16), half(4, 4), half(16, 16), 0.9",
    .body = kronecker_quant,
    .chips = kFromA2,
});

}  // namespace anynpu::backend::quant
