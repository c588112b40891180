#include "ops/moe/steps.h"

#include <algorithm>
#include <cstddef>

#include "ops/index/checks.h"

namespace anynpu::ops::moe {
namespace {

// The elements under each index of the first axis.
int64_t width_of(const Tensor& tokens) { return tokens.shape.from(1).numel(); }

int64_t rows_in(const Tensor& tensor, int64_t width) {
  return width > 0 ? int64_t{tensor.numel() / width} : 0;
}

}  // namespace

Tensor scratch_tensor(Call& call, DType dtype, int64_t count) {
  return {call.scratch<std::byte>(count * size_of(dtype)), dtype, {count}};
}

Slots checked(const Call& call, Slots slots, int64_t places) {
  slots.places = std::min<int64_t>(std::max(places, slots.start + slots.rows), INT32_MAX);
  slots.report = call.reporter("a row index must be -1 or from 0 to below {bound}, got {value}");
  return slots;
}

void check_range(Call& call, const Tensor& values, int64_t low, int64_t bound,
                 std::string_view rule) {
  call.launch(CheckRange{.count = values.numel(),
                         .values = ints(values),
                         .low = low,
                         .bound = bound,
                         .report = call.reporter(rule)});
}

Sort with_scratch(Call& call, Sort sort) {
  sort.scratch = call.scratch<int32_t>(Sort::scratch_size(sort.count));
  return sort;
}

void fill(Call& call, const Tensor& tensor, int32_t value) {
  const int64_t size = std::min<int64_t>(size_of(tensor.dtype), 4);
  call.launch(
      Fill{.count = tensor.bytes() / size, .out = tensor.data, .size = size, .bits = value});
}

const int32_t* key_offsets(Call& call, const Sort& sort, int64_t keys) {
  auto* offsets = call.scratch<int32_t>(keys + 1);
  call.launch(CountBelow{
      .count = keys + 1, .sorted_keys = sort.sorted_keys, .size = sort.count, .out = offsets});
  return offsets;
}

Spread make_spread(const Slots& slots, const Tensor& tokens, const Tensor& out) {
  const int64_t width = width_of(tokens);
  return {.slots = slots,
          .row_bytes = width * size_of(tokens.dtype),
          .tokens = tokens.data,
          .out = out.data,
          .out_rows = rows_in(out, width)};
}

Combine make_combine(const Slots& slots, const Tensor& rows, const Tensor& weights,
                     const Tensor& out) {
  return {.slots = slots,
          .dtype = out.dtype,
          .width = width_of(out),
          .rows = rows.data,
          .out = out.data,
          .weights = floats(weights)};
}

void combine_backward(Call& call, const Slots& slots, const Tensor& tokens_grad, const Tensor& rows,
                      const Tensor& weights, const Tensor& rows_grad, const Tensor& weights_grad,
                      const ExpertBias& bias) {
  if (!weights.present()) {
    call.launch(make_spread(slots, tokens_grad, rows_grad));
    return;
  }
  const int64_t width = width_of(tokens_grad);
  call.launch(SpreadDot{.slots = slots,
                        .dtype = tokens_grad.dtype,
                        .width = width,
                        .tokens = tokens_grad.data,
                        .rows = rows.data,
                        .weights = floats(weights),
                        .bias = bias,
                        .out = rows_grad.data,
                        .out_rows = rows_in(rows_grad, width),
                        .dots = floats(weights_grad)});
}

}  // namespace anynpu::ops::moe
