// The device's overflow status, by which loss scaling went before chips had infinities.

#include "ops/core/limits.h"
#include "torch/forward/saturation.h"
#include "torch/npu_ops/core/record.h"

namespace anynpu::backend::optim {
namespace {

constexpr int64_t kStatusWords = 8;

void new_status(Op& /*op*/, In self, Out status) {
  status = self->new_zeros({kStatusWords}, at::kFloat);
}

void get_status(Op& op, In self, Out status) {
  const bool fills_self = ops::chip_is(k910A | k310P);
  if (fills_self) op.check_tensor(self, {kFloat32}, {{kStatusWords}});
  const bool overflowed = has_overflowed(self->device().index());
  status = fills_self ? self->zero_() : self->new_zeros({kStatusWords}, at::kInt);
  if (overflowed) (*status)[0].fill_(1);
}

void clear_status(Op& /*op*/, In self, Out zeros) {
  clear_overflow(self->device().index());
  zeros = self->new_zeros({kStatusWords});
}

}  // namespace

const Operator kNewStatus({
    .schema = "npu_alloc_float_status(Tensor self) -> Tensor",
    .summary = "Eight float32 zeros on the device of `self`.",
    .examples = "half(n)",
    .body = new_status,
    .form = Form::kLabel,
    .deprecated = "",
});

const Operator kGetStatus({
    .schema = "npu_get_float_status(Tensor self, int mode=0) -> Tensor",
    .summary = "Eight int32 values. The first is 1 if a result has "
               "[saturated](results.md#saturation) since the status was cleared. The 910A and 310P "
               "write them to `self`. It waits for the stream.",
    .examples = "full(8)",
    .body = get_status,
    .form = Form::kLabel,
    .unsupported = "mode",
    .format_form = "untraced",
    .deprecated = "",
});

const Operator kClearStatus({
    .schema = "npu_clear_float_status(Tensor self, int mode=0) -> Tensor",
    .summary = "Waits for the stream, clears the status, and returns eight zeros.",
    .examples = "full(8)",
    .body = clear_status,
    .form = Form::kLabel,
    .unsupported = "mode",
    .format_form = "untraced",
    .deprecated = "",
});

}  // namespace anynpu::backend::optim
