// Rotations by angles that the caller gives for each token.

#include "torch/npu_ops/rotary/rotary.h"

#include <ATen/ops/eye.h>

#include "ops/core/limits.h"
#include "runtime/rule_table.h"
#include "torch/device/options.h"
#include "torch/npu_ops/core/record.h"

namespace anynpu::backend::rotary {

using ops::RotaryMode;

RotaryMode check_mode(const Op& op, std::string_view name) {
  op.check(name == "half" || name == "interleave", "The rotary_mode of ", op.name(),
           " should be half or interleave, but got '", name, "'");
  return name == "half" ? RotaryMode::kHalf : RotaryMode::kInterleave;
}

ops::Angles angles_for(Op& op, In x, In cos, In sin, RotaryMode mode) {
  op.check_tensor(x, kFloats);
  const auto cast = [&](Arg angle) {
    op.check_tensor(angle, kFloats);
    if (angle.dtype != x.dtype && !op.traces()) angle.value = angle->to(x->dtype());
    angle.dtype = x.dtype;
    return op.strided(angle, 1);
  };
  return {cast(cos), cast(sin), mode};
}

void deinterleave_and_rotate(Op& op, In x, In cos, In sin, ops::Tensor& y) {
  op.check(x.shape[-1] % 2 == 0, "the part to rotate must have an even width, got shape ", x.shape);
  Arg halves = x;
  if (!op.traces()) halves.value = x->unflatten(-1, {x.shape[-1] / 2, 2}).mT().flatten(-2);
  ops::rotate(op, op.strided(halves, 1), angles_for(op, x, cos, sin, RotaryMode::kHalf), y);
}

namespace {

Tensor widened(const Tensor& tensor, const Tensor& like) {
  return tensor.to(like.scalar_type()).to(at::kFloat);
}

bool rotates_just_in_time() { return ops::chip_is(kBeforeA2) || jit_compile_is_on(); }

void rotary_mul(Op& op, In self, In cos, In sin, std::string_view mode, In matrix, Out y) {
  const ops::Angles angles = angles_for(op, self, cos, sin, check_mode(op, mode));
  ops::check_rotation(op, self, angles);
  op.limit(rules::kRotaryJit, mode == "half" || !rotates_just_in_time(),
           "npu_rotary_mul in aclop only support rotary_mode with half, but got ", mode);
  op.limit(rules::kRotaryShape, self.rank() == 4 || ops::chip_is(kFromA2),
           "before A2, self must be 4-D, got ", self);
  if (!matrix.present()) {
    ops::limit_layout(op, self, angles, /*learns_angles=*/false);
    return ops::rotate(op, op.strided(self, 1), angles, y);
  }
  op.no_effect("rotate", rotates_just_in_time(), "before A2, or with jit_compile=True");
  op.check_tensor(matrix, kFloats, {{self.shape[-1], self.shape[-1]}});
  Op::result(y, self.dtype, self.shape);
  if (op.traces()) return;

  const Tensor x = self->to(at::kFloat);
  y = x.mul(widened(*cos, *self))
          .add_(x.matmul(widened(*matrix, *self)).mul_(widened(*sin, *self)));
}

// Without x, only dx is computed.
void rotary_mul_grad(Op& op, In grad, In x, In cos, In sin, std::string_view mode, Out dx, Out dcos,
                     Out dsin) {
  const bool is_plain = mode == "half" && grad.rank() == 4 && cos.rank() == 4 && sin.rank() == 4;
  op.limit(rules::kRotaryJit, is_plain || !rotates_just_in_time(), "got rotary_mode ", mode, ", ",
           grad, " and ", cos);
  ops::rotate_grad(op, op.strided(grad, 1), angles_for(op, grad, cos, sin, check_mode(op, mode)),
                   op.strided(x, 1), dx, dcos, dsin);
}

void rotary_mul_input_grad(Op& op, In grad, In cos, In sin, std::string_view mode, Out dx) {
  Output unused;
  rotary_mul_grad(op, grad, {}, cos, sin, mode, dx, unused, unused);
}

void apply_rotary_pos_emb(Op& op, In query, In key, In cos, In sin, std::string_view layout,
                          std::string_view mode, Out new_query, Out new_key) {
  const auto pairs = static_cast<RotaryMode>(
      op.check_choice("rotary_mode", mode, {"half", "interleave", "quarter"}));
  op.check_choice("layout", layout, {"BSND", "BSH", "TND", "BNSD", "SBND"});
  const int rank = layout == "TND" ? 3 : 4;
  op.check_tensor(query, kFloats);
  op.check_rank(query, rank);
  op.check_tensor(key, {query.dtype});
  op.check_rank(key, rank);
  op.check_tensor(cos, {query.dtype});
  op.check_tensor(sin, {query.dtype}, {cos.shape});
  op.check(cos.rank() == rank && cos.shape[layout == "BNSD" ? -3 : -2] == 1, "cos must be ", rank,
           "-D with 1 on the head axis of layout ", layout, ", got shape ", cos.shape);
  op.limit(rules::kRotaryPosEmbForm,
           mode == "half" && layout != "BNSD" && layout != "SBND" &&
               (query.shape[-1] == 64 || query.shape[-1] == 128),
           "layout is ", layout, ", rotary_mode ", mode, " and the head size ", query.shape[-1]);

  const ops::Angles angles = angles_for(op, query, cos, sin, pairs);
  ops::check_rotation(op, key, angles);  // Neither changes unless both are valid.
  const bool is_bsnd = layout == "BSND" || layout == "BSH";
  for (const Arg* x : {&query, &key}) {
    op.limit(rules::kRotaryLayout, !is_bsnd || x->shape[1] == cos.shape[1],
             "all input dim1 must equal, got ", *x, " and ", cos);
    op.limit(rules::kRotaryPosEmbForm,
             op.traces() || (x->shape[0] == cos.shape[0] && !x->shape.empty()), "got ", *x, " and ",
             cos);
  }
  for (const Arg* x : {&query, &key}) ops::rotate_in_place(op, op.in_place(*x, 1), angles);
  new_query = *query;
  new_key = *key;
}

void interleave_rope(Op& op, In x, In cos, In sin, Out y) {
  op.check_tensor(x, kFloats);
  op.check_rank(x, 4);
  op.limit(rules::kLatentAttentionShape, x.shape[-1] == 64, "x has shape ", x.shape);
  deinterleave_and_rotate(op, x, cos, sin, y);
  ops::limit_to_newer_chips(op);
  ops::limit_to_dtypes(op, x, kHalves);
  ops::limit_to_dtype_of(op, cos, x);
  ops::limit_to_dtype_of(op, sin, x);
  op.limit(rules::kFusedForm,
           op.traces() || cos.rank() != 4 || (cos.shape[0] == x.shape[0] && cos.shape[1] == 1),
           "cos should be [B, 1, S or 1, D], got ", cos, " and ", x);
}

Tensors rotary_mul_formula(const Saved& s);

}  // namespace

const Operator kRotaryMul({
    .schema = "npu_rotary_mul(Tensor self, Tensor r1, Tensor r2, str rotary_mode='half', Tensor? "
              "rotate=None) -> Tensor",
    .summary = "`self * r1 + R(self) * r2`. A `rotate` matrix makes `R(self) = self @ rotate`.",
    .examples = "half(2, n, 3, 64), half(2, n, 1, 64), half(2, n, 1, 64)",
    .body = rotary_mul,
    // Few models learn their angles, and only that needs the input.
    .gradient = {.inputs = "self r1 r2 rotate",
                 .saves = "r1 r2 rotate self!r1 self!r2 self?rotate",
                 .formula = rotary_mul_formula},
    .sharding = {"rotary"},
    .base_formats = k950,
});

const Operator kRotaryMulGrad({
    .schema = "npu_rotary_mul_backward(Tensor grad, Tensor self, Tensor r1, Tensor r2, str "
              "rotary_mode='half') -> (Tensor, Tensor, Tensor)",
    .summary = "The gradients of `self`, `r1` and `r2`, always all three.",
    .examples = "half(2, n, 3, 64), half(2, n, 3, 64), half(2, n, 1, 64), half(2, n, 1, 64)",
    .body = rotary_mul_grad,
    .sharding = {"rotary"},
    .base_formats = k950,
});

const Operator kRotaryMulInputGrad({
    .schema = "anynpu::_rotary_mul_input_grad(Tensor grad, Tensor r1, Tensor r2, str rotary_mode) "
              "-> Tensor",
    .examples = "half(2, n, 3, 64), half(2, n, 1, 64), half(2, n, 1, 64), 'half'",
    .body = rotary_mul_input_grad,
    .sharding = {"rotary"},
});

const Operator kApplyRotaryPosEmb({
    .schema = "npu_apply_rotary_pos_emb(Tensor query, Tensor key, Tensor cos, Tensor sin, str "
              "layout='BSND', str rotary_mode='half') -> (Tensor, Tensor)",
    .summary = "Rotates `query` and `key` in place, and returns them. The mode `quarter` is `half` "
               "within each half.",
    .examples = "half(2, n, 3, 64), half(2, n, 2, 64), half(2, n, 1, 64), half(2, n, 1, 64)",
    .body = apply_rotary_pos_emb,
    .writes = "query key",
    .base_formats = kAllFamilies,
});

const Operator kInterleaveRope({
    .schema = "npu_interleave_rope(Tensor x, Tensor cos, Tensor sin) -> Tensor",
    .summary = "Moves the even values before the odd ones, then rotates by halves. The result "
               "stays in that order.",
    .examples = "half(2, 3, n, 64), half(2, 1, n, 64), half(2, 1, n, 64)",
    .body = interleave_rope,
    .base_formats = kAllFamilies,
});

namespace {

// Autograd sums each gradient to its input's shape.
Tensors matrix_formula(const Saved& s) {
  const Tensor self = s.tensor("self"), x = self.to(at::kFloat), grad = s.grad().to(at::kFloat);
  const Tensor matrix = widened(s.tensor("rotate"), self);
  const Tensor eye = at::eye_symint(matrix.sym_size(0), matrix.options()).unsqueeze(0);
  const Tensor by_mode = kRotaryMul({eye, eye.mul(0), eye.mul(0).add(1), s["rotary_mode"]})[0];
  const Tensor zero =
      expect_zeros(by_mode.sub(matrix), "npu_rotary_mul: rotate is not the matrix of rotary_mode",
                   &rules::kRotateMatrixGrad);
  const Tensor turned = grad.mul(widened(s.tensor("r2"), self)).add(zero);
  return {grad.mul(widened(s.tensor("r1"), self)).add(turned.matmul(matrix.t())), grad.mul(x),
          grad.mul(x.matmul(matrix)), x.flatten(0, -2).t().mm(turned.flatten(0, -2))};
}

Tensors rotary_mul_formula(const Saved& s) {
  if (s.given("rotate")) return matrix_formula(s);
  if (s.given("self"))
    return kRotaryMulGrad({s.grad(), s["self"], s["r1"], s["r2"], s["rotary_mode"]});
  return kRotaryMulInputGrad({s.grad(), s["r1"], s["r2"], s["rotary_mode"]});
}

}  // namespace
}  // namespace anynpu::backend::rotary
