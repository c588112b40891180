#include "torch/trace/accesses.h"

#include <algorithm>

#include "torch/device/compound_tensors.h"
#include "torch/device/pinned_allocator.h"
#include "torch/device/storage.h"
#include "torch/device/streams.h"
#include "torch/trace/pinned_memory.h"

namespace anynpu::backend {
namespace {

using trace::notify_even_if_unseen;
using trace::Observer;

// The end of a storage that only borrows its bytes is not traced.
trace::Block block_of(const c10::Storage& storage) {
  const Allocation* allocation = allocation_of(storage.data_ptr());
  return {.owner = allocation != nullptr && allocation->charge.requested > 0 ? allocation : nullptr,
          .address = storage.data(),
          .bytes = storage.nbytes(),
          .device = storage.device().index()};
}

bool has_bytes(const at::Tensor& tensor) {
  return tensor.numel() > 0 && tensor.has_storage() && tensor.storage().data() != nullptr;
}

}  // namespace

ByteRanges bytes_of(const at::Tensor& tensor) {
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  if (impl.is_contiguous()) return {impl.data(), impl.numel() * impl.itemsize()};
  return {impl.data(), impl.itemsize(), std::span(impl.sizes().data(), impl.dim()),
          std::span(impl.strides().data(), impl.dim())};
}

bool is_plain_memory(const at::Tensor& tensor) {
  return tensor.defined() && tensor.has_storage() && !tensor.is_nested() &&
         !tensor.key_set().has_any(c10::python_ks | c10::functorch_transforms_ks) &&
         !tensor.key_set().has(c10::DispatchKey::Functionalize) && !tensor._is_zerotensor() &&
         !tensor.unsafeGetTensorImpl()->has_symbolic_sizes_strides() && tensor.numel() > 0 &&
         tensor.storage().nbytes() > 0;
}

bool touches_bytes(const c10::OperatorHandle& op, c10::DispatchKey backend) {
  const std::string& name = op.schema().name();
  if (name == "aten::copy_") return true;
  const auto is_view = [](const c10::Argument& result) {
    return result.alias_info() != nullptr && !result.alias_info()->isWrite();
  };
  return op.hasKernelForDispatchKey(backend) &&
         std::ranges::none_of(op.schema().returns(), is_view) && name != "aten::set_" &&
         name != "aten::resize_" && name != "aten::is_set_to" && name != "aten::is_pinned";
}

void trace_launch(std::string_view name, Stream& stream, at::TensorList reads,
                  at::TensorList writes) {
  TracedCall call(name, stream);
  for (const at::Tensor& tensor : reads) call.add(tensor, /*writes=*/false);
  for (const at::Tensor& tensor : writes) call.add(tensor, /*writes=*/true);
  call.launch();
}

void trace_use(std::string_view name, Stream& stream, const at::Tensor& tensor, bool writes,
               bool indexed) {
  if (!has_bytes(tensor)) return;
  const trace::Access access{block_of(tensor.storage()), bytes_of(tensor), writes, indexed};
  trace::notify(&Observer::launched, trace::Launch{name, &stream, current_site(), {&access, 1}});
}

TracedCall::TracedCall(std::string_view name, Stream& stream)
    : name_(name), stream_(stream), site_(current_site()) {
  notify_even_if_unseen(&Observer::operator_started, name_);
}

TracedCall::~TracedCall() { notify_even_if_unseen(&Observer::operator_finished, name_); }

void TracedCall::add(const at::Tensor& tensor, bool writes, bool indexed) {
  if (!tensor.defined()) return;
  if (!tensor.is_privateuseone()) {
    trace_host_use(name_, tensor, writes);
  } else if (is_compound(tensor)) {
    rebuild_from_parts(tensor, tensor.device(), [&](const at::Tensor& part) {
      add(part, writes, indexed);
      return part;
    });
  } else if (has_bytes(tensor)) {
    accesses_.push_back({block_of(tensor.storage()), bytes_of(tensor), writes, indexed});
  }
}

void TracedCall::add_result(const at::Tensor& tensor) {
  const size_t before = accesses_.size();
  if (tensor.defined() && tensor.is_privateuseone()) add(tensor, /*writes=*/true);
  const auto is_argument = [&](const trace::Access& result) {
    return std::ranges::any_of(std::span(accesses_.data(), launched_), [&](const auto& argument) {
      return argument.block.address == result.block.address;
    });
  };
  accesses_.erase(std::remove_if(accesses_.begin() + before, accesses_.end(), is_argument),
                  accesses_.end());
}

void TracedCall::add_pinned(const at::Tensor& tensor, bool writes) {
  accesses_.push_back(
      {.block = follow_pinned(tensor.storage()), .bytes = bytes_of(tensor), .writes = writes});
}

void TracedCall::launch() {
  const auto fresh = std::span(accesses_.data(), accesses_.size()).subspan(launched_);
  launched_ = accesses_.size();
  if (fresh.empty()) return;
  notify_even_if_unseen(&Observer::launched, trace::Launch{name_, &stream_, site_, fresh});
}

void TracedCall::synchronized() { notify_even_if_unseen(&Observer::stream_synchronized, stream_); }

void trace_copy(Stream& stream, const at::Tensor& dst, const at::Tensor& src, bool non_blocking,
                c10::function_ref<void()> copy) {
  const bool on_devices = !dst.is_cpu() && !src.is_cpu();
  const bool pinned = !on_devices && is_pinned((dst.is_cpu() ? dst : src).const_data_ptr());
  Stream& receiver = on_devices ? current_stream(dst.device().index()) : stream;

  if (&receiver != &stream) trace::order_after(stream, receiver);
  {
    TracedCall call("aten::copy_", stream);
    const auto add = [&](const at::Tensor& tensor, bool writes) {
      pinned&& tensor.is_cpu() ? call.add_pinned(tensor, writes) : call.add(tensor, writes);
    };
    add(src, /*writes=*/false);
    add(dst, /*writes=*/true);
    call.launch();
    copy();
    // Pageable memory is staged on its way up, but waited for on its way down.
    if (!on_devices && (!non_blocking || (dst.is_cpu() && !pinned))) call.synchronized();
  }
  if (&receiver != &stream) trace::order_after(receiver, stream);
  if (pinned) note_copied(dst.is_cpu() ? dst : src);
}

}  // namespace anynpu::backend
