#include <ATen/ops/native_dropout.h>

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

}  // namespace

const Operator kDropout({
    .schema = "_npu_dropout(Tensor self, float p) -> (Tensor, Tensor)",
    .summary = "Dropout in training, and its mask: a bit for each element, padded to 128.",
    .examples = "half(n, 32), 0.25",
    .body = dropout_and_bits,
    .form = Form::kComposite,
});

}  // namespace anynpu::backend::sampling
