// The signs that 1-bit optimizers exchange, eight to a byte from the lowest bit up.

#include <ATen/ops/arange.h>

#include "torch/npu_ops/core/record.h"

namespace anynpu::backend::optim {
namespace {

Shape check_rows(const Op& op, Size count, int64_t rows) {
  op.check(rows > 0 && count % rows == 0, "size must be positive and divide the result's ", count,
           " elements, got ", rows);
  return {rows, count / rows};
}

Tensor places_of_bits(const Tensor& like) { return at::arange(8, like.options().dtype(at::kByte)); }

void pack_signs(Op& op, In self, int64_t rows, Out y) {
  op.check_tensor(self, {kFloat32, kFloat16});
  op.check_rank(self, 1);
  Op::result(y, kUInt8, check_rows(op, (self.numel() + 7) / 8, rows));
  if (op.traces()) return;

  const int64_t bytes = y.numel();
  const Tensor bits = self->new_zeros({bytes, 8}, at::kByte);
  bits.flatten().narrow(0, 0, self->numel()).copy_(self->lt(0).logical_not_());
  y = bits.bitwise_left_shift(places_of_bits(bits)).sum(1, false, at::kByte);
}

void unpack_signs(Op& op, In input, int64_t rows, int64_t dtype, Out y) {
  op.check_tensor(input, {kUInt8});
  op.check_rank(input, 1);
  Op::result(y, op.check_dtype_named("dtype", dtype, kFloat32, {kFloat32, kFloat16}),
             check_rows(op, input.numel() * 8, rows));
  if (op.traces()) return;

  const Tensor bits =
      input->unsqueeze(1).bitwise_right_shift(places_of_bits(*input)).bitwise_and(1);
  y = bits.to(to_scalar_type(y.dtype)).mul_(2).sub_(1);
}

}  // namespace

const Operator kSignBitsPack({
    .schema = "npu_sign_bits_pack(Tensor self, int size) -> Tensor",
    .summary = "A bit for each value, from the lowest up, in `size` rows of bytes. It is 0 for a "
               "negative value and for padding.",
    .examples = "half(16 * n), 2",
    .body = pack_signs,
    .deprecated = "",
});

const Operator kSignBitsUnpack({
    .schema = "npu_sign_bits_unpack(Tensor input, int size, ScalarType dtype) -> Tensor",
    .summary = "-1 or 1 for each bit, from the lowest up, in `size` rows.",
    .examples = "ints(256, n).byte(), 2, torch.float32",
    .body = unpack_signs,
    .deprecated = "",
});

}  // namespace anynpu::backend::optim
