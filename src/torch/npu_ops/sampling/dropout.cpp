#include "torch/npu_ops/sampling/dropout.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/native_dropout.h>

#include "ops/attention/dropout.h"
#include "runtime/rule_table.h"
#include "torch/device/storage.h"
#include "torch/device/streams.h"
#include "torch/npu_ops/core/record.h"

namespace anynpu::backend::sampling {
namespace {

void dropout_and_bits(Op& op, In self, double p, Out y, Out mask) {
  op.check_tensor(self, kFloats);
  op.check(0 <= p && p <= 1, "dropout probability has to be between 0 and 1, but got ", p);
  std::tie(y, mask) = at::native_dropout(self->contiguous(), p, /*train=*/true);
  // There native_dropout gives no bits.
  if (p == 0 || p == 1) {
    mask = self->new_empty_symint({(self->sym_numel() + 127) / 128 * 16}, at::kByte)
               .fill_(p == 0 ? 255 : 0);
  }
}

double scale_of_kept(double keep_prob) { return keep_prob == 0 ? 0 : 1 / keep_prob; }

void dropout_by_bytes(Op& op, In self, double p, bool train, Out y) {
  op.check_tensor(self, kFloats);
  check_probability(op, "p", p);
  y = train && p != 0
          ? keep_by_bytes(*self, draw_bytes(self->sym_numel(), 1 - p, self->options()), 1 - p)
          : *self;
}

void new_mask(Op& op, Out mask) {
  const Arguments& given = op.arguments();
  const double p = given["p"].toDouble();
  check_probability(op, "p", p);
  op.check_dtype_named("dtype", given["dtype"].toOptional<int64_t>(), kFloat32, kFloats);
  op.check(given["layout"].toOptional<int64_t>().value_or(0) == 0, "layout must be strided");
  const c10::Device device = given["device"].toOptional<c10::Device>().value_or(c10::kPrivateUse1);
  mask = draw_bits(op.sym(Shape(op.sizes("size")).numel()), 1 - p, npu(index_of(device)));
}

void masked_values(Op& op, In values, In mask, double p, Out y) {
  op.check_tensor(values, kFloats);
  op.check_tensor(mask, {kUInt8});
  op.check(mask.numel() * 8 >= values.numel(), "mask must have a bit for each element of ", values,
           ", got ", mask);
  check_probability(op, "p", p);
  Op::result(y, values.dtype, values.shape);
  if (op.traces()) return;
  ops::Tensor factors;
  ops::dropout_factors(op, {.mask = op.dense(mask).as<uint8_t>(), .mask_bytes = mask.numel()}, 0,
                       {0, 0}, {1, 1, values.numel()}, static_cast<float>(scale_of_kept(1 - p)),
                       factors);
  y = op.made(factors).view(values->sizes()).mul_(*values);
}

void masked_values_and_mask(Op& op, In self, In mask, double p, Out y, Out same_mask) {
  masked_values(op, self, mask, p, y);
  Op::result(same_mask, kUInt8, mask.shape);
  if (!op.traces()) same_mask = *mask;
}

void check_softmax_dropout(const Op& op, In scores, const at::Scalar& alpha, double prob,
                           int64_t dim) {
  op.check_tensor(scores, kFloats);
  op.check_rank(scores, 1, Shape::kMaxRank);
  op.check_between("dim", dim, -scores.rank(), scores.rank() - 1);
  op.check(!alpha.isComplex() && 0 <= prob && prob < 1,
           "alpha must be real, and prob from 0 to below 1, got prob ", prob);
}

void softmax_dropout(Op& op, In self, In x1, const at::Scalar& alpha, double prob, int64_t dim,
                     Out mask, Out softmax, Out y) {
  check_softmax_dropout(op, self, alpha, prob, dim);
  op.check_tensor(x1, {self.dtype}, {self.shape});
  op.limit(rules::kFusedForm, self.rank() == 4 && (dim == -1 || dim == 3),
           "the softmax should be over the last of 4 axes, got dim ", dim, " of ", self);
  mask = draw_bytes((self->sym_numel() + 127) / 128 * 128, 1 - prob, self->options());
  softmax = x1->to(at::kFloat).add(*self, alpha.toDouble()).softmax(dim).to(self->scalar_type());
  y = keep_by_bytes(*softmax, *mask, 1 - prob);
}

void softmax_dropout_grad(Op& op, In grad, In mask, In softmax, const at::Scalar& alpha,
                          double prob, int64_t dim, Out dx, Out same_grad) {
  check_softmax_dropout(op, softmax, alpha, prob, dim);
  op.check_tensor(grad, {softmax.dtype}, {softmax.shape});
  op.check_tensor(mask, {kUInt8});
  op.check(mask.numel() >= grad.numel(), "mask must have a byte for each element of ", grad,
           ", got ", mask);
  Op::result(dx, grad.dtype, grad.shape);
  Op::result(same_grad, grad.dtype, grad.shape);
  if (op.traces()) return;
  dx = through_softmax(keep_by_bytes(grad->to(at::kFloat), *mask, 1 - prob), *softmax, dim)
           .mul_(alpha);
  same_grad = *grad;
}

}  // namespace

const Operator kDropout({
    .schema = "_npu_dropout(Tensor self, float p) -> (Tensor, Tensor)",
    .summary = "Dropout in training, and its mask: a bit for each element, padded to 128.",
    .examples = "half(n, 32), 0.25",
    .body = dropout_and_bits,
    .form = Form::kComposite,
});

const Operator kByteDropout({
    .schema = "dropout_with_byte_mask(Tensor self, float p, bool train) -> Tensor",
    .summary = "`torch.dropout`.",
    .examples = "half(n, 32), 0.25, True",
    .body = dropout_by_bytes,
    .form = Form::kComposite,
});

const Operator kNewMask({
    .schema = "npu_dropout_gen_mask(int[] size, float p, *, ScalarType? dtype=None, Layout? "
              "layout=None, Device? device=None, bool? pin_memory=None) -> Tensor",
    .summary = "A mask for `npu_dropout_do_mask`, from the device's generator: a bit for each "
               "element, padded to 128.",
    .examples = "[n, 32], 0.25",
    .body = new_mask,
    .form = Form::kComposite,
    .hints = "dtype layout pin_memory",
});

const Operator kDropoutGrad({
    .schema = "npu_dropout_backward(Tensor grad_output, Tensor mask, float p) -> Tensor",
    .summary = "The gradient of `self`, for `_npu_dropout` and `npu_dropout_do_mask`.",
    .examples = "half(n, 8), ints(256, n).byte(), 0.25",
    .body = masked_values,
});

const Operator kApplyMask({
    .schema = "npu_dropout_do_mask(Tensor self, Tensor mask, float p) -> (Tensor, Tensor)",
    .summary = "Keeps the elements whose bit is 1, lowest bit first, and divides them by `1 - p`. "
               "It also returns the mask.",
    .examples = "half(n, 8), ints(256, n).byte(), 0.25",
    .body = masked_values_and_mask,
    .gradient = {.inputs = "self",
                 .saves = "1",
                 .formula =
                     [](const Saved& s) { return kDropoutGrad({s.grad(), s.result(1), s["p"]}); }},
});

const Operator kSoftmaxDropout({
    .schema = "npu_dropout_with_add_softmax(Tensor self, Tensor x1, Scalar alpha, float prob, int "
              "dim) -> (Tensor, Tensor, Tensor)",
    .summary = "A mask with a byte for each element, `softmax(x1 + alpha * self, dim)`, and that "
               "after dropout.",
    .examples = "half(n, 1, 2, 4), half(n, 1, 2, 4), 0.5, 0.25, -1",
    .body = softmax_dropout,
    .form = Form::kComposite,
    .deprecated = "",
});

const Operator kSoftmaxDropoutGrad({
    .schema = "npu_dropout_with_add_softmax_backward(Tensor grad, Tensor mask, Tensor softmax_out, "
              "Scalar alpha, float prob, int dim) -> (Tensor, Tensor)",
    .summary = "The gradient of `self`, and `grad` itself, which Ascend takes for that of `x1`. "
               "Here autograd gives `x1` its true gradient.",
    .examples = "half(n, 4), ints(2, 4 * n).byte(), half(n, 4), 0.5, 0.25, -1",
    .body = softmax_dropout_grad,
});

void check_probability(const Op& op, std::string_view argument, double value) {
  op.check(0 <= value && value <= 1, argument, " has to be between 0 and 1, but got ", value);
}

Tensor draw_bytes(const c10::SymInt& count, double keep_prob, const at::TensorOptions& place) {
  Tensor bytes = at::empty_symint({count}, place.dtype(at::kByte));
  return keep_prob == 1 ? bytes.fill_(1) : bytes.bernoulli_(keep_prob);
}

Tensor draw_bits(const c10::SymInt& count, double keep_prob, const at::TensorOptions& place) {
  const c10::SymInt bytes = (count + 127) / 128 * 16;
  if (keep_prob == 1) return at::empty_symint({bytes}, place.dtype(at::kByte)).fill_(255);
  // Every chip has these operators in float16, which holds a byte exactly.
  const Tensor bits = at::empty_symint({bytes, 8}, place.dtype(at::kHalf)).bernoulli_(keep_prob);
  const Tensor values = at::arange(8, place.dtype(at::kFloat)).exp2().round().to(at::kHalf);
  return bits.mul(values).sum(1).to(at::kByte);
}

Tensor keep_by_bytes(const Tensor& values, const Tensor& bytes, double keep_prob) {
  if (keep_prob == 1) return values.clone();
  const Tensor kept = bytes.flatten().narrow_symint(0, 0, values.sym_numel()).ne(0);
  return values.mul(kept.view_symint(values.sym_sizes())).mul(scale_of_kept(keep_prob));
}

Tensor keep_by_bits(const Tensor& values, const Tensor& bits, double drop_prob) {
  return drop_prob == 0 ? values : kApplyMask({values, bits, drop_prob})[0];
}

Tensor through_softmax(const Tensor& grad, const Tensor& softmax, int64_t axis) {
  const Tensor weighted = grad.to(at::kFloat).mul(softmax);
  return weighted.sub(weighted.sum(axis, /*keepdim=*/true).mul(softmax));
}

}  // namespace anynpu::backend::sampling
