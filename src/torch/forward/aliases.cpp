#include "torch/forward/aliases.h"

#include <c10/core/InferenceMode.h>

#include <typeinfo>

#include "torch/device/engine_scope.h"
#include "torch/device/storage.h"
#include "torch/device/streams.h"
#include "torch/forward/dimension_names.h"
#include "torch/forward/twins.h"

namespace anynpu::backend {
namespace {

// Whether neither another owner nor Python knows of the tensor.
bool is_unseen(const at::Tensor& tensor) {
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  return tensor.use_count() == 1 && tensor.weak_use_count() == 1 &&
         impl.allow_tensor_metadata_change() && impl.pyobj_slot()->load_pyobj() == nullptr;
}

// An engine tensor that can be pointed at other bytes.
class Alias final : public c10::TensorImpl {
 public:
  explicit Alias(c10::Storage twin)
      : TensorImpl(std::move(twin), c10::DispatchKeySet(engine_key(c10::DispatchKey::PrivateUse1)),
                   caffe2::TypeMeta::Make<uint8_t>()) {}

  void stand_in(const c10::Storage& twin, const c10::TensorImpl& tensor) {
    if (!is_shaped_like(tensor)) {
      copy_generic_tensor_metadata(&tensor, this);
      extra_meta_.reset();
      is_wrapped_number_ = false;
    }
    storage_ = twin;
    device_opt_ = twin.device();
  }
  void stand_down() {
    storage_ = {};
    if (autograd_meta() != nullptr) set_autograd_meta(nullptr);
  }

  Alias* next_spare = nullptr;

 private:
  bool is_shaped_like(const c10::TensorImpl& tensor) const {
    const c10::IntArrayRef sizes = tensor.sizes();
    const c10::IntArrayRef strides = tensor.strides();
    if (sizes.size() != sizes_and_strides_.size() || data_type_ != tensor.dtype() ||
        storage_offset_ != tensor.storage_offset()) {
      return false;
    }
    for (size_t axis = 0; axis < sizes.size(); ++axis) {
      if (sizes[axis] != sizes_and_strides_.size_at_unchecked(axis) ||
          strides[axis] != sizes_and_strides_.stride_at_unchecked(axis)) {
        return false;
      }
    }
    return true;
  }
};

// The last to be returned is the first to be lent, as it is still in the CPU's cache. This has no
// destructor, so that operators may run while their thread ends.
struct Spares {
  Alias* top = nullptr;
  int room = 1024;

  Alias* pop() {
    if (top == nullptr) return nullptr;
    ++room;
    return std::exchange(top, top->next_spare);
  }
};
thread_local Spares t_spares;

struct SparesOwner {
  ~SparesOwner() {
    while (Alias* spare = t_spares.pop()) c10::raw::intrusive_ptr::decref(spare);
    t_spares.room = 0;
  }
};

[[gnu::noinline]] Alias* make_spare(const c10::Storage& twin) {
  thread_local const SparesOwner owner;
  const c10::InferenceMode ordinary(false);  // It may serve calls in either mode.
  return c10::make_intrusive<Alias>(twin).release();
}

}  // namespace

at::Tensor borrow_alias(const c10::Storage& twin, const at::Tensor& tensor) {
  const c10::TensorImpl& wanted = *tensor.unsafeGetTensorImpl();
  if (wanted.key_set().has_any(kLazyKeys) || wanted.has_symbolic_sizes_strides() ||
      has_names(tensor)) {
    return view_over(twin, tensor);
  }
  Alias* spare = t_spares.pop();
  if (spare == nullptr) spare = make_spare(twin);
  at::Tensor alias(c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>::reclaim(spare));
  spare->stand_in(twin, wanted);
  return alias;
}

void return_alias(at::Tensor alias) noexcept {
  const c10::TensorImpl& impl = *alias.unsafeGetTensorImpl();
  Spares& spares = t_spares;
  if (typeid(impl) != typeid(Alias) || spares.room == 0 || !is_unseen(alias) ||
      impl.key_set().has_any(kLazyKeys) || has_names(alias)) {
    return;
  }
  auto* spare = static_cast<Alias*>(alias.unsafeReleaseTensorImpl());
  spare->stand_down();
  spare->next_spare = std::exchange(spares.top, spare);
  --spares.room;
}

bool is_fresh(const at::Tensor& result) {
  const c10::TensorImpl& impl = *result.unsafeGetTensorImpl();
  return typeid(impl) == typeid(c10::TensorImpl) && is_unseen(result) &&
         impl.autograd_meta() == nullptr && impl.unsafe_storage().unique();
}

void relabel(const at::Tensor& fresh, int device) {
  c10::TensorImpl& impl = *fresh.unsafeGetTensorImpl();
  c10::Storage storage = storage_over(impl.unsafe_storage(), device);
  allocation_of(storage.data_ptr())->format = default_format(impl.dim());
  impl.set_storage_keep_dtype(std::move(storage));
  impl._change_backend_component_keys(npu(device));
}

}  // namespace anynpu::backend
