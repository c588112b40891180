#include "ops/cast/cast.h"
#include "torch/npu_ops/core/record.h"
#include "torch/npu_ops/quant/options.h"

namespace anynpu::backend::cast {
namespace {

const Operator kEncodeHiFloat8({
    .schema = "anynpu::_encode_hifloat8(Tensor self) -> Tensor",
    .examples = "half(n, 32)",
    .body = +[](Op& op, In self,
                Out codes) { ops::encode_hifloat8(op, op.dense(self), kUInt8, codes); },
});

const Operator kDecodeHiFloat8({
    .schema = "anynpu::_decode_hifloat8(Tensor self, ScalarType dtype) -> Tensor",
    .examples = "ints(100, n, 32).byte(), torch.float16",
    .body =
        +[](Op& op, In self, int64_t dtype, Out values) {
          ops::decode_hifloat8(op, op.dense(self), dtype_named(dtype), values);
        },
});

constexpr DTypes kFloat4s = {kFloat4E2M1, kFloat4E1M2};

const Operator kEncodeFloat4({
    .schema = "anynpu::_encode_float4(Tensor self, int dtype) -> Tensor",
    .examples = "half(n, 32), 296",
    .body =
        +[](Op& op, In self, int64_t /*dtype*/, Out codes) {
          const DType dtype = check_code_dtype(op, "dtype", kFloat4E2M1, kFloat4s);
          ops::encode_tensor(op, op.dense(self), {}, ops::Codec::of(dtype), codes);
        },
});

const Operator kDecodeFloat4({
    .schema = "anynpu::_decode_float4(Tensor self, int input_dtype) -> Tensor",
    .examples = "ints(256, n, 32).byte(), 296",
    .body =
        +[](Op& op, In self, int64_t /*input_dtype*/, Out values) {
          const DType dtype = check_code_dtype(op, "input_dtype", kFloat4E2M1, kFloat4s);
          op.check_tensor(self, {kUInt8});
          op.check_rank(self, 1, Shape::kMaxRank);
          Op::result(values, kFloat32, self.shape.with_size(-1, 2 * self.shape[-1]));
          if (!op.traces()) values = decode(op, *self, dtype);
        },
});

int64_t code_of(DType dtype) { return 256 + static_cast<int64_t>(dtype); }

Tensor cast_float4(const Op& op, In self, DType from, DType to) {
  if (!ops::is_float4(from)) return kEncodeFloat4({self->detach(), code_of(to)})[0];
  op.check(ops::size_of(self.dtype) == 1, "float4 input must have 1-byte elements, got ",
           self.dtype);
  const Tensor codes = as_bytes(self->detach());
  if (to == from) return codes.clone();
  op.check_dtype("dtype", to, kFloats);
  return kDecodeFloat4({codes, code_of(from)})[0].to(to_scalar_type(to));
}

// `input_dtype` says what the bytes of `self` are, where PyTorch has no such dtype.
void dtype_cast(Op& op, In self, int64_t dtype, MaybeInt input_dtype, Out y) {
  const DType from = input_dtype ? dtype_named(*input_dtype) : self.dtype, to = dtype_named(dtype);
  op.check(ops::size_of(to) > 0,
           "dtype must be hifloat8 or a torch.dtype that Ascend has, got number ", dtype);
  if (from == kHiFloat8) {
    op.check(ops::size_of(self.dtype) == 1, "hifloat8 input must have 1-byte elements, got ",
             self.dtype);
    const Tensor codes = self->detach().view(at::kByte);
    if (to != kHiFloat8) op.check_dtype("dtype", to, kFloats);
    y = to == kHiFloat8 ? codes.clone() : kDecodeHiFloat8({codes, to_scalar_type(to)})[0];
    return;
  }
  op.unsupported("input_dtype", from != self.dtype && !ops::is_float4(from),
                 "unless it is hifloat8, float4 or the dtype of self");
  if (ops::is_float4(from) || ops::is_float4(to)) {
    y = cast_float4(op, self, from, to);
    return;
  }
  if (to == kHiFloat8) op.check_tensor(self, kFloats);
  ops::check_castable(op, from, to);
  y = to == kHiFloat8 ? kEncodeHiFloat8({self->detach()})[0]
                      : self->to(to_scalar_type(to), /*non_blocking=*/false, /*copy=*/true);
}

// `input_dtype` is the forward call's, and stands in for `dtype` if it is given.
void dtype_cast_grad(Op& op, In grad, int64_t dtype, MaybeInt grad_dtype, MaybeInt input_dtype,
                     Out dx) {
  dtype_cast(op, grad, input_dtype.value_or(dtype), grad_dtype, dx);
}

void dtype_cast_into(Op& op, In self, In src, Out y) {
  op.check_shape(src, self.shape);
  op.no_effect("src", src.dtype == self.dtype, "if it has the dtype of self");
  ops::check_castable(op, src.dtype, self.dtype);
  y = src.dtype == self.dtype ? *self : self->copy_(*src);
}

}  // namespace

const Operator kDTypeCast({
    .schema = "npu_dtype_cast(Tensor self, int dtype, int? input_dtype=None) -> Tensor",
    .summary = "Always a new tensor. It also casts to and from [HiFloat8](tensors.md#hifloat8) and "
               "float4.",
    .examples = "half(n, 32), torch.float32",
    .body = dtype_cast,
    .form = Form::kComposite,
});

const Operator kPrivateDTypeCast({
    .schema = "_npu_dtype_cast(Tensor self, ScalarType dtype) -> Tensor",
    .summary = "`npu_dtype_cast` between PyTorch's dtypes.",
    .examples = "half(n, 32), torch.float32",
    .body = +[](Op& op, In self, int64_t dtype, Out y) { dtype_cast(op, self, dtype, {}, y); },
    .form = Form::kComposite,
});

const Operator kDTypeCastInPlace({
    .schema = "npu_dtype_cast_(Tensor(a!) self, Tensor src) -> Tensor(a!)",
    .summary = "Casts `src` into `self`. With one dtype for both, Ascend copies nothing, so that "
               "raises.",
    .examples = "full(n, 4), int8(n, 4)",
    .body = dtype_cast_into,
    .form = Form::kComposite,
});

const Operator kDTypeCastGrad({
    .schema = "npu_dtype_cast_backward(Tensor grad, ScalarType dtype, int? grad_dtype=None, int? "
              "input_dtype=None) -> Tensor",
    .summary = "The gradient of `self`.",
    .examples = "full(n, 32), torch.float16",
    .body = dtype_cast_grad,
    .form = Form::kComposite,
});

}  // namespace anynpu::backend::cast
