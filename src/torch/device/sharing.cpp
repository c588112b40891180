#include "torch/device/sharing.h"

#include <ATen/core/Tensor.h>

#include <utility>

#include "runtime/error.h"
#include "torch/device/engine_scope.h"
#include "torch/device/storage.h"

namespace anynpu::backend {
namespace {

// The allocation stays, with its charge and its format.
Allocation& repoint(const c10::Storage& storage, c10::Storage twin) {
  Allocation* allocation = allocation_of(storage.data_ptr());
  if (allocation == nullptr) {
    fail(ErrorCode::kNotSupported, "cannot move memory that npu did not allocate");
  }
  for (Stream* stream : allocation->recorded_streams) retain_for_stream(allocation->twin, *stream);
  allocation->twin = std::move(twin);
  allocation->aliased = true;

  c10::DataPtr& data = storage.mutable_data_ptr();
  const c10::DeleterFnPtr release = data.get_deleter();
  data = {allocation->twin.mutable_data(), data.release_context(), release, data.device()};
  storage.set_nbytes(allocation->twin.nbytes());
  return *allocation;
}

}  // namespace

bool owns_bytes(const c10::Storage& storage) {
  const Allocation* allocation = allocation_of(storage.data_ptr());
  return allocation != nullptr && !allocation->aliased;
}

c10::Storage engine_alias(const c10::Storage& storage) {
  const c10::Storage twin = twin_of(storage);
  twin.unsafeGetStorageImpl()->set_resizable(false);
  return borrow_bytes(twin.data(), twin.nbytes(), twin.device(), twin);
}

BlockReference send_bytes(const c10::Storage& storage) {
  TORCH_INTERNAL_ASSERT(owns_bytes(storage));
  Allocation& allocation = *allocation_of(storage.data_ptr());
  if (!allocation.sent) {
    allocation.sent =
        std::make_shared<SharedBlock>(storage.data_ptr().get(), storage.nbytes(),
                                      std::make_shared<c10::Storage>(engine_alias(storage)));
  }
  return allocation.sent->send();
}

void receive_bytes(const c10::Storage& storage, const BlockReference& reference) {
  auto* mapping = new std::shared_ptr<void>(open_block(reference));
  const auto unmap = [](void* context) { delete static_cast<std::shared_ptr<void>*>(context); };
  take_bytes(storage, {c10::Storage::use_byte_size_t(), reference.bytes,
                       c10::DataPtr(mapping->get(), mapping, unmap, c10::kCPU)});
}

// The donor itself will not do as a twin: letting go of a storage that Python knows needs the GIL.
void take_bytes(const c10::Storage& storage, const c10::Storage& donor) {
  if (!storage.device().is_privateuseone() ||
      donor.device() != engine_device(storage.device().index())) {
    fail(ErrorCode::kParam, "memory on ", donor.device(), " cannot back a storage on ",
         storage.device());
  }
  const size_t bytes = donor.nbytes();
  donor.set_nbytes(0);
  repoint(storage,
          {c10::Storage::use_byte_size_t(), bytes, donor.set_data_ptr({nullptr, donor.device()})});
}

void change_data_ptr(const at::Tensor& dst, const at::Tensor& src, int64_t index) {
  constexpr const char* kName = "npu_change_data_ptr: ";
  const c10::Storage &part = dst.storage(), &whole = src.storage();
  if (!part.device().is_privateuseone() || part.device() != whole.device()) {
    fail(ErrorCode::kParam, kName, "dst and src must be on one npu device, got ", part.device(),
         " and ", whole.device());
  }
  const c10::ScalarType dtype = dst.scalar_type();
  if (dtype != src.scalar_type() ||
      (dtype != at::kFloat && dtype != at::kHalf && dtype != at::kBFloat16)) {
    fail(ErrorCode::kType, kName, "dst and src must both be float32, float16 or bfloat16, got ",
         dtype, " and ", src.scalar_type());
  }
  if (dst.is_neg() || src.is_neg()) {
    fail(ErrorCode::kParam, kName, "dst and src must not be lazily negated. Call resolve_neg()");
  }
  if (index < 0) fail(ErrorCode::kValue, kName, "index must not be negative, got ", index);
  if (part.is_alias_of(whole)) fail(ErrorCode::kParam, kName, "dst and src share one storage");
  const int64_t item = dst.element_size();
  const int64_t size = (static_cast<int64_t>(part.nbytes()) + item - 1) / item;
  const int64_t room = static_cast<int64_t>(whole.nbytes()) / item - src.storage_offset();
  if (index > room - size) {
    fail(ErrorCode::kParam, kName, "the ", size, " elements in the storage of dst do not fit at ",
         index, " in the ", room, " of src");
  }

  if (whole.data() == nullptr && size > 0) fail(ErrorCode::kParam, kName, "src has no memory");
  const c10::Storage twin = twin_of(whole);
  const char* start = static_cast<const char*>(twin.data()) + (src.storage_offset() + index) * item;
  Allocation& window = repoint(part, borrow_bytes(start, part.nbytes(), twin.device(), twin));
  window.memory->refund(std::exchange(window.charge, {}));
  window.whole = whole;
  // A kernel that grew the twin would free the bytes under the window.
  twin.unsafeGetStorageImpl()->set_resizable(false);
  if (Allocation* lender = allocation_of(whole.data_ptr())) lender->aliased = true;
}

}  // namespace anynpu::backend
