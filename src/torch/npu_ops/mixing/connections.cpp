// Manifold-constrained hyper-connections (Xie and others, arXiv 2512.24880). A token has n residual
// streams, [..., n, D]. One operator mixes them into a layer's input, and one adds its output.

#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>

#include "runtime/rule_table.h"
#include "torch/npu_ops/core/record.h"

namespace anynpu::backend::mixing {
namespace {

void check_streams(const Op& op, In x) {
  if (x.dtype != kFloat16 && x.dtype != kBFloat16)
    op.fail(ErrorCode::kType, "x dtype must be FLOAT16 or BFLOAT16, but got ", x.dtype);
  op.check(x.rank() == 3 || x.rank() == 4, "x dim must be 3 or 4, but got ", x.rank());
}

// The plan that npu_mhc_pre shares with its gradient.
struct Projection {
  explicit Projection(Op& op)
      : x(op.tensor("x")),
        phi(op.tensor("phi")),
        alpha(op.tensor("alpha")),
        gamma(op.tensor("gamma")) {
    check_streams(op, x);
    op.check(!x.shape.empty(), "x must not be empty, got shape ", x.shape);
    op.check_tensor(alpha, {kFloat32}, {{3}, {2}});
    tokens = x.shape.before(-2);
    streams = x.shape[-2];
    mixes_streams = alpha.shape[0] == 3;
    columns = streams * (mixes_streams ? streams + 2 : Size(2));
    op.check_tensor(phi, {kFloat32}, {{columns, x.shape.from(-2).numel()}});
    op.check_optional(gamma, {kFloat32}, {x.shape.from(-2)});
    const Size width = x.shape[-1];
    op.limit(rules::kFusedForm,
             op.traces() || ((streams == 4 || streams == 6 || streams == 8) && width % 16 == 0 &&
                             width <= 16384),
             "it takes 4, 6 or 8 streams of a multiple of 16 values up to 16,384, got ", x);
  }

  Shape for_tokens(const Shape& rest) const { return tokens + rest; }

  // The members below need a real call. These two are float32 [T, n, D] and [T, n * D].
  Tensor values() const { return x->flatten(0, -3).to(at::kFloat); }
  Tensor scaled(const Tensor& values) const {
    return (gamma.present() ? values.mul(*gamma) : values).flatten(1);
  }
  // The columns of the gates before the layer, of those after it, and of the streams' mixture.
  Tensors parts(const Tensor& all) const {
    return all.split_with_sizes({streams, streams, columns - 2 * streams}, -1);
  }
  Tensor alpha_by_column() const {
    Tensors factors = parts(alpha->new_empty({columns}));
    for (int64_t i = 0; i < 3; ++i)
      factors[i] = alpha->select(0, i % alpha->numel()).expand_as(factors[i]);
    return at::cat(factors);
  }

  Arg x, phi, alpha, gamma;
  Shape tokens;
  Size streams, columns;
  bool mixes_streams = false;
};

// Ten bits of mantissa, with ties away from zero.
Tensor rounded_to_hf32(const Tensor& values) {
  return values.contiguous().view(at::kInt).add(1 << 12).bitwise_and_(-(1 << 13)).view(at::kFloat);
}

void before_layer(Op& op, Out input, Out post, Out mixture, Out inv_rms, Out products, Out pre) {
  const Projection in(op);
  const Arguments& given = op.arguments();
  const Arg bias = op.tensor("bias");
  op.check_tensor(bias, {kFloat32}, {{in.columns}});
  for (const char* name : {"out_flag", "inner_precise"})
    op.check_between(name, given[name].toInt(), 0, 1);
  Op::result(input, in.x.dtype, in.for_tokens(in.x.shape.from(-1)));
  Op::result(post, kFloat32, in.for_tokens({in.streams}));
  Op::result(mixture, kFloat32,
             in.mixes_streams ? in.for_tokens({in.streams, in.streams}) : Shape{1});
  if (given.given("out_flag")) {
    Op::result(inv_rms, kFloat32, in.tokens);
    Op::result(products, kFloat32, in.for_tokens({in.columns}));
    Op::result(pre, kFloat32, post.shape);
  }
  if (op.traces()) return;

  const Tensor x = in.values(), rows = in.scaled(x);
  const Tensor inverse = x.square().mean({1, 2}).add_(given["norm_eps"].toDouble()).rsqrt_();
  const Tensor projected = given.given("inner_precise")
                               ? rounded_to_hf32(rows).mm(rounded_to_hf32(*in.phi).t())
                               : rows.mm(in.phi->t());
  const Tensors logits =
      in.parts(bias->addcmul(projected.mul(inverse.unsqueeze(1)), in.alpha_by_column()));
  const Tensor gates = logits[0].sigmoid().add_(given["hc_eps"].toDouble());
  input = gates.unsqueeze(1).bmm(x);
  post = logits[1].sigmoid().mul_(2);
  mixture = in.mixes_streams ? logits[2] : x.new_zeros({1});
  if (!given.given("out_flag")) return;
  inv_rms = inverse;
  products = projected;
  pre = gates;
}

void before_layer_grad(Op& op, Out dx, Out dphi, Out dalpha, Out dbias, Out dgamma) {
  const Projection in(op);
  op.check_shape(in.alpha, {3});
  const auto checked = [&](std::string_view name, DType dtype, const Shape& rest) {
    Arg tensor = op.tensor(name);
    op.check_tensor(tensor, {dtype}, {in.for_tokens(rest)});
    if (!op.traces()) tensor.value = tensor->reshape({in.tokens.numel(), -1}).to(at::kFloat);
    return tensor.value;
  };
  const Tensor input_grad = checked("grad_h_in", in.x.dtype, in.x.shape.from(-1));
  const Tensor post_grad = checked("grad_h_post", kFloat32, {in.streams});
  const Tensor mixture_grad = checked("grad_h_res", kFloat32, {in.streams, in.streams});
  const Tensor inverse = checked("inv_rms", kFloat32, {});
  const Tensor projected = checked("h_mix", kFloat32, {in.columns});
  const Tensor pre = checked("h_pre", kFloat32, {in.streams});
  const Tensor post = checked("h_post", kFloat32, {in.streams});
  const Arg other_grad = op.tensor("grad_x_post");
  op.check_optional(other_grad, {in.x.dtype}, {in.x.shape});
  Op::result(dx, in.x.dtype, in.x.shape);
  Op::result(dphi, kFloat32, in.phi.shape);
  Op::result(dalpha, kFloat32, {3});
  Op::result(dbias, kFloat32, {in.columns});
  Op::result(dgamma, kFloat32, in.x.shape.from(-2));
  if (op.traces()) return;

  const Tensor x = in.values(), gates = pre.sub(op.arguments()["hc_eps"].toDouble());
  const Tensor logit_grad =
      at::cat({x.bmm(input_grad.unsqueeze(2)).squeeze(2).mul_(gates.sub(gates.square())),
               post_grad.mul(post.sub(post.square(), 0.5)), mixture_grad},
              1);
  const Tensor normalized = projected.mul(inverse);
  Tensors by_factor = in.parts(logit_grad.mul(normalized));
  for (Tensor& part : by_factor) part = part.sum();
  dalpha = at::stack(by_factor);
  dbias = logit_grad.sum(0);

  const Tensor product_grad = logit_grad.mul(in.alpha_by_column()).mul_(inverse);
  dphi = product_grad.t().mm(in.scaled(x));
  const Tensor grad = product_grad.mm(*in.phi).view(x.sizes());
  dgamma = in.gamma.present() ? grad.mul(x).sum(0) : x.new_zeros(plain(dgamma.shape));
  if (in.gamma.present()) grad.mul_(*in.gamma);
  const Tensor through_norm = product_grad.mul(normalized).sum(1, /*keepdim=*/true).mul_(inverse);
  grad.addcmul_(x, through_norm.unsqueeze(2), -1.0 / static_cast<double>(in.phi->size(1)));
  grad.addcmul_(pre.unsqueeze(2), input_grad.unsqueeze(1));
  dx = other_grad.present() ? grad.add_(other_grad->flatten(0, -3)) : grad;
}

// Returns the shape of h_res.
Shape check_after_layer(const Op& op, In x, In mixture, In output, In post) {
  check_streams(op, x);
  op.check_tensor(output, {x.dtype}, {x.shape.before(-2) + x.shape.from(-1)});
  if (post.dtype != kFloat32)
    op.fail(ErrorCode::kType, "h_post dtype must be FLOAT32, but got ", post.dtype);
  op.check_shape(post, x.shape.before(-1));
  const Shape square = x.shape.with_size(-1, x.shape[-2]);
  op.check_optional(mixture, {kFloat32});
  op.check(!mixture.present() || mixture.shape == square, "h_res shape must be ", square,
           ", but got ", mixture.shape);
  return square;
}

void after_layer(Op& op, In x, In mixture, In output, In post, Out y) {
  check_after_layer(op, x, mixture, output, post);
  Op::result(y, x.dtype, x.shape);
  if (op.traces()) return;

  const Tensor streams = x->to(at::kFloat);
  y = (mixture.present() ? mixture->mT().matmul(streams) : streams)
          .addcmul_(post->unsqueeze(-1), output->unsqueeze(-2));
}

void after_layer_grad(Op& op, In grad, In x, In mixture, In output, In post, Out dx, Out dmixture,
                      Out doutput, Out dpost) {
  Op::result(dmixture, kFloat32, check_after_layer(op, x, mixture, output, post));
  op.check_tensor(grad, {x.dtype});
  op.check(grad.shape == x.shape, "grad_y shape must be the same as x shape, got ", grad, " and ",
           x);
  op.check(!x.shape.empty(), "x must not be empty, got shape ", x.shape);
  Op::result(dx, x.dtype, x.shape);
  Op::result(doutput, x.dtype, output.shape);
  Op::result(dpost, kFloat32, post.shape);
  if (op.traces()) return;

  const Tensor dy = grad->to(at::kFloat);
  dx = mixture.present() ? mixture->matmul(dy) : *grad;
  dmixture = x->to(at::kFloat).matmul(dy.mT());
  doutput = post->unsqueeze(-2).matmul(dy);
  dpost = dy.matmul(output->to(at::kFloat).unsqueeze(-1));
}

}  // namespace

const Operator kBeforeLayerGrad({
    .schema =
        "npu_mhc_pre_backward(Tensor x, Tensor phi, Tensor alpha, Tensor grad_h_in, Tensor "
        "grad_h_post, Tensor grad_h_res, Tensor inv_rms, Tensor h_mix, Tensor h_pre, Tensor "
        "h_post, Tensor? gamma=None, float hc_eps=1e-6, Tensor? grad_x_post=None) -> (Tensor, "
        "Tensor, Tensor, Tensor, Tensor)",
    .summary = "The gradients of `x`, `phi`, `alpha`, `bias` and `gamma`. It adds `grad_x_post` to "
               "the first.",
    .examples = "half(n, 2, 4).to(torch.float16), full(8, 8), full(3), half(n, 4), full(n, 2), "
                "full(n, 2, 2), full(n), full(n, 8), full(n, 2), full(n, 2)",
    .body = before_layer_grad,
    .chips = k950,
    .base_formats = kAllFamilies,
});

namespace {

Tensors before_layer_formula(const Saved& s) {
  if (!s.given("out_flag") || s.tensor("alpha").sym_numel() != 3) {
    throw Error(ErrorDomain::kOps, ErrorCode::kNotSupported,
                "npu_mhc_pre has no gradient without out_flag=1, or with two values in alpha");
  }
  const Tensor x = s.tensor("x");
  const auto grad = [&](size_t result, c10::ScalarType dtype) {
    return s.grad(result).defined() ? s.grad(result)
                                    : x.new_zeros_symint(s.result_shape(result), dtype);
  };
  return kBeforeLayerGrad({x, s["phi"], s["alpha"], grad(0, x.scalar_type()), grad(1, at::kFloat),
                           grad(2, at::kFloat), s.result(3), s.result(4), s.result(5), s.result(1),
                           s["gamma"], s["hc_eps"]});
}

}  // namespace

const Operator kBeforeLayer({
    .schema = "npu_mhc_pre(Tensor x, Tensor phi, Tensor alpha, Tensor bias, *, Tensor? gamma=None, "
              "float norm_eps=1e-6, float hc_eps=1e-6, int out_flag=0, int inner_precise=0) -> "
              "(Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    .summary = "Mixes the streams of `x` into a layer's input. Returns that, `h_post` and the "
               "logits of `h_res`. With `out_flag=1`, which the gradient needs, it adds `inv_rms`, "
               "`h_mix` and `h_pre`.",
    .examples = "half(n, 2, 4).to(torch.float16), full(8, 8), full(3), full(8), gamma=full(2, 4), "
                "out_flag=1",
    .body = before_layer,
    .chips = k950,
    .gradient = {.inputs = "x phi alpha bias gamma",
                 .results = "0 1 2",
                 .saves = "x phi alpha gamma 0.shape 1 2.shape 3 4 5",
                 .formula = before_layer_formula},
    .base_formats = kAllFamilies,
});

const Operator kAfterLayerGrad({
    .schema = "npu_mhc_post_backward(Tensor grad_y, Tensor x, Tensor? h_res, Tensor h_out, Tensor "
              "h_post) -> (Tensor, Tensor, Tensor, Tensor)",
    .summary = "The gradients of `x`, `h_res`, `h_out` and `h_post`.",
    .examples = "half(n, 2, 4).to(torch.float16), half(n, 2, 4), full(n, 2, 2), half(n, 4), "
                "full(n, 2)",
    .body = after_layer_grad,
    .chips = k950,
    .base_formats = kAllFamilies,
});

const Operator kAfterLayer({
    .schema = "npu_mhc_post(Tensor x, Tensor? h_res, Tensor h_out, Tensor h_post) -> Tensor",
    .summary = "The next streams: `h_res.mT @ x`, or else `x`, plus the outer product of `h_post` "
               "and the layer's output.",
    .examples = "half(n, 2, 4).to(torch.float16), full(n, 2, 2), half(n, 4), full(n, 2)",
    .body = after_layer,
    .chips = k950,
    .gradient = {.inputs = "x h_res h_out h_post",
                 .saves = "x h_res h_out h_post",
                 .formula = [](const Saved& s) -> Tensors {
                   return kAfterLayerGrad({s.grad(), s["x"], s["h_res"], s["h_out"], s["h_post"]});
                 }},
    .base_formats = kAllFamilies,
});

}  // namespace anynpu::backend::mixing
