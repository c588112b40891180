#include "torch/compile/leases.h"

#include <ATen/EmptyTensor.h>

#include "runtime/capture.h"
#include "runtime/host/host_stream.h"
#include "torch/device/allocator.h"
#include "torch/device/storage.h"
#include "torch/device/streams.h"
#include "torch/forward/twins.h"

namespace anynpu::backend {
namespace {

using StoragePointer = c10::intrusive_ptr<c10::StorageImpl>;

void end_lease(void* owner) { StoragePointer::reclaim(static_cast<c10::StorageImpl*>(owner)); }

c10::Storage lease(c10::Storage owner) {
  const c10::Storage twin = twin_of(owner);
  return {c10::Storage::use_byte_size_t(), twin.nbytes(),
          c10::DataPtr(twin.data_ptr().get(), owner.unsafeReleaseStorageImpl(), &end_lease,
                       twin.device())};
}

c10::StorageImpl* owner_of(const at::Tensor& tensor) {
  return tensor.storage().data_ptr().cast_context<c10::StorageImpl>(&end_lease);
}

}  // namespace

CompiledScope::CompiledScope(int device)
    : stream_(current_stream(device)), turn_(stream_), engine_(stream_) {
  turn_.await();
}
CompiledScope::~CompiledScope() = default;

std::optional<int> CompiledScope::active_device() {
  const Stream* stream = StreamScope::active();
  return stream != nullptr ? std::optional(stream->device()) : std::nullopt;
}

void CompiledScope::fail_out_of_memory(const std::string& message) const {
  rethrow_out_of_memory(c10::OutOfMemoryError(message), stream_.device());
}

void CompiledScope::finish() {
  // The code may have read results, with waits that are not ours.
  if (any_fault() && !any_stream_captures()) stream_.synchronize();
  synchronize_if_blocking(stream_);
}

at::Tensor lend(const at::Tensor& tensor) {
  const size_t needed = at::detail::computeStorageNbytes(
      tensor.sizes(), tensor.strides(), tensor.itemsize(), tensor.storage_offset());
  if (needed > tensor.storage().nbytes()) check_readable("torch.compile", tensor);
  return view_over(lease(tensor.storage()), tensor);
}

at::Tensor lend_new(int device, c10::IntArrayRef sizes, c10::IntArrayRef strides,
                    c10::ScalarType dtype) {
  const caffe2::TypeMeta type = c10::scalarTypeToTypeMeta(dtype);
  const size_t bytes = at::detail::computeStorageNbytes(sizes, strides, type.itemsize());
  c10::DataPtr data = allocate_on(device, bytes);
  allocation_of(data)->format = default_format(std::ssize(sizes));
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      lease({c10::Storage::use_byte_size_t(), bytes, std::move(data), &npu_allocator(),
             /*resizable=*/true}),
      c10::DispatchKeySet(engine_key(c10::DispatchKey::PrivateUse1)), type);
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides);
  return tensor;
}

bool is_lent(const at::Tensor& tensor) {
  return tensor.has_storage() && owner_of(tensor) != nullptr;
}

Reclaimer::Reclaimer(int device) : device_(device), engine_(engine_device(device).type()) {}

at::Tensor Reclaimer::operator()(const at::Tensor& tensor) {
  if (!tensor.defined() || tensor.device().type() != engine_) return tensor;
  c10::StorageImpl* owner = owner_of(tensor);
  return view_over(owner != nullptr ? StoragePointer::reclaim_copy(owner) : adopt(tensor), tensor);
}

// What one of PyTorch's kernels has allocated becomes the twin of a new npu storage.
c10::Storage Reclaimer::adopt(const at::Tensor& tensor) {
  const bool shared = !tensor.storage().unique() || tensor.use_count() > 1;
  if (shared) {
    for (const c10::Storage& storage : shared_) {
      if (allocation_of(storage.data_ptr())->twin.is_alias_of(tensor.storage())) return storage;
    }
  }
  c10::Storage storage = storage_over(tensor.storage(), device_);
  allocation_of(storage.data_ptr())->format = default_format(tensor.dim());
  if (shared) shared_.push_back(storage);
  return storage;
}

}  // namespace anynpu::backend
