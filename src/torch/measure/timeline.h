#pragma once

#include <c10/core/Stream.h>

#include <cstdint>
#include <vector>

#include "runtime/export.h"
#include "runtime/stream.h"

// What torch_npu.profiler needs beyond PyTorch's profiler: which stream an operator's work went to
// and, on the host engine, when that stream ran it.
//
// A span is the work that one operator gives to a stream. PyTorch's profiler sees it as a range
// named `anynpu::span#<index>`, and so everything inside that range is the engine's own business.
namespace anynpu::backend {

struct Span {
  int device;
  c10::StreamId stream;
  // Since the Unix epoch. 0 on the cuda engine, where CUPTI times the kernels.
  int64_t start_ns;
  int64_t end_ns;
};

ANYNPU_API void start_timeline();
// Synchronise first: a span that is still queued has no end.
ANYNPU_API std::vector<Span> stop_timeline();

// Only a thread's outermost span counts. `owner` pairs the two calls.
void open_span(Stream& stream, const void* owner);
void close_span(const void* owner) noexcept;

class SpanScope {
 public:
  explicit SpanScope(Stream& stream) { open_span(stream, this); }
  SpanScope(const SpanScope&) = delete;
  SpanScope& operator=(const SpanScope&) = delete;
  ~SpanScope() { close_span(this); }
};

// Lets PyTorch's own profiler time the npu device.
void register_profiler();

}  // namespace anynpu::backend
