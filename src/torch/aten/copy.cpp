#include <ATen/ExpandUtils.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <torch/library.h>

#include "runtime/capture.h"
#include "runtime/devices.h"
#include "runtime/error.h"
#include "runtime/host/host_stream.h"
#include "runtime/rule_table.h"
#include "torch/device/allocator.h"
#include "torch/device/engine_scope.h"
#include "torch/device/formats.h"
#include "torch/device/pinned_allocator.h"
#include "torch/device/storage.h"
#include "torch/device/streams.h"
#include "torch/forward/aliases.h"
#include "torch/forward/dimension_names.h"
#include "torch/forward/operator_rules.h"
#include "torch/forward/results.h"
#include "torch/forward/saturation.h"
#include "torch/forward/twins.h"
#include "torch/forward/values.h"
#include "torch/measure/timeline.h"
#include "torch/trace/accesses.h"

namespace anynpu::backend {
namespace {

constexpr std::string_view kName = "aten::copy_";

// Everything that can be wrong is found now, since the copy may run later.
void check_copy(const at::Tensor& dst, const at::Tensor& src) {
  check_readable(kName, dst);
  check_readable(kName, src);
  if (dst._is_zerotensor()) fail(ErrorCode::kParam, kName, ": ZeroTensors are immutable");
  if (dst.sizes() != src.sizes() &&
      at::infer_size_dimvector(dst.sizes(), src.sizes()) != dst.sizes()) {
    fail(ErrorCode::kValue, kName, ": the source of shape ", src.sizes(),
         " does not broadcast to the destination's shape ", dst.sizes());
  }
  at::assert_no_internal_overlap(dst);
  if (dst.dtype() != src.dtype() && dst.is_privateuseone() && src.is_privateuseone()) {
    check_cast(src.scalar_type(), dst.scalar_type());
  }
  if (is_internal(format_of(dst))) {
    refuse(rules::kInternalFormatWrite, concat(kName, ": the destination has an internal format"));
  }
}

// From here to copy_on(), tensors are the engine's or the host's, inside an EngineScope.
Lent on_engine(const at::Tensor& tensor) { return {twin_of(tensor.storage()), tensor}; }

void launch_copy(Stream& stream, const at::Tensor& dst, const at::Tensor& src) {
  if (const Turn turn(stream); turn) {
    dst.copy_(src, /*non_blocking=*/true);
    return;
  }
  stream.as_host()->launch(kName, [&stream, dst, src] {
    const EngineScope scope(stream);
    dst.copy_(src);
  });
}

// The source's stream copies, after the destination's earlier work and before its later work.
void copy_between_devices(Stream& from, Stream& to, const at::Tensor& dst, const at::Tensor& src) {
  for (const Stream* stream : {&from, &to}) refuse_in_capture(*stream, "a copy between devices");
  order_after(from, to);
  launch_copy(from, dst, src);
  order_after(to, from);
}

bool is_cast_on_host(const at::Tensor& dst, const at::Tensor& src) {
  const auto is_rare = [](c10::ScalarType dtype) {
    return c10::isFloat8Type(dtype) || dtype == at::kComplexHalf;
  };
  return dst.dtype() != src.dtype() && (is_rare(dst.scalar_type()) || is_rare(src.scalar_type()));
}

// The two try_ functions start a copy between the device and `host` without waiting for the
// stream, where that can be done.
bool try_async_on_host(Stream& stream, const at::Tensor& device, const at::Tensor& host,
                       bool upload) {
  const Turn turn(stream);
  at::Tensor held;
  if (c10::Storage twin = pinned_twin(host.storage())) {
    held = view_over(std::move(twin), host);
  } else if (upload) {
    // As a driver stages pageable memory: the caller may reuse it once we return.
    held = turn ? view_over(host.storage(), host) : snapshot(host);
  } else {
    return false;
  }
  launch_copy(stream, upload ? device : held, upload ? held : device);
  return true;
}

// Only bytes cross the bus, laid out as the host has them. Casting, broadcasting and stepping
// happen on the device, through a buffer.
bool try_async_on_cuda(const at::Tensor& device, const at::Tensor& host, bool upload) {
  if (is_cast_on_host(device, host)) return false;
  const bool dense = host.is_non_overlapping_and_dense() && !host.is_conj() && !host.is_neg();
  if (!upload && !(dense && is_pinned(host.const_data_ptr()))) return false;

  const bool same_layout = device.dtype() == host.dtype() && device.sizes() == host.sizes() &&
                           device.strides() == host.strides();
  const at::Tensor buffer =
      same_layout || !dense
          ? device
          : at::empty_strided(host.sizes(), host.strides(), device.options().dtype(host.dtype()));
  if (upload) buffer.copy_(host, /*non_blocking=*/true);
  if (!buffer.is_same(device)) upload ? device.copy_(buffer) : buffer.copy_(device);
  if (!upload) host.copy_(buffer, /*non_blocking=*/true);
  return true;
}

// CUDA captures copies from pinned memory only. Like the host's, these replay today's values.
at::Tensor staged_for_replays(Capture& capture, const at::Tensor& host, c10::ScalarType dtype) {
  at::Tensor staged = at::empty(host.sizes(), at::dtype(dtype).pinned_memory(true)).copy_(host);
  capture.retain(std::make_shared<at::Tensor>(staged));
  return staged;
}

void transfer(Stream& stream, const at::Tensor& device, at::Tensor host, bool upload,
              bool non_blocking) {
  if (Capture* capture = capture_of(stream); capture != nullptr && stream.as_host() == nullptr &&
                                             upload && non_blocking &&
                                             !is_pinned(host.const_data_ptr())) {
    host = staged_for_replays(*capture, host, device.scalar_type());
  }
  if (non_blocking && (stream.as_host() != nullptr ? try_async_on_host(stream, device, host, upload)
                                                   : try_async_on_cuda(device, host, upload))) {
    return;
  }
  synchronize_visibly(stream);
  Turn turn(stream);
  turn.await();
  upload ? device.copy_(host) : host.copy_(device);
}

void copy_on(Stream& stream, const at::Tensor& dst, const at::Tensor& src, bool non_blocking) {
  const SpanScope span(stream);
  const EngineScope scope(stream);
  if (src.is_cpu()) {
    transfer(stream, on_engine(dst), src, /*upload=*/true, non_blocking);
  } else if (dst.is_cpu()) {
    transfer(stream, on_engine(src), dst, /*upload=*/false, non_blocking);
  } else if (dst.device() == src.device()) {
    at::assert_no_partial_overlap(dst, src);
    launch_copy(stream, on_engine(dst), on_engine(src));
  } else {
    copy_between_devices(stream, current_stream(dst.device().index()), on_engine(dst),
                         on_engine(src));
  }
}

at::Tensor& copy_(at::Tensor& dst, const at::Tensor& src, bool non_blocking) {
  if (dst.is_same(src)) return dst;
  check_copy(dst, src);
  name_as_copy_of(dst, src);
  if (dst.numel() == 0) return dst;
  if (src._is_zerotensor()) return dst.zero_();

  const auto is_known = [](const at::Tensor& t) { return t.is_privateuseone() || t.is_cpu(); };
  if (!is_known(dst) || !is_known(src)) return dst.copy_(src.cpu());

  Stream& stream = current_stream((src.is_cpu() ? dst : src).device().index());
  try {
    const auto copy = [&] { copy_on(stream, dst, src, non_blocking); };
    trace::active() ? trace_copy(stream, dst, src, non_blocking, copy) : copy();
  } catch (const c10::OutOfMemoryError& error) {
    rethrow_out_of_memory(error, stream.device());
  }
  if (dst.scalar_type() == at::kHalf && src.dtype() != dst.dtype() && src.is_privateuseone() &&
      saturates() && !PyTorchResults::active()) {
    saturate(dst);
  }
  carry_format_with_storage(dst, src);
  synchronize_if_blocking(stream);
  return dst;
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) { m.impl("copy_", TORCH_FN(copy_)); }

}  // namespace anynpu::backend
