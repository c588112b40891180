#include "torch/forward/twins.h"

#include <ATen/EmptyTensor.h>

#include "runtime/error.h"
#include "runtime/rule_table.h"
#include "torch/device/compound_tensors.h"
#include "torch/device/engine_scope.h"
#include "torch/device/storage.h"
#include "torch/device/streams.h"
#include "torch/forward/aliases.h"
#include "torch/forward/dimension_names.h"

namespace anynpu::backend {
namespace {

constexpr int64_t kMaxRank = 8;

// Repeats are looked for among this many arguments only, which keeps long lists linear.
constexpr size_t kSearchedPairs = 16;

size_t bytes_spanned(const c10::TensorImpl& tensor) {
  if (tensor.is_contiguous()) return (tensor.storage_offset() + tensor.numel()) * tensor.itemsize();
  return at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(),
                                          tensor.storage_offset());
}

bool is_twin_of(const c10::Storage& storage, const c10::Storage& twin) {
  const Allocation* allocation = allocation_of(storage.data_ptr());
  return allocation != nullptr && allocation->twin.is_alias_of(twin);
}

}  // namespace

bool is_readable(const c10::TensorImpl& tensor) {
  return tensor.dim() <= kMaxRank && bytes_spanned(tensor) <= tensor.unsafe_storage().nbytes();
}

void check_readable(std::string_view op, const at::Tensor& tensor) {
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  if (impl.dim() > kMaxRank) {
    refuse(rules::kMaxRank,
           concat(op, ": a tensor cannot be larger than 8 dimensions, got shape ", impl.sizes()));
  }
  if (impl.numel() > 0 && bytes_spanned(impl) > impl.unsafe_storage().nbytes() &&
      !impl._is_zerotensor()) {
    throw Error(ErrorDomain::kOps, ErrorCode::kPointer,
                concat(op, ": a tensor of shape ", impl.sizes(), " needs ", bytes_spanned(impl),
                       " bytes but its storage has ", impl.unsafe_storage().nbytes(),
                       ". Was the storage freed or resized?"));
  }
  if (impl.numel() > 0 && impl.unsafe_storage().data() == nullptr && !impl._is_zerotensor()) {
    throw Error(ErrorDomain::kOps, ErrorCode::kPointer,
                concat(op, ": a tensor of shape ", impl.sizes(),
                       " has no memory. Was it made from "
                       "the storage of a tensor subclass or of a zero tensor?"));
  }
}

at::Tensor view_over(c10::Storage storage, const at::Tensor& like) {
  const c10::DispatchKey key =
      c10::computeDispatchKey(std::nullopt, c10::kStrided, storage.device());
  auto impl = c10::make_intrusive<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(key) | (like.key_set() & kLazyKeys), like.dtype());
  impl->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
  at::Tensor view(std::move(impl));
  copy_names(view, like);
  return view;
}

Twins::~Twins() {
  for (Pair& pair : pairs_) return_alias(std::move(pair.alias));
}

at::Tensor Twins::alias(at::Tensor tensor, bool written) {
  for (size_t i = 0; i < std::min(pairs_.size(), kSearchedPairs); ++i) {
    if (!pairs_[i].npu.is_same(tensor)) continue;
    pairs_[i].written |= written;
    return pairs_[i].alias;
  }
  at::Tensor made = make_alias(tensor);
  if (keep_requires_grad_ && tensor.requires_grad()) made.set_requires_grad(true);
  pairs_.push_back({.npu = std::move(tensor), .alias = made, .written = written});
  return made;
}

at::Tensor Twins::make_alias(const at::Tensor& tensor) {
  if (is_compound(tensor)) {
    return rebuild_from_parts(tensor, engine_device(device_),
                              [&](const at::Tensor& part) { return alias(part); });
  }
  check_readable(op_, tensor);
  const Allocation* allocation = allocation_of(tensor.storage().data_ptr());
  if (allocation != nullptr) return borrow_alias(allocation->twin, tensor);
  return borrow_alias(twin_of(tensor.storage()), tensor);
}

at::Tensor Twins::adopt_result(at::Tensor result) {
  if (!result.defined() || result.device().type() != engine_device(device_).type() ||
      !is_fresh(result)) {
    return adopt(result);
  }
  relabel(result, device_);
  return result;
}

at::Tensor Twins::adopt(const at::Tensor& result) {
  if (!result.defined() || result.device().type() != engine_device(device_).type()) return result;
  if (result.use_count() > 1) {
    for (const Pair& pair : pairs_) {
      if (pair.alias.is_same(result)) return pair.npu;
    }
  }
  if (is_compound(result)) {
    return rebuild_from_parts(result, npu(device_),
                              [&](const at::Tensor& part) { return adopt(part); });
  }
  if (result.is_quantized() || result.is_mkldnn()) {
    throw Error(ErrorDomain::kOps, ErrorCode::kNotSupported,
                concat(op_, ": the npu device cannot give a quantized or MKL-DNN result here"));
  }
  return view_over(npu_storage_for(result), result);
}

c10::Storage Twins::npu_storage_for(const at::Tensor& result) {
  const c10::Storage& twin = result.storage();
  const bool shared = !twin.unique() || result.use_count() > 1;
  if (shared) {
    for (const Pair& pair : pairs_) {
      if (!pair.npu.has_storage()) continue;
      const c10::Storage& storage = pair.npu.storage();
      const bool foreign = allocation_of(storage.data_ptr()) == nullptr;
      if (foreign ? pair.alias.is_alias_of(result) : is_twin_of(storage, twin)) return storage;
    }
    for (const c10::Storage& storage : shared_results_) {
      if (is_twin_of(storage, twin)) return storage;
    }
  }
  c10::Storage storage = storage_over(twin, device_);
  allocation_of(storage.data_ptr())->format = default_format(result.dim());
  if (shared) shared_results_.push_back(storage);
  return storage;
}

void Twins::write_back() {
  for (const Pair& pair : pairs_) {
    if (pair.npu.has_storage()) refresh_from_twin(pair.npu.storage());
  }
  for (const Pair& pair : pairs_) {
    if (!pair.written) continue;
    if (is_compound(pair.npu)) {
      assign_parts(pair.npu, pair.alias, [&](const at::Tensor& part) { return adopt(part); });
    } else {
      write_back_dense(pair);
    }
  }
}

void Twins::write_back_dense(const Pair& pair) {
  c10::TensorImpl& tensor = *pair.npu.unsafeGetTensorImpl();
  const c10::TensorImpl& alias = *pair.alias.unsafeGetTensorImpl();
  const c10::Storage& twin = alias.unsafe_storage();
  if (twin.data() != tensor.unsafe_storage().data()) {
    tensor.set_storage_keep_dtype(storage_over(twin, device_));
  }
  if (tensor.sizes() != alias.sizes() || tensor.strides() != alias.strides() ||
      tensor.storage_offset() != alias.storage_offset()) {
    tensor.set_sizes_and_strides(alias.sizes(), alias.strides(), alias.storage_offset());
  }
  if (tensor.is_conj() != alias.is_conj()) tensor._set_conj(alias.is_conj());
  if (tensor.is_neg() != alias.is_neg()) tensor._set_neg(alias.is_neg());
  copy_names(pair.npu, pair.alias);
}

}  // namespace anynpu::backend
