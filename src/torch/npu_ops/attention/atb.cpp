#include "torch/npu_ops/attention/atb.h"

#include "runtime/rule_table.h"
#include "runtime/settings.h"

namespace anynpu::backend::attention::atb {
namespace {

constexpr int64_t kMaskTile = 16;

Layout layout_of(In tensor) { return Layout(tensor.rank() == 2 ? "TH" : "TND"); }

}  // namespace

bool is_on_cpu(const Op& op, In tensor) {
  return op.traces() ? !tensor->key_set().has_backend(c10::BackendComponent::PrivateUse1Bit)
                     : tensor->is_cpu();
}

std::vector<Size> read_lengths(const Op& op, In lengths) {
  const bool on_cpu = is_on_cpu(op, lengths);
  if (!on_cpu || lengths.dtype != kInt32) {
    op.fail(ErrorCode::kType, lengths.name, " must be an int32 tensor on the CPU, got ",
            lengths.dtype, " of shape ", lengths.shape, on_cpu ? "" : " on the device");
  }
  if (op.traces()) return {0};
  const Tensor dense = lengths->contiguous();
  return {dense.const_data_ptr<int32_t>(), dense.const_data_ptr<int32_t>() + dense.numel()};
}

Lengths packed_lengths(const Op& op, In lengths, Size tokens) {
  const std::vector<Size> values = read_lengths(op, lengths);
  op.check_rank(lengths, 1);
  op.check(!lengths.shape.empty(), lengths.name, " must not be empty");
  return {Lengths::within(op, lengths.name, values, tokens).values, lengths.numel()};
}

Shape check_heads(const Op& op, In tensor, int64_t heads, In query) {
  op.check_tensor(query, kHalves);
  op.check_tensor(tensor, {query.dtype});
  return layout_of(tensor).check(op, tensor, heads);
}

Tensor heads_in(In tensor, int64_t heads) { return layout_of(tensor).view(*tensor, heads); }

void check_out(const Op& op, In out, In query, const Shape& queries, const Shape& keys,
               const Shape& values) {
  check_operands(op, queries, keys, values);
  op.check(check_heads(op, out, queries[1], query) == queries.with_size(3, values[3]), out.name,
           " must have ", queries[2], " tokens with heads of size ", values[3], ", got shape ",
           out.shape);
}

void check_mask_type(const Op& op, int64_t compressed) {
  const int64_t type = op.arguments()["mask_type"].toOptional<int64_t>().value_or(compressed);
  op.check(type == compressed, "mask_type only supports MASK_TYPE_NORM_COMPRESS(", compressed,
           "), but got: ", type);
}

Mask::Mask(const Op& op, In mask, DTypes dtypes) : mask_(mask), shape_(mask.shape) {
  op.check_tensor(mask, dtypes);
  if (settings().chip.family == k310P && mask.rank() == 4 && mask.shape[0] == 1 &&
      mask.shape[3] == kMaskTile) {
    shape_ = {mask.shape[2], mask.shape[1] * kMaskTile};
  } else {
    op.check_rank(mask, 2);
  }
}

Tensor Mask::part(Range rows, int64_t columns) const {
  Tensor matrix = mask_->narrow(-2, rows.begin, rows.size);
  if (mask_.rank() == 4) {
    matrix = matrix[0].narrow(0, 0, (columns + kMaskTile - 1) / kMaskTile).movedim(0, 1).flatten(1);
  }
  return matrix.narrow(1, 0, columns).unsqueeze(0).unsqueeze(0);
}

void Mask::apply(Range rows, int64_t columns, Problem& problem) const {
  if (mask_.dtype == kFloat16) {
    problem.bias = part(rows, columns);
  } else {
    problem.hidden = part(rows, columns).ne(0);
  }
}

void Mask::check_compressed(const Op& op, std::optional<int64_t> size) const {
  op.check(shape_[0] == shape_[1] && !shape_.empty(),
           "mask must be a square that is set above its diagonal, got shape ", mask_.shape);
  if (size) op.limit(rules::kAtbAttentionForm, op.traces() || shape_[0] == *size, "got ", mask_);
}

void Mask::apply_compressed(Op& op, int64_t longest, Problem& problem) const {
  const int64_t side = min(shape_[0], (longest + kMaskTile - 1) / kMaskTile * kMaskTile);
  check_triangle(op, op.describe("mask", part({0, side}, side).ne(0)), side, side,
                 "mask must be set above its diagonal and nowhere else, which row {value} is not "
                 "[chip rule compressed-mask]");
  problem.band.high = 0;
  problem.band_ends_at_last_key = true;
}

}  // namespace anynpu::backend::attention::atb
