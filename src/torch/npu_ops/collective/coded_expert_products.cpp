// The products of expert_products.cpp, for narrow floats.

#include <string>

#include "torch/npu_ops/collective/expert_counts.h"
#include "torch/npu_ops/core/record.h"
#include "torch/npu_ops/matmul/coded.h"
#include "torch/npu_ops/quant/options.h"

namespace anynpu::backend::collective {
namespace {

// A matrix of codes with its scales, from the arguments whose names start with its own.
struct ScaledCodes {
  ScaledCodes(Op& op, matmul::Coded::Side which, std::string_view name, std::string_view scale_name,
              int rank)
      : side(which), codes(op.tensor(name)), scale(op.tensor(scale_name)) {
    op.check(codes.present() && scale.present(), name, " and ", scale_name, " are both needed");
    op.check_rank(codes, rank);
    const std::string mode_name = concat(name, "_quant_mode");
    const int64_t mode = op.arguments()[mode_name].toOptional<int64_t>().value_or(0);
    op.check(mode == 1 || mode == 6, mode_name, " must be given, as 1 (one scale) or 6 (MX)");
    mx = mode == 6;
    dtype = matmul::check_real_dtype(op, codes, concat(name, "_dtype"));
    op.check_dtype(name, dtype, {kHiFloat8, kFloat8E4M3, kFloat8E5M2, kFloat4E2M1});
    op.check(mx == (dtype != kHiFloat8), mode_name, " must be 1 for hifloat8 and else 6, got ",
             mode, " for ", dtype);
    op.check_dtype(scale_name, matmul::check_real_dtype(op, scale, concat(scale_name, "_dtype")),
                   {mx ? kFloat8E8M0 : kFloat32});
    mx ? op.check_rank(scale, rank + 1) : op.check_shape(scale, {1});
  }

  matmul::Coded coded(Op& op) const {
    const auto [m, n, k] = matmul::check_group_sizes(op, op.integers("group_size"));
    matmul::Coded matrix(op, side, codes, dtype);
    matrix.set_scale(op, scale, mx ? kFloat8E8M0 : kFloat32,
                     side == matmul::Coded::Side::kLeft ? m : n, k);
    return matrix;
  }

  Tensor values(Op& op) const {
    const Tensor expanded = coded(op).expand(op, kFloat32);
    return mx ? expanded : expanded.mul_(*scale);
  }

  matmul::Coded::Side side;
  Arg codes, scale;
  bool mx = false;
  DType dtype = kUndefined;
};

// Returns the shape of the weight's values.
Shape check_factors(Op& op, const ScaledCodes& x, const ScaledCodes& weight) {
  op.check(x.mx == weight.mx, x.codes.name, " and ", weight.codes.name,
           " must have the same quant mode");
  const matmul::Coded left = x.coded(op), right = weight.coded(op);
  op.unsupported(x.codes.name, left.breadth() != x.codes.shape[0],
                 "as float4 that is packed along its rows");
  matmul::check_depths(op, left, right);
  return right.shape();
}

DType check_half_dtype(const Op& op, std::string_view argument) {
  const MaybeInt number = op.arguments()[argument].toOptional<int64_t>();
  op.check(number.has_value(), argument, " must be a dtype, got None");
  return op.check_dtype_named(argument, number, kFloat16, kHalves);
}

struct CodedExperts {
  // Also declares and computes the shared expert's result.
  CodedExperts(Op& op, Out y, Out shared)
      : x(op, matmul::Coded::Side::kLeft, "gmm_x", "gmm_x_scale", 2),
        weight(op, matmul::Coded::Side::kRight, "gmm_weight", "gmm_weight_scale", 3),
        weights(check_factors(op, x, weight)),
        counts(op, x.codes.shape[0], weights) {
    Op::result(y, check_half_dtype(op, "gmm_y_dtype"), {counts.received_rows(), weights[2]});
    if (!op.arguments().given("mm_x")) {
      for (const char* name : {"mm_weight", "mm_x_scale", "mm_weight_scale"})
        op.check(!op.arguments().given(name), name, " needs mm_x");
      return;
    }
    const ScaledCodes left(op, matmul::Coded::Side::kLeft, "mm_x", "mm_x_scale", 2);
    const ScaledCodes right(op, matmul::Coded::Side::kRight, "mm_weight", "mm_weight_scale", 2);
    Op::result(shared, check_half_dtype(op, "mm_y_dtype"),
               {left.codes.shape[0], check_factors(op, left, right)[1]});
    if (!op.traces()) shared = matmul::multiply_coded(op, left.coded(op), right.coded(op));
  }

  ScaledCodes x, weight;
  Shape weights;
  ExpertCounts counts;
};

void alltoallv_quant_gmm(Op& op, Out y, Out shared, Out permuted) {
  const CodedExperts plan(op, y, shared);
  const int64_t rows = plan.counts.received_rows();
  const bool gives_rows = op.arguments()["permute_out_flag"].toBool();
  if (gives_rows) Op::result(permuted, plan.x.codes.dtype, plan.x.codes.shape.with_size(0, rows));
  if (op.traces()) return;

  const auto arrived = [&](In tensor) {
    const Tensor bytes = plan.counts.to_experts(as_bytes(*tensor).flatten(1));
    return op.describe(
        tensor.name,
        bytes.view(tensor->scalar_type()).view(plain(tensor.shape.with_size(0, rows))));
  };
  ScaledCodes x = plan.x;
  x.codes = arrived(x.codes);
  if (x.mx) x.scale = arrived(x.scale);
  y = plan.counts.multiply_received(x.values(op), plan.weight.values(op));
  if (gives_rows) permuted = *x.codes;
}

void quant_gmm_alltoallv(Op& op, Out y, Out shared) {
  const CodedExperts plan(op, y, shared);
  op.unsupported("comm_quant_mode",
                 op.arguments()["comm_quant_mode"].toOptional<int64_t>().value_or(0) != 0);
  if (op.traces()) return;

  const Tensor rows = plan.counts.multiply_to_send(plan.x.values(op), plan.weight.values(op));
  y = plan.counts.to_tokens(rows.to(to_scalar_type(y.dtype)));
}

constexpr const char* kCodedExchangeArguments =
    "(Tensor gmm_x, Tensor gmm_weight, Tensor gmm_x_scale, Tensor gmm_weight_scale, str hcom, int "
    "ep_world_size, int[] send_counts, int[] recv_counts, int gmm_y_dtype, *, Tensor? "
    "send_counts_tensor=None, Tensor? recv_counts_tensor=None, Tensor? mm_x=None, Tensor? "
    "mm_weight=None, Tensor? mm_x_scale=None, Tensor? mm_weight_scale=None, ";
constexpr std::string_view kCodedExchangeExample =
    "fp8(2 * n, 64), fp8(2, 64, 8), powers(2 * n, 1, 2), powers(2, 1, 8, 2), hcom, 2, [n, 0, n, "
    "0], "
    "[1, 2, 3, 4], torch.bfloat16, gmm_x_quant_mode=6, gmm_weight_quant_mode=6";

}  // namespace

const Operator kAlltoallvQuantGmm({
    .schema = {"npu_alltoallv_quant_gmm", kCodedExchangeArguments,
               "int? gmm_x_quant_mode=None, int? gmm_weight_quant_mode=None, int? "
               "mm_x_quant_mode=None, int? mm_weight_quant_mode=None, bool permute_out_flag=False, "
               "int[]? group_size=None, int? gmm_x_dtype=None, int? gmm_weight_dtype=None, int? "
               "gmm_x_scale_dtype=None, int? gmm_weight_scale_dtype=None, int? mm_x_dtype=None, "
               "int? mm_weight_dtype=None, int? mm_x_scale_dtype=None, int? "
               "mm_weight_scale_dtype=None, int? mm_y_dtype=None, str? comm_mode=None) -> (Tensor, "
               "Tensor, Tensor)"},
    .summary =
        "`npu_alltoallv_gmm` of HiFloat8 with one scale, which is the receiving rank's (mode "
        "1), or of float8 or float4 with MX scales, which go with their rows (mode 6).",
    .examples = kCodedExchangeExample,
    .body = alltoallv_quant_gmm,
    .chips = k950,
    .unsupported = "send_counts_tensor recv_counts_tensor",
});

const Operator kQuantGmmAlltoallv({
    .schema =
        {"npu_quant_gmm_alltoallv", kCodedExchangeArguments,
         "Tensor? comm_quant_scale=None, int? gmm_x_quant_mode=None, int? "
         "gmm_weight_quant_mode=None, int? mm_x_quant_mode=None, int? "
         "mm_weight_quant_mode=None, int? comm_quant_mode=None, int[]? group_size=None, int? "
         "gmm_x_dtype=None, int? gmm_weight_dtype=None, int? gmm_x_scale_dtype=None, int? "
         "gmm_weight_scale_dtype=None, int? mm_x_dtype=None, int? mm_weight_dtype=None, int? "
         "mm_x_scale_dtype=None, int? mm_weight_scale_dtype=None, int? comm_quant_dtype=None, "
         "int? mm_y_dtype=None, str? comm_mode=None) -> (Tensor, Tensor)"},
    .summary = "`npu_gmm_alltoallv` in the modes of `npu_alltoallv_quant_gmm`.",
    .examples = kCodedExchangeExample,
    .body = quant_gmm_alltoallv,
    .chips = k950,
    .unsupported = "send_counts_tensor recv_counts_tensor comm_quant_scale comm_quant_dtype",
});

}  // namespace anynpu::backend::collective
