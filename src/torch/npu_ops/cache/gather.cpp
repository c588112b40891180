// Rows of a table by their numbers.

#include "torch/npu_ops/core/indices.h"
#include "torch/npu_ops/core/record.h"

namespace anynpu::backend::cache {
namespace {

// Returns the shape of the rows that are taken.
Shape check_rows_taken(const Op& op, const Shape& table, In index) {
  op.check_tensor(index, kIndices);
  op.check(table.rank() > 0 && (table[0] > 0 || index.shape.empty()),
           "input must have rows, got shape ", table);
  op.check(index.rank() + table.rank() <= 9, "the result must have at most 8 axes, got ", index,
           " and input ", table);
  return index.shape + table.from(1);
}

Tensor row_numbers(Op& op, const Shape& table, In index) {
  return checked_indices(op, index->flatten(), {.bound = table[0]},
                         "index must name one of the {bound} rows of input, got {value}");
}

void gather_sparse_index(Op& op, In input, In index, Out y) {
  op.check_tensor(input, {kFloat32, kFloat16, kBFloat16, kInt64, kInt32, kInt16, kInt8, kUInt8,
                          kBool, kFloat64, kComplex64, kComplex128});
  Op::result(y, input.dtype, check_rows_taken(op, input.shape, index));
  if (!op.traces()) y = input->index_select(0, row_numbers(op, input.shape, index));
}

void gather_sparse_index_grad(Op& op, In grad, Sizes sizes, In index, Out dinput) {
  const Shape table(sizes);
  op.check_tensor(grad, {kFloat32, kFloat16, kBFloat16, kFloat64, kComplex64, kComplex128},
                  {check_rows_taken(op, table, index)});
  Op::result(dinput, grad.dtype, table);
  if (op.traces()) return;

  const Tensor rows = grad->reshape(plain(table.with_size(0, index.numel())))
                          .to(c10::promoteTypes(grad->scalar_type(), at::kFloat));
  dinput = rows.new_zeros(plain(table)).index_add_(0, row_numbers(op, table, index), rows);
}

}  // namespace

const Operator kGatherSparseIndexGrad({
    .schema = "npu_gather_sparse_index_backward(Tensor grad, SymInt[] self_sizes, Tensor index) -> "
              "Tensor",
    .summary = "The gradient of `input`.",
    .examples = "half(n, 4), [16, 4], order(n)",
    .body = gather_sparse_index_grad,
    .chips = kFromA2,
});

const Operator kGatherSparseIndex({
    .schema = "npu_gather_sparse_index(Tensor input, Tensor index) -> Tensor",
    .summary = "`input[index]`, for indices that are not negative.",
    .examples = "half(16, 4), order(n)",
    .body = gather_sparse_index,
    .chips = kFromA2,
    .gradient = {.inputs = "input",
                 .saves = "input.shape index",
                 .formula = [](const Saved& s) -> Tensors {
                   return kGatherSparseIndexGrad({s.grad(), s["input"], s["index"]});
                 }},
});

}  // namespace anynpu::backend::cache
