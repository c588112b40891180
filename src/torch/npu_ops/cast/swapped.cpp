// A tensor of the device whose bytes are the host's.

#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>

#include "runtime/capture.h"
#include "runtime/devices.h"
#include "runtime/engine.h"
#include "runtime/memory/device_memory.h"
#include "torch/device/storage.h"
#include "torch/device/streams.h"
#include "torch/npu_ops/core/record.h"

namespace anynpu::backend::cast {
namespace {

// Kernels reach pinned memory at its own address. Freeing it waits for the GPU, and on the host
// queued work holds the storage.
c10::Storage pinned_bytes(size_t bytes) {
  void* block = bytes > 0 ? engine().allocate_pinned(bytes) : nullptr;
  TORCH_CHECK_WITH(OutOfMemoryError, bytes == 0 || block != nullptr,
                   "empty_with_swapped_memory: the host has no room for ", format_bytes(bytes));
  const auto release = [bytes](void* address) {
    try {
      if (address != nullptr && !is_forked_child()) engine().free_pinned(address, bytes);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): CUDA has shut down, with its memory.
    }
  };
  return {c10::Storage::use_byte_size_t(), bytes,
          c10::InefficientStdFunctionContext::makeDataPtr(block, release, c10::kCPU)};
}

void empty_with_swapped_memory(Op& op, Out y) {
  const Arguments& given = op.arguments();
  const MaybeInt code = given["dtype"].toOptional<int64_t>();
  op.check_between("dtype", code.value_or(0), 0,
                   static_cast<int64_t>(at::ScalarType::Undefined) - 1);
  const caffe2::TypeMeta dtype = c10::scalarTypeToTypeMeta(
      c10::dtype_or_default(given["dtype"].toOptional<c10::ScalarType>()));
  const int device =
      index_of(given["device"].toOptional<c10::Device>().value_or(c10::kPrivateUse1));
  const std::vector<int64_t> size = given["size"].toIntVector();
  at::detail::check_size_nonnegative(c10::IntArrayRef(size));
  const size_t bytes = at::detail::computeStorageNbytesContiguous(size, dtype.itemsize());

  at::globalContext().lazyInitDevice(c10::kPrivateUse1);
  refuse_in_capture(current_stream(device), "empty_with_swapped_memory");
  // CUDA takes minutes to find that it cannot pin hundreds of gigabytes.
  const DeviceMemory& memory = DeviceMemory::of(device);
  const auto most = static_cast<size_t>(static_cast<double>(memory.capacity()) * memory.fraction());
  TORCH_CHECK_WITH(OutOfMemoryError, bytes <= most, "empty_with_swapped_memory: no room for ",
                   format_bytes(bytes), ": one tensor may have as much as the device, ",
                   format_bytes(most));
  const c10::Storage host = pinned_bytes(bytes);
  y = at::detail::make_tensor<c10::TensorImpl>(borrow_bytes(host.data(), bytes, npu(device), host),
                                               c10::DispatchKeySet(c10::DispatchKey::PrivateUse1),
                                               dtype);
  y->unsafeGetTensorImpl()->set_sizes_contiguous(size);
}

}  // namespace

const Operator kEmptyWithSwappedMemory({
    .schema = "empty_with_swapped_memory(int[] size, *, ScalarType? dtype=None, Device? "
              "device=None) -> Tensor",
    .summary = "`torch.empty` in the host's memory: an npu tensor that takes none of the device's.",
    .examples = "[n, 32]",
    .body = empty_with_swapped_memory,
    .form = Form::kLabel,
    .format_form = "untraced",
});

}  // namespace anynpu::backend::cast
