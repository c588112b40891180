// The same elements in another shape, or in another tensor.

#include "torch/device/formats.h"
#include "torch/device/streams.h"
#include "torch/npu_ops/core/out_form.h"

namespace anynpu::backend::layout {
namespace {

void reshaped_copy(Op& op, In self, Ints shape, Out y) {
  Op::result(y, self.dtype, Shape(shape));
  op.check(y.numel() == self.numel(), "shape must have the elements of ", self, ", got ", y.shape);
  if (!op.traces()) y = *self;
}

void broadcast_copy(Op& op, In self, Ints size, Out y) {
  Op::result(y, self.dtype, Shape(size));
  op.check(self.shape.broadcasts_to(y.shape), self, " must broadcast to size, got ", y.shape);
  if (!op.traces()) y = self->expand(plain(y.shape));
}

void strided_copy(Op& op, In self, Ints shape, Ints stride, const at::Scalar& offset, Out y) {
  op.check(offset.isIntegral(false), "storage_offset must be an integer, got ", offset.toDouble());
  op.check(stride.size() == shape.size(), "stride must be as long as shape, got ", stride.size(),
           " and ", shape.size(), " elements");
  y = self->as_strided(plain(Shape(shape)), {stride.data(), stride.size()}, offset.toLong())
          .clone(c10::MemoryFormat::Contiguous);
}

void copy_to_view(Op& op, In self, In other, Out y) {
  op.check_tensor(other, {self.dtype}, {self.shape});
  y = self->copy_(*other);
}

void copy_raw(Op& op, In self, In src, bool non_blocking, Out y) {
  op.check_tensor(src, {self.dtype});
  op.check(self->is_contiguous() && src->is_contiguous() && self.numel() <= src.numel(),
           "self and src must be contiguous, and src at least as large, got ", self, " and ", src);
  const int64_t to = format_of(*self), from = format_of(*src);
  op.unsupported("src",
                 (is_internal(to) || is_internal(from)) && (to != from || self.shape != src.shape),
                 "in another format or shape than self, if either format is internal");
  y = self->copy_(src->flatten().narrow(0, 0, self.numel()).view(self->sizes()));
  if (!non_blocking) synchronize_visibly(current_stream(self->device().index()));
}

constexpr const char* kStrideCopyArguments =
    "(Tensor self, int[] shape, int[] stride, Scalar storage_offset";

}  // namespace

const Operator kReshape({
    .schema = "npu_reshape(Tensor self, int[] shape, bool can_refresh=False) -> Tensor",
    .summary = "A copy in another shape. No size may be -1.",
    .examples = "half(n, 4), [2, 2 * n]",
    .body = reshaped_copy,
    .unsupported = "can_refresh",
});

const Operator kReshapeOut(out_form(
    kReshape, {"npu_reshape.out(Tensor self, int[] shape, bool can_refresh=False", kIntoOut},
    "half(n, 4), [2, 2 * n], out=half(2, 2 * n)"));

const Operator kBroadcast({
    .schema = "npu_broadcast(Tensor self, int[] size) -> Tensor",
    .summary = "A copy of `self.expand(size)`. No size may be -1.",
    .examples = "half(n, 1), [2, n, 3]",
    .body = broadcast_copy,
});

const Operator kBroadcastOut(out_form(kBroadcast,
                                      {"npu_broadcast.out(Tensor self, int[] size", kIntoOut},
                                      "half(n, 1), [n, 3], out=half(n, 3)"));

const Operator kStrideCopy({
    .schema = {"npu_stride_copy", kStrideCopyArguments, ") -> Tensor"},
    .summary = "A copy of `self.as_strided(shape, stride, storage_offset)`.",
    .examples = "half(n, 4), [n, 2], [4, 2], 1",
    .body = strided_copy,
    .form = Form::kLabel,
});

const Operator kStrideCopyOut(out_form(kStrideCopy,
                                       {"npu_stride_copy.out", kStrideCopyArguments, kIntoOut},
                                       "half(n, 4), [n, 2], [4, 2], 1, out=half(n, 2)"));

const Operator kViewCopy({
    .schema = "npu_view_copy(Tensor(a!) self, Tensor other, bool non_blocking) -> Tensor(a!)",
    .summary = "`self.copy_(other)`, for one shape and dtype.",
    .examples = "half(n, 4), half(n, 4), False",
    .body = copy_to_view,
    .form = Form::kComposite,
    .hints = "non_blocking",
});

const Operator kCopyMemory({
    .schema = "copy_memory_(Tensor(a!) self, Tensor src, bool non_blocking=False) -> Tensor(a!)",
    .summary = "Fills `self` with the first elements of `src`, whatever their shapes. It waits for "
               "the stream unless `non_blocking`.",
    .examples = "half(n, 4), half(4 * n)",
    .body = copy_raw,
    .form = Form::kLabel,
    .format_form = "untraced",
});

}  // namespace anynpu::backend::layout
