#include "torch/npu_ops/quant/rows.h"

#include "ops/core/for_each.h"

namespace anynpu::backend::quant {

RowEncoder::RowEncoder(Op& op, In x, int64_t width, DType codes, Scaling scaling)
    : op_(op),
      kernel_{.rows = width == 0 ? 0 : int64_t{x.numel()} / width,
              .width = width,
              .dtype = x.dtype,
              .x = op.dense(x).data,
              .divides = scaling == Scaling::kDivide,
              .codec = ops::Codec::of(codes)} {}

void* RowEncoder::allocate(Out out) {
  op_.output(out, out.dtype, Shape(out.shape));
  out = op_.made(out);
  if (kernel_.rows == 0) out->zero_();  // No kernel will run.
  return out.data;
}

void RowEncoder::normalize(In gamma, In beta, double epsilon) {
  kernel_.gamma = op_.dense(gamma).data;
  kernel_.beta = op_.dense(beta).data;
  kernel_.epsilon = static_cast<float>(epsilon);
}

void RowEncoder::add_residual(In residual, Out sum) {
  kernel_.residual = op_.dense(residual).data;
  kernel_.sum = allocate(sum);
}

ops::EncodeRows::Result& RowEncoder::next_result(Out y) {
  const size_t index = kernel_.results[0].y == nullptr ? 0 : 1;
  ops::EncodeRows::Result& result = kernel_.results.at(index);
  result.y = static_cast<uint8_t*>(allocate(y));
  if (kernel_.codec.dtype == kInt4) {
    packed_.at(index) = std::exchange(result.y, op_.scratch<uint8_t>(kernel_.rows * kernel_.width));
  }
  return result;
}

void RowEncoder::encode(In scale, In offset, Out y, Output* row_scales) {
  const auto numbers = [&](In given) -> ops::EncodeRows::Numbers {
    return {op_.dense(given).data, given.dtype, given.present() && given.numel() != 1};
  };
  ops::EncodeRows::Result& result = next_result(y);
  result.scale = numbers(scale);
  result.offset = numbers(offset);
  if (row_scales != nullptr) result.row_scales = static_cast<float*>(allocate(*row_scales));
}

void RowEncoder::zeros(Out y) { next_result(y).is_zeros = true; }

void RowEncoder::leave_out(Out y, Out row_scales) {
  kernel_.unused_code = static_cast<uint8_t*>(allocate(y));
  kernel_.unused_scale = static_cast<float*>(allocate(row_scales));
}

void RowEncoder::launch() {
  if (kernel_.rows == 0) return;
  op_.launch(kernel_);
  for (size_t i = 0; i < packed_.size(); ++i) {
    if (packed_[i] == nullptr) continue;
    op_.launch(ops::PackInt4{kernel_.rows * kernel_.width / 2, kernel_.results[i].y, packed_[i]});
  }
}

}  // namespace anynpu::backend::quant
