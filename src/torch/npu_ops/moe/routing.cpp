// The routing operators of inference.

#include "ops/moe/finalize_routing.h"
#include "ops/moe/init_routing.h"
#include "ops/moe/regroup.h"
#include "torch/npu_ops/core/record.h"
#include "torch/npu_ops/matmul/coded.h"
#include "torch/npu_ops/quant/options.h"

namespace anynpu::backend::moe {
namespace {

// The element type of a quant_mode of the 950, or kUndefined for the modes of all chips.
DType mx_dtype_of(const Op& op, int64_t quant_mode) {
  if (quant_mode < 2) return kUndefined;
  op.unsupported("quant_mode", quant_mode > 3 && quant_mode != 9, "unless it is -1 to 3, or 9");
  return quant_mode == 2 ? kFloat8E5M2 : quant_mode == 3 ? kFloat8E4M3 : kFloat4E2M1;
}

// For codes or MX scales, which routing only copies.
ops::Tensor as_int8_rows(ops::Tensor tensor) {
  tensor.dtype = kInt8;
  tensor.shape = {tensor.shape[0], tensor.shape.from(1).numel()};
  return tensor;
}

void relabel(Op& op, const ops::Tensor& rows, DType dtype, const Shape& shape, Out out) {
  Op::result(out, dtype, shape);
  if (!op.traces() && !shape.empty()) out = op.made(rows).view(to_scalar_type(dtype));
}

// The tokens of the 950's modes, as they are or once they are quantised.
struct NarrowTokens {
  NarrowTokens(Op& op, In x, DType dtype, In scale) : codes(op.dense(x)), scales(op.dense(scale)) {
    const Size width = x.shape[1] * (ops::is_float4(dtype) ? 2 : 1);
    if (dtype == kHiFloat8) return;
    op.check_optional(scale, {kUInt8, kFloat8E8M0},
                      {ops::shape_of_mx_scales({x.shape[0], width}, 1)});
    has_mx_scales = scale.present();
  }

  NarrowTokens(Op& op, In x, DType dtype) : has_mx_scales(true) {
    op.check_tensor(x, kHalves);
    op.no_effect("scale", "with an MX quant_mode");
    ops::MxFormat format = mx_format_of(dtype);
    if (!ops::is_float4(dtype)) {
      format.rule = ops::MxRule::rounding_up(format.codec.largest);
      format.rule.offset -= 0xFFFF;  // Ascend looks only at the bits that bfloat16 has.
    }
    ops::quantize_mx(op, op.dense(x), 1, ops::kMxBlock, format, codes, scales);
  }

  ops::Tensor codes, scales;
  bool has_mx_scales = false;
};

// torch_npu's second version is CANN's third.
void init_routing_v2(Op& op, In x, In experts, In scale, In offset, int64_t active_num,
                     int64_t capacity, int64_t expert_num, int64_t drop_pad_mode,
                     int64_t count_type, bool count_flag, int64_t quant_mode, Ints range,
                     int64_t row_idx_type, MaybeInt /*x_dtype*/, Out expanded, Out rows, Out counts,
                     Out scales) {
  op.no_effect("offset", quant_mode != 0 && offset.present() && !offset.shape.empty(),
               "unless quant_mode is 0");
  const auto route = [&](const ops::Tensor& tokens, const ops::Tensor& factors, int64_t mode,
                         const std::array<ops::Tensor*, 4>& out) {
    ops::moe_init_routing_v3(op, tokens, op.dense(experts), factors, op.dense(offset), active_num,
                             capacity, expert_num, drop_pad_mode, count_type, count_flag, mode,
                             range, row_idx_type, *out[0], *out[1], *out[2], *out[3]);
  };
  const DType given = matmul::check_real_dtype(op, x, "x_dtype"), mx = mx_dtype_of(op, quant_mode);
  if (mx == kUndefined && !is_narrow_float(given)) {
    route(op.dense(x), op.dense(scale), quant_mode, {&expanded, &rows, &counts, &scales});
  } else {
    op.check_chip(k950);
    op.check_rank(x, 2);
    op.check(mx != kUndefined || quant_mode == -1, "quant_mode must be -1 for x in ", given);
    op.unsupported("drop_pad_mode", drop_pad_mode != 0, "with narrow floats");
    const NarrowTokens tokens =
        mx == kUndefined ? NarrowTokens(op, x, given, scale) : NarrowTokens(op, x, mx);
    ops::Tensor codes, powers;
    std::array<ops::Tensor, 3> again;
    route(as_int8_rows(tokens.codes), tokens.has_mx_scales ? ops::Tensor() : tokens.scales, -1,
          {&codes, &rows, &counts, &scales});
    relabel(op, codes, tokens.codes.dtype, codes.shape, expanded);
    if (tokens.has_mx_scales) {
      route(as_int8_rows(tokens.scales), {}, -1, {&powers, again.data(), &again[1], &again[2]});
      const bool flat = mx == kFloat8E4M3 || mx == kFloat8E5M2;
      relabel(op, powers, flat ? kFloat8E8M0 : kUInt8,
              flat ? powers.shape : tokens.scales.shape.with_size(0, powers.shape[0]), scales);
    }
  }
  Op::or_empty(counts, kInt64);
  Op::or_empty(scales, kFloat32);
}

void finalize_routing(Op& op, In expanded, In skip1, In skip2, In bias, In scales, In rows,
                      In experts, int64_t drop_pad_mode, int64_t k, Out y) {
  op.check(k >= 1 && rows.numel() % k == 0, "k must be positive and divide the ", rows.numel(),
           " indices, got ", k);
  op.check(k == 1 || scales.rank() != 2 || scales.shape.empty() || scales.shape[1] == k,
           "k must be the width of scales, got ", k, " and ", scales);
  Op::result(y, expanded.dtype, {rows.numel() / k, 0});
  ops::moe_finalize_routing_v2(op, op.dense(expanded), op.dense(rows), op.dense(skip1),
                               op.dense(skip2), op.dense(bias), op.dense(scales), op.dense(experts),
                               drop_pad_mode, y);
}

void re_routing(Op& op, In tokens, In counts, In token_scales, int64_t count_type, int64_t idx_type,
                Out permuted, Out scales, Out sources, Out totals) {
  ops::moe_re_routing(op, op.dense(tokens), op.dense(counts), op.dense(token_scales), count_type,
                      idx_type, permuted, scales, sources, totals);
  Op::or_empty(scales, kFloat32);
}

}  // namespace

const Operator kInitRouting({
    .schema = "npu_moe_init_routing(Tensor x, Tensor row_idx, Tensor expert_idx, int active_num) "
              "-> (Tensor, Tensor, Tensor)",
    .summary = "Permutes, with the caller's slot numbers. Returns the rows, each slot's row and "
               "the sorted experts.",
    .examples = "full(n, 8), order(2 * n).view(n, 2), data(ints(4, n, 2)), 3",
    .body = ops::moe_init_routing,
    .chips = kFromA2,
    .base_formats = kAllFamilies,
});

const Operator kInitRoutingV2({
    .schema = "npu_moe_init_routing_v2(Tensor x, Tensor expert_idx, *, Tensor? scale=None, Tensor? "
              "offset=None, int active_num=-1, int expert_capacity=-1, int expert_num=-1, int "
              "drop_pad_mode=0, int expert_tokens_num_type=0, bool expert_tokens_num_flag=False, "
              "int quant_mode=-1, int[2] active_expert_range=[], int row_idx_type=0, int? "
              "x_dtype=None) -> (Tensor, Tensor, Tensor, Tensor)",
    .summary =
        "Permutes, with counts, a capacity, a range of experts and int8 quantisation "
        "(`quant_mode` 0 or 1). A 950 also quantises to MX float8_e5m2 (2) and float8_e4m3fn (3) "
        "with scales that round up, and to MX float4 (9), and permutes narrow floats with their "
        "scales.",
    .examples = "full(n, 8), ints(4, n, 2), scale=full(n), active_num=5, expert_num=4, "
                "expert_tokens_num_type=2, expert_tokens_num_flag=True\n"
                "full(n, 8), ints(4, n, 2), expert_capacity=2, expert_num=4, drop_pad_mode=1, "
                "quant_mode=1\n"
                "half(n, 64), ints(4, n, 2), expert_num=4, quant_mode=3",
    .body = init_routing_v2,
    .base_formats = kAllFamilies,
});

const Operator kFinalizeRouting({
    .schema = "npu_moe_finalize_routing(Tensor expanded_permuted_rows, Tensor? skip1, Tensor? "
              "skip2, Tensor? bias, Tensor? scales, Tensor expanded_src_to_dst_row, Tensor? "
              "export_for_source_row, int? drop_pad_mode=0, int? k=1) -> Tensor",
    .summary = "Unpermutes, with residuals and a bias for each expert.",
    .examples = "full(2 * n, 8), full(n, 8), full(n, 8), full(4, 8), full(n, 2), order(2 * n), "
                "ints(4, n, 2)",
    .body = finalize_routing,
    .base_formats = kAllFamilies,
});

const Operator kComputeExpertTokens({
    .schema = "npu_moe_compute_expert_tokens(Tensor sorted_expert_for_source_row, int num_expert) "
              "-> Tensor",
    .summary = "The running count of sorted expert ids.",
    .examples = "ints(4, n).sort().values, 4",
    .body = ops::moe_compute_expert_tokens,
    .base_formats = kAllFamilies,
});

const Operator kReRouting({
    .schema = "npu_moe_re_routing(Tensor tokens, Tensor expert_token_num_per_rank, *, Tensor? "
              "per_token_scales=None, int expert_token_num_type=1, int idx_type=0, int? "
              "tokens_dtype=None) -> (Tensor, Tensor, Tensor, Tensor)",
    .summary = "Regroups rows from (rank, expert) to (expert, rank) order.",
    .examples = "half(n, 8), tensor([[1, 1], [n - 2, 0]]).clamp(0, n)",
    .body = re_routing,
    .unsupported = "tokens_dtype",
    .base_formats = kAllFamilies,
});

}  // namespace anynpu::backend::moe
