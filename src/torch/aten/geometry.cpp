// The operators that change what a tensor looks at, and run no kernel.

#include <ATen/EmptyTensor.h>
#include <ATen/native/Resize.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/view_native.h>
#include <torch/library.h>

#include "runtime/error.h"
#include "torch/aten/factories.h"
#include "torch/device/storage.h"
#include "torch/device/streams.h"

namespace anynpu::backend {
namespace {

// Grows the storage before anything else changes, so a failure leaves the tensor as it was.
void reshape_in_place(const at::Tensor& self, c10::IntArrayRef sizes, c10::IntArrayRef strides,
                      int64_t offset) {
  at::detail::check_size_nonnegative(sizes);
  const bool contiguous = strides.data() == nullptr;
  const size_t bytes =
      contiguous ? at::detail::computeStorageNbytesContiguous(sizes, self.itemsize(), offset)
                 : at::detail::computeStorageNbytes(sizes, strides, self.itemsize(), offset);
  if (c10::multiply_integers(sizes) > 0 && bytes > self.storage().nbytes()) {
    resize_storage(self.storage(), bytes);
  }
  c10::TensorImpl& impl = *self.unsafeGetTensorImpl();
  if (contiguous) {
    impl.set_storage_offset(offset);
    impl.set_sizes_contiguous(sizes);
  } else {
    impl.set_sizes_and_strides(sizes, strides, offset);
  }
}

const at::Tensor& resize_(const at::Tensor& self, c10::IntArrayRef sizes,
                          std::optional<c10::MemoryFormat> memory_format) {
  if (memory_format == c10::MemoryFormat::Preserve) {
    fail(ErrorCode::kValue, "resize_: unsupported memory format ", *memory_format);
  }
  if (self.sizes() != sizes) reshape_in_place(self, sizes, {}, self.storage_offset());
  if (memory_format) self.unsafeGetTensorImpl()->empty_tensor_restride(*memory_format);
  return self;  // NOLINT(bugprone-return-const-ref-from-parameter): ATen's signature.
}

at::Tensor& set_storage_(at::Tensor& self, c10::Storage storage, int64_t offset,
                         c10::IntArrayRef sizes, c10::IntArrayRef strides) {
  at::native::checkSetStorage(self, std::move(storage), offset, sizes, strides);
  reshape_in_place(self, sizes, strides, offset);
  return self;
}

at::Tensor& set_empty_(at::Tensor& self) {
  const at::Tensor nothing = empty_on(self.device().index(), {0}, self.scalar_type());
  return set_storage_(self, nothing.storage(), 0, {0}, {});
}

// PyTorch's kernel would take the bytes and leave behind what they mean.
at::Tensor& set_tensor_(at::Tensor& self, const at::Tensor& source) {
  if (self.is_neg() != source.is_neg() || self.is_conj() != source.is_conj()) {
    fail(ErrorCode::kParam, "set_: only one of self and source is lazily negated or conjugated. ",
         "Call resolve_neg() and resolve_conj() first");
  }
  return at::native::set_tensor_(self, source);
}

void record_stream_(at::Tensor& self, c10::Stream stream) {
  record_stream(self.storage().data_ptr(), runtime_stream(stream));
}

// Copy-on-write would hide the twin, so the copy is made at once.
at::Tensor lazy_clone(const at::Tensor& self) { return self.clone(); }

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  // The other views reach their CPU kernels through a boxed call; these three are too frequent.
  m.impl("as_strided", TORCH_FN(at::native::as_strided_tensorimpl));
  m.impl("view", TORCH_FN(at::native::view));
  m.impl("_reshape_alias", TORCH_FN(at::native::_reshape_alias));

  m.impl("resize_", TORCH_FN(resize_));
  m.impl("set_", TORCH_FN(set_empty_));
  m.impl("set_.source_Tensor", TORCH_FN(set_tensor_));
  m.impl("set_.source_Storage_storage_offset", TORCH_FN(set_storage_));
  m.impl("record_stream", TORCH_FN(record_stream_));
  m.impl("_lazy_clone", TORCH_FN(lazy_clone));
}

}  // namespace anynpu::backend
