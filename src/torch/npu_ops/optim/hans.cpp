// Lossless storage of activations and optimizer state in the buffers of Ascend's HANS codec, whose
// own bytes are not published. docs/fused-ops.md describes ours.

#include <ATen/ops/arange.h>

#include "ops/core/limits.h"
#include "torch/npu_ops/core/indices.h"
#include "torch/npu_ops/core/record.h"

namespace anynpu::backend::optim {
namespace {

constexpr int64_t kByteValues = 256;
constexpr int64_t kSealBytes = sizeof(int64_t);

// The plan of both directions.
struct HansBuffers {
  HansBuffers(Op& op, In values)
      : pdf(op.tensor("pdf")),
        mantissa(op.tensor("mantissa")),
        fixed(op.tensor("fixed")),
        var(op.tensor("var")),
        in_fixed_only(op.arguments()["reshuff"].toBool()) {
    op.check_tensor(values, kFloats);
    op.check_tensor(pdf, {kInt32}, {{kByteValues}, {1, kByteValues}});
    for (const Arg* each : {&mantissa, &fixed, &var}) op.check_tensor(*each, {values.dtype});
    const Size count = values.numel();
    op.check(mantissa.bytes() == values.bytes() - count, "mantissa must have all but one byte of ",
             "each value of ", values, ", got shape ", mantissa.shape);
    const Size room = fixed.bytes() + (in_fixed_only ? Size(0) : var.bytes());
    op.check(fixed.bytes() >= kSealBytes && room >= count + kSealBytes,
             in_fixed_only ? "with reshuff, fixed" : "fixed and var", " must have a byte for each ",
             "value of ", values, ", and fixed 8 more, got ", fixed, " and ", var);
    if (op.traces()) return;

    op.limit(rules::kFusedForm, count % 64 == 0 && count >= 32768,
             "it takes a multiple of 64 values, from 32,768 on, got ", values);
    const int64_t bound = count + count / 64 + int64_t{8448} * settings().chip.vector_cores;
    op.limit(rules::kFusedForm, fixed.bytes() >= 512 && room >= bound,
             "it takes 512 bytes in fixed and room for ", bound, " in all, got ", fixed, " and ",
             var);
  }

  // What decoding must be given again, or else Ascend would return other values.
  Tensor seal() const {
    const Tensor weights = at::arange(2, 2 * kByteValues + 1, 2, pdf->options().dtype(at::kLong));
    return weights.mul_(pdf->flatten()).sum(0, /*keepdim=*/true).add_(int64_t{in_fixed_only});
  }

  // How many of the high bytes `fixed` holds.
  int64_t first_part(int64_t count) const { return min(count, fixed.bytes() - kSealBytes); }

  Arg pdf, mantissa, fixed, var;
  bool in_fixed_only;
};

// A view, if the tensor is contiguous.
Tensor flat_bytes(const Tensor& tensor) {
  return tensor.contiguous().as_strided({tensor.numel()}, {1}).view(at::kByte);
}

void overwrite_start(const Tensor& buffer, int64_t skipped, const Tensor& bytes) {
  const Tensor dense = buffer.contiguous();
  flat_bytes(dense).narrow(0, skipped, bytes.numel()).view(bytes.sizes()).copy_(bytes);
  if (!dense.is_same(buffer)) buffer.copy_(dense);
}

void hans_encode_into(Op& op) {
  const Arg input = op.tensor("input");
  const HansBuffers out(op, input);
  if (op.traces()) return;

  const int64_t count = input.numel(), first = out.first_part(count);
  const Tensor bytes = flat_bytes(*input).view({count, input->element_size()});
  const Tensor high = bytes.select(1, -1);
  if (op.arguments()["statistic"].toBool()) {
    const Tensor counts = out.pdf->new_zeros({kByteValues});
    counts.index_add_(0, high.to(at::kInt), counts.new_ones({1}).expand({count}));
    out.pdf->copy_(counts);
  }
  overwrite_start(*out.mantissa, 0, bytes.slice(1, 0, -1));
  overwrite_start(*out.fixed, 0, flat_bytes(out.seal()));
  overwrite_start(*out.fixed, kSealBytes, high.slice(0, 0, first));
  if (first < count) overwrite_start(*out.var, 0, high.slice(0, first));
}

void hans_decode(Op& op, Out y) {
  const Arg out = op.tensor("out");
  const HansBuffers in(op, out);
  Op::result(y, out.dtype, out.shape);
  y = *out;
  if (op.traces()) return;

  const int64_t count = out.numel(), first = in.first_part(count);
  const Tensor fixed = flat_bytes(*in.fixed), dense = out->contiguous();
  checked_indices(op, fixed.slice(0, 0, kSealBytes).ne(flat_bytes(in.seal())).to(at::kInt),
                  {.bound = 1}, "pdf, reshuff and fixed must stay as npu_hans_encode had them");
  const Tensor bytes = flat_bytes(dense).view({count, out->element_size()});
  const Tensor low = bytes.slice(1, 0, -1), high = bytes.select(1, -1);
  low.copy_(flat_bytes(*in.mantissa).view(low.sizes()));
  high.slice(0, 0, first).copy_(fixed.narrow(0, kSealBytes, first));
  if (first < count) high.slice(0, first).copy_(flat_bytes(*in.var).narrow(0, 0, count - first));
  if (!dense.is_same(*out)) out->copy_(dense);
}

constexpr const char* kEncodeInputs =
    "(Tensor input, bool statistic=False, bool reshuff=False, *, ";
constexpr const char* kEncodeBuffers =
    "Tensor(a!) pdf, Tensor(b!) mantissa, Tensor(c!) fixed, Tensor(d!) var) -> ()";

}  // namespace

const Operator kHansEncodeInto({
    .schema = {"anynpu::_npu_hans_encode", kEncodeInputs, kEncodeBuffers},
    .examples = "ints(2, n, 8) * 2.0, True, pdf=data(ints(9, 256)), mantissa=full(n, 6), "
                "fixed=full(6), var=full(n, 2)",
    .body = hans_encode_into,
    .chips = kFromA2,
});

namespace {

void hans_encode(Op& op, In input, bool statistic, bool reshuff, InList out, Out pdf, Out mantissa,
                 Out fixed, Out var) {
  op.check(out.size() == 4, "out must be (pdf, mantissa, fixed, var), got ", out.size(),
           " tensors");
  // Bytes have no gradient, and callers give activations that need one.
  kHansEncodeInto({input->detach(), statistic, reshuff, *out[0], *out[1], *out[2], *out[3]});
  std::tie(pdf, mantissa, fixed, var) = std::tie(*out[0], *out[1], *out[2], *out[3]);
}

}  // namespace

const Operator kHansEncode({
    .schema = {"npu_hans_encode.out", kEncodeInputs,
               "Tensor[] out) -> (Tensor, Tensor, Tensor, Tensor)"},
    .summary = "Stores `input` in `out=(pdf, mantissa, fixed, var)`, [without "
               "loss](fused-ops.md#the-hans-codec).",
    .examples = "ints(2, n, 8) * 2.0, True, out=[ints(9, 256), full(n, 6), full(6), full(n, 2)]",
    .body = hans_encode,
    .form = Form::kComposite,
    .chips = kFromA2,
    .writes = "out",
});

const Operator kHansDecode({
    .schema = "npu_hans_decode.out(Tensor mantissa, Tensor fixed, Tensor var, Tensor pdf, bool "
              "reshuff=False, *, Tensor(a!) out) -> Tensor(a!)",
    .summary = "Writes to `out` what `npu_hans_encode` was given.",
    .examples = "torch.zeros(n, 6), torch.zeros(4), torch.ones(n, 2) * 2, data(ints(1, 256)), "
                "out=full(n, 8)",
    .body = hans_decode,
    .chips = kFromA2,
});

}  // namespace anynpu::backend::optim
