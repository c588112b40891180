#include "torch/npu_ops/matmul/gpu_product.h"

#include <algorithm>

#include "runtime/trace.h"
#include "torch/npu_ops/quant/arithmetic.h"
#include "torch/trace/accesses.h"

namespace anynpu::backend::matmul {
namespace {

// The kernels count rows, tiles and the bytes of a row in 32 bits.
constexpr int64_t kMaxGpuRows = INT32_MAX - 1024;
constexpr int64_t kMaxGpuWidth = int64_t{1} << 24;

bool is_row_width(int64_t width, int64_t element_bytes) {
  return width > 0 && width <= kMaxGpuWidth && width * element_bytes % kRowAlignment == 0;
}

bool has_grouped_kernels(const TorchCall& call) {
  return ops::instructions_of(call.stream()) == ops::Instructions::kHopperWithCutlass;
}

int64_t byte_stride(const Tensor& tensor, int64_t axis) {
  return tensor.stride(axis) * tensor.element_size();
}

void* written(TorchCall& call, const Tensor& tensor) {
  if (trace::active()) trace_use(call.name(), call.stream(), tensor, /*writes=*/true);
  return call.address_of(tensor);
}

ops::PickedRows picked_rows(TorchCall& call, const Rows& rows) {
  const Tensor matrix = with_aligned_rows(rows.matrix);
  return {call.address_of(matrix), byte_stride(matrix, 0),
          call.dense("the rows", rows.picked).as<int32_t>()};
}

ops::RowGroups row_groups(TorchCall& call, const Tensor& ends, int64_t rows) {
  return {call.dense("the groups", ends).as<int32_t>(),
          ends.defined() ? static_cast<int32_t>(ends.numel()) : 1, static_cast<int32_t>(rows)};
}

template <class Product>
void launch_with_counter(TorchCall& call, Product product) {
  product.counter = call.scratch<int32_t>(1);
  ops::launch_on_gpu(product, call.name(), call.stream());
}

}  // namespace

bool fits_gpu_product(const TorchCall& call, int64_t rows, const Tensor& weight) {
  const c10::ScalarType dtype = weight.scalar_type();
  const int64_t bytes = weight.element_size();
  return (dtype == at::kHalf || dtype == at::kBFloat16 || dtype == at::kChar ||
          dtype == at::kFloat8_e4m3fn) &&
         rows > 0 && rows <= kMaxGpuRows && weight.size(0) > 0 &&
         is_row_width(weight.size(1), bytes) && is_row_width(weight.size(2), bytes) &&
         has_grouped_kernels(call);
}

bool fits_gpu_outer_product(const TorchCall& call, c10::ScalarType dtype, int64_t rows,
                            int64_t left_width, int64_t right_width) {
  return (dtype == at::kHalf || dtype == at::kBFloat16) && rows > 0 && rows <= kMaxGpuRows &&
         is_row_width(left_width, 2) && is_row_width(right_width, 2) && has_grouped_kernels(call);
}

Tensor with_aligned_rows(const Tensor& matrix) {
  bool ready = matrix.stride(-1) == 1 && matrix.stride(-2) >= matrix.size(-1) &&
               byte_stride(matrix, -2) <= UINT32_MAX && starts_aligned(matrix);
  for (int64_t axis = 0; axis < matrix.dim() - 1; ++axis) {
    ready = ready && matrix.stride(axis) > 0 && byte_stride(matrix, axis) % kRowAlignment == 0;
  }
  return ready ? matrix : matrix.new_empty(matrix.sizes()).copy_(matrix);
}

bool has_gpu_runs(const Layer& layer) {
  constexpr int64_t kRunMultiple = 32;
  return layer.run() == layer.inputs() || layer.run() % kRunMultiple == 0;
}

const void* weight_parameter(TorchCall& call, Tensor values, int64_t outputs) {
  if (!values.defined()) return nullptr;
  if (values.size(-1) != outputs) values = values.flatten().expand({outputs});
  if (!call.on_host() && !starts_aligned(values)) {
    values = values.clone(at::MemoryFormat::Contiguous);
  }
  return call.dense("the weight's parameters", values).data;
}

ops::GroupedMatmul with_factors(TorchCall& call, const Tensor& scale, const Tensor& row_scale,
                                const Tensor& bias) {
  const ops::Tensor scales = call.dense("scale", scale), biases = call.dense("bias", bias);
  const bool is_sum = biases.dtype == kInt32;
  return {.sum_bias = is_sum ? biases.as<int32_t>() : nullptr,
          .scale = {scales.data, scales.dtype},
          .row_scale = call.dense("the scale of rows", row_scale).as<float>(),
          .bias = {is_sum ? nullptr : biases.data, biases.dtype}};
}

void gpu_product(TorchCall& call, const Rows& x, const Tensor& weight, const Tensor& ends,
                 const Tensor& y, ops::GroupedMatmul product) {
  product.transposed = weight.stride(2) != 1;
  const Tensor lying = with_aligned_rows(product.transposed ? weight.mT() : weight);
  product.dtype = to_dtype(x.matrix.scalar_type());
  product.result = to_dtype(y.scalar_type());
  product.groups = row_groups(call, ends, x.count());
  product.inputs = static_cast<int32_t>(x.matrix.size(1));
  product.outputs = static_cast<int32_t>(y.size(1));
  product.x = picked_rows(call, x);
  product.weight = call.address_of(lying);
  product.weight_stride = byte_stride(lying, 1);
  product.group_stride = byte_stride(lying, 0);
  product.y = written(call, y);
  launch_with_counter(call, product);
}

bool fits_gpu_layer(const TorchCall& call, const Tensor& x, const Layer& layer, DType result) {
  const Tensor weight = layer.weight.dim() == 2 ? layer.weight.unsqueeze(0) : layer.weight;
  if (!layer.antiquant_scale.defined()) {
    return (result == kFloat16 || result == kBFloat16) && weight.dtype() == x.dtype() &&
           fits_gpu_product(call, x.size(0), weight);
  }
  const int64_t bytes = weight.element_size(), inner = weight.stride(2) == 1 ? 2 : 1;
  return result == to_dtype(x.scalar_type()) && layer.antiquant_scale.dtype() == x.dtype() &&
         (bytes == 1 || layer.is_packed_along_k() == (inner == 1)) &&
         is_row_width(weight.size(inner), bytes) && has_gpu_runs(layer) &&
         fits_gpu_outer_product(call, x.scalar_type(), x.size(0), layer.inputs(), layer.outputs());
}

void gpu_layer(TorchCall& call, const Tensor& x, const Layer& layer, const Tensor& token_scale,
               const Tensor& ends, const Tensor& y) {
  const auto by_output = [&](const Tensor& values) {
    return !values.defined() || values.size(-1) == y.size(1) ? values
                                                             : values.flatten().expand({y.size(1)});
  };
  Affine affine{layer.scale, layer.offset};
  if (layer.packs_scale) {
    affine = read_scale(pack_scale(layer.scale, layer.offset));
  } else if (layer.scale.defined() && !layer.scale.is_floating_point()) {
    affine = read_scale(layer.scale, layer.offset);
  }
  ops::GroupedMatmul product = with_factors(call, by_output(affine.scale), token_scale, layer.bias);
  if (affine.offset.defined()) {
    const ops::Tensor sum = call.dense(
        "offset", by_output(product.bias ? affine.offset.add(layer.bias) : affine.offset));
    product.bias = {sum.data, sum.dtype};
  }
  if (layer.antiquant_scale.defined()) {
    product.integers = {.bits = layer.weight.element_size() == 1 ? 8 : 4,
                        .run = static_cast<int32_t>(layer.run()),
                        .scale = weight_parameter(call, layer.antiquant_scale, y.size(1)),
                        .offset = weight_parameter(call, layer.antiquant_offset, y.size(1))};
  }
  gpu_product(call, {x}, ends.defined() ? layer.weight : layer.weight.unsqueeze(0), ends, y,
              product);
}

void gpu_outer_product(TorchCall& call, const Rows& left, const Rows& right, const Tensor& ends,
                       const Tensor& y) {
  const bool swaps = !y.is_contiguous();
  const Rows& first = swaps ? right : left;
  const Rows& second = swaps ? left : right;
  launch_with_counter(
      call, ops::GroupedOuterProduct{.dtype = to_dtype(y.scalar_type()),
                                     .groups = row_groups(call, ends, left.count()),
                                     .left = picked_rows(call, first),
                                     .right = picked_rows(call, second),
                                     .left_width = static_cast<int32_t>(first.matrix.size(1)),
                                     .right_width = static_cast<int32_t>(second.matrix.size(1)),
                                     .y = written(call, swaps ? y.mT() : y)});
}

}  // namespace anynpu::backend::matmul
