// The operators that scale each row by a statistic of its own: normalisation and npu_dynamic_quant.

#include <ATen/ops/native_layer_norm.h>
#include <ATen/ops/native_layer_norm_backward.h>
#include <ATen/ops/zeros_like.h>

#include "ops/norm/rms_norm.h"
#include "ops/quant/dynamic_quant.h"
#include "runtime/rule_table.h"
#include "torch/npu_ops/define.h"
#include "torch/npu_ops/fused/fused.h"

namespace anynpu::backend::fused {
namespace {

Tensors2 normalize(std::string_view name, decltype(ops::rms_norm)& form, const Tensor& self,
                   const Tensor& gamma, double epsilon) {
  TorchCall call(name, "self", self);
  ops::Tensor y;
  ops::Tensor rstd;
  form(call, call.input("self", self), call.input("gamma", gamma), epsilon, y, rstd);
  return {call.result(y), call.result(rstd)};
}

Tensors2 rms_norm(const Tensor& self, const Tensor& gamma, double epsilon) {
  return normalize("npu_rms_norm", ops::rms_norm, self, gamma, epsilon);
}

Tensors2 gemma_rms_norm(const Tensor& self, const Tensor& gamma, double epsilon) {
  return normalize("npu_gemma_rms_norm", ops::gemma_rms_norm, self, gamma, epsilon);
}

Tensors3 add_rms_norm(const Tensor& x1, const Tensor& x2, const Tensor& gamma, double epsilon) {
  TorchCall call("npu_add_rms_norm", "x1", x1);
  ops::Tensor y;
  ops::Tensor rstd;
  ops::Tensor sum;
  ops::add_rms_norm(call, call.input("x1", x1), call.input("x2", x2), call.input("gamma", gamma),
                    epsilon, y, rstd, sum);
  return {call.result(y), call.result(rstd), call.result(sum)};
}

Tensors2 rms_norm_backward(const Tensor& dy, const Tensor& self, const Tensor& gamma,
                           const Tensor& rstd) {
  TorchCall call("npu_rms_norm_backward", "dy", dy);
  ops::Tensor dx;
  ops::Tensor dgamma;
  ops::rms_norm_grad(call, call.input("dy", dy), call.input("self", self), call.input("rstd", rstd),
                     call.input("gamma", gamma), dx, dgamma);
  return {call.result(dx), call.result(dgamma)};
}

Tensor dense_float(const Tensor& tensor) { return tensor.to(at::kFloat).contiguous(); }

// The checked input of add_layer_norm, in both directions.
struct LayerNormInput {
  LayerNormInput(const Composition& call, const Tensor& x1, const Tensor& x2, const Tensor& gamma) {
    call.expect("x1", x1, kFloatTypes);
    call.expect("x2", x2, kFloatTypes, {x1.sym_sizes()});
    call.expect("gamma", gamma, kFloatTypes);
    const int64_t kept = x1.dim() - gamma.dim();
    call.check(gamma.dim() > 0 && gamma.numel() > 0 && kept >= 0 &&
                   x1.sizes().slice(kept) == gamma.sizes(),
               "gamma must match the last axes of x1 and not be empty, got gamma ", gamma.sizes(),
               " and x1 ", x1.sizes());
    sum = x1.to(at::kFloat).add(x2).contiguous();
    dtype = x1.dtype() == x2.dtype() ? x1.scalar_type() : at::kFloat;
    statistic_shape = x1.sym_sizes().slice(0, kept).vec();
    statistic_shape.emplace_back(1);
  }

  Tensor sum;  // float32
  c10::ScalarType dtype;
  std::vector<c10::SymInt> statistic_shape;
};

// The sum is returned whether or not it is asked for.
Tensors4 add_layer_norm(const Tensor& x1, const Tensor& x2, const Tensor& gamma, const Tensor& beta,
                        double epsilon, bool /*additional_output*/) {
  const Composition call("npu_add_layer_norm", "x1", x1);
  const LayerNormInput input(call, x1, x2, gamma);
  call.expect("beta", beta, kFloatTypes, {gamma.sym_sizes()});
  const auto [y, mean, rstd] = at::native_layer_norm(input.sum, gamma.sizes(), dense_float(gamma),
                                                     dense_float(beta), epsilon);
  return {y.to(input.dtype), mean.view_symint(input.statistic_shape),
          rstd.view_symint(input.statistic_shape), input.sum.to(input.dtype)};
}

Tensors4 add_layer_norm_backward(const MaybeTensor& dy, const Tensor& x1, const Tensor& x2,
                                 const Tensor& rstd, const Tensor& mean, const Tensor& gamma,
                                 const MaybeTensor& dsum) {
  const Composition call("npu_add_layer_norm_backward", "x1", x1);
  const LayerNormInput input(call, x1, x2, gamma);
  call.expect_if_given("dy_opt", given(dy), kFloatTypes, {x1.sym_sizes()});
  call.expect_if_given("dsum_opt", given(dsum), kFloatTypes, {x1.sym_sizes()});
  call.expect("rstd", rstd, {at::kFloat}, {input.statistic_shape});
  call.expect("mean", mean, {at::kFloat}, {input.statistic_shape});

  const Tensor weight = dense_float(gamma);  // Also in place of beta, whose values do not matter.
  const auto [through_y, dgamma, dbeta] = at::native_layer_norm_backward(
      is_given(dy) ? dense_float(*dy) : at::zeros_like(input.sum), input.sum, gamma.sizes(),
      mean.contiguous(), rstd.contiguous(), weight, weight, {true, true, true});
  if (is_given(dsum)) through_y.add_(*dsum);
  const Tensor dx = through_y.to(input.dtype);
  return {dx, dx.clone(), dgamma, dbeta};
}

Tensors2 quantize_rows(TorchCall& call, const Tensor& x, const MaybeTensor& smooth_scales,
                       const MaybeTensor& group_index, bool int4) {
  ops::Tensor y;
  ops::Tensor scale;
  ops::quantize_rows(call, call.input("input", x), call.input("smooth_scales", smooth_scales),
                     call.input("group_index", group_index), int4, y, scale);
  return {call.result(y), call.result(scale)};
}

Tensors2 dynamic_quant(const Tensor& input, const MaybeTensor& smooth_scales,
                       const MaybeTensor& group_index, std::optional<int64_t> dst_type,
                       std::string_view mode, double dst_type_max) {
  Composition call("npu_dynamic_quant", "input", input);
  call.expect("input", input, kFloatTypes);
  call.expect_rank("input", input, 2, ops::Shape::kMaxRank);
  const bool int4 =
      call.dtype_argument("dst_type", dst_type, at::kChar, {at::kChar, at::kQUInt4x2}) != at::kChar;
  call.unsupported("dst_type_max", dst_type_max != 0);
  call.check(mode == "pertoken" || mode == "perchannel" || mode == "pertensor",
             "quant_mode must be pertoken, perchannel or pertensor, got '", mode, "'");
  call.limit(rules::kDynamicQuantForm, input.scalar_type() != at::kFloat && mode == "pertoken",
             "input is ", to_dtype(input.scalar_type()), " and quant_mode is ", mode);
  if (mode == "pertoken") return quantize_rows(call, input, smooth_scales, group_index, int4);

  call.unsupported("group_index", is_given(group_index), "unless quant_mode is pertoken");
  call.unsupported("an int4 dst_type", int4, "unless quant_mode is pertoken");
  if (mode == "perchannel") {
    const auto [y, scale] = quantize_rows(call, input.mT(), smooth_scales, {}, int4);
    return {y.mT().contiguous(), scale};
  }
  call.expect_if_given("smooth_scales", given(smooth_scales), {input.scalar_type(), at::kFloat},
                       {{input.size(-1)}});
  const Tensor smoothed =
      is_given(smooth_scales) ? input.mul(smooth_scales->to(at::kFloat)) : input;
  const auto [y, scale] = quantize_rows(call, smoothed.reshape({1, input.numel()}), {}, {}, int4);
  return {y.view(input.sizes()), scale};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(npu, m) {
  define(m, "npu_rms_norm(Tensor self, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor)",
         TORCH_FN(rms_norm));
  define(m,
         "npu_rms_norm_backward(Tensor dy, Tensor self, Tensor gamma, Tensor rstd) -> (Tensor, "
         "Tensor)",
         TORCH_FN(rms_norm_backward));
  define(m,
         "npu_gemma_rms_norm(Tensor self, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor)",
         TORCH_FN(gemma_rms_norm));
  define(m,
         "npu_add_rms_norm(Tensor x1, Tensor x2, Tensor gamma, float epsilon=1e-06) -> (Tensor, "
         "Tensor, Tensor)",
         TORCH_FN(add_rms_norm));
  define(m,
         "npu_add_layer_norm(Tensor x1, Tensor x2, Tensor gamma, Tensor beta, float epsilon=1e-05, "
         "bool additional_output=False) -> (Tensor, Tensor, Tensor, Tensor)",
         TORCH_FN(add_layer_norm));
  define(m,
         "npu_add_layer_norm_backward(Tensor? dy_opt, Tensor x1, Tensor x2, Tensor rstd, Tensor "
         "mean, Tensor gamma, Tensor? dsum_opt) -> (Tensor, Tensor, Tensor, Tensor)",
         TORCH_FN(add_layer_norm_backward));
  define(
      m,
      "npu_dynamic_quant(Tensor input, *, Tensor? smooth_scales=None, Tensor? group_index=None, "
      "int? dst_type=None, str quant_mode='pertoken', float dst_type_max=0.0) -> (Tensor, Tensor)",
      TORCH_FN(dynamic_quant));
}

}  // namespace anynpu::backend::fused
