// Low-rank adapters, of which each token names its own.

#include <algorithm>

#include "ops/core/limits.h"
#include "torch/npu_ops/core/indices.h"
#include "torch/npu_ops/core/record.h"

namespace anynpu::backend::matmul {
namespace {

constexpr int64_t kGatheredAtOnce = int64_t{1} << 24;

// Each of the [rows, 1, K], by the [N, K] matrix that its index names. Ascend rounds each product.
Tensor by_own_matrix(const Tensor& rows, const Tensor& matrices, const Tensor& indices) {
  return rows.bmm(matrices.index_select(0, indices).mT());
}

void add_adapters(Op& op, In self, In x, In up, In indices, In down, int64_t layer, double scale,
                  int64_t offset, int64_t slice, Out y) {
  op.check_tensor(self, {kFloat16});
  op.check_rank(self, 2);
  op.check_rank(x, 2);
  op.check_rank(up, 4);
  const Size tokens = self.shape[0], inputs = x.shape[1], outputs = up.shape[2];
  const Size rank = down.present() ? up.shape[3] : inputs;
  const Shape adapters = up.shape.before(2);
  op.check_tensor(x, {kFloat16}, {{tokens, inputs}});
  op.check_tensor(up, {kFloat16}, {adapters + Shape{outputs, rank}});
  op.check_optional(down, {kFloat16}, {adapters + Shape{rank, inputs}});
  op.check_tensor(indices, {kInt32}, {{tokens}});
  op.check(!up.shape.empty(), "weight_b must not be empty, got shape ", up.shape);
  op.check_between("layer_idx", layer, 0, adapters[1] - 1);
  op.check((slice == -1 ? self.shape[1] : Size(slice)) == outputs,
           "y_slice_size, or for -1 the width of self, must be the ", outputs,
           " outputs of weight_b, got ", slice, " and ", self);
  op.check_between("y_offset", offset, 0, self.shape[1] - outputs);
  ops::limit_to_nonempty(op, x);
  op.limit(
      rules::kFusedForm,
      inputs % 16 == 0 && outputs % 16 == 0 && (!down.present() || (rank % 16 == 0 && rank <= 128)),
      "sizes should be multiples of 16, and the rank at most 128, got ", x, " and ", up);
  y = *self;
  if (op.traces()) return;

  const Tensor chosen =
      checked_indices(op, *indices, {.low = -1, .bound = adapters[0]},
                      "indices must be -1 or within the {bound} adapters, got {value}");
  const int64_t step = std::max<int64_t>(kGatheredAtOnce / (rank * (inputs + outputs)), 1);
  for (int64_t first = 0; first < tokens; first += step) {
    const Group run{0, first, first + step};
    const Tensor named = run.of(chosen).clamp_min(0);
    Tensor rows = run.of(*x).unsqueeze(1);
    if (down.present()) rows = by_own_matrix(rows, down->select(1, layer), named);
    const Tensor updates = by_own_matrix(rows, up->select(1, layer), named).squeeze(1);
    run.of(*self)
        .narrow(1, offset, int64_t{outputs})
        .add_(updates.mul_(scale).masked_fill_(run.of(chosen).lt(0).unsqueeze(1), 0));
  }
}

constexpr const char* kAdapterArguments =
    " self, Tensor x, Tensor weight_b, Tensor indices, Tensor? weight_a=None, int layer_idx=0, "
    "float scale=1e-3, int y_offset=0, int y_slice_size=-1) -> ";
constexpr std::string_view kAdapterExample =
    "half(n, 32), half(n, 16), half(2, 2, 16, 16), ints(2, n), half(2, 2, 16, 16), 1, 0.1, 8, 16";

}  // namespace

const Operator kAddAdapters({
    .schema = {"npu_batch_gather_matmul(Tensor", kAdapterArguments, "Tensor"},
    .summary = "Adds `scale * weight_b[i, layer_idx] @ weight_a[i, layer_idx] @ x[t]`, for `i = "
               "indices[t]` unless that is -1, to the columns of `self[t]` from `y_offset` on. It "
               "does so in place, as on Ascend.",
    .examples = kAdapterExample,
    .body = add_adapters,
    .writes = "self",
});

const Operator kAddAdaptersInPlace({
    .schema = {"npu_batch_gather_matmul_(Tensor(a!)", kAdapterArguments, "Tensor(a!)"},
    .summary = "The same as `npu_batch_gather_matmul`.",
    .examples = kAdapterExample,
    .body = add_adapters,
});

}  // namespace anynpu::backend::matmul
