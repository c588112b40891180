#include "torch/measure/timeline.h"

#include <ATen/record_function.h>
#include <torch/csrc/profiler/stubs/base.h>

#include <atomic>
#include <chrono>
#include <memory>
#include <optional>

#include "runtime/capture.h"
#include "runtime/devices.h"
#include "runtime/error.h"
#include "runtime/fork.h"
#include "runtime/host/host_stream.h"
#include "runtime/stream_registry.h"
#include "torch/device/streams.h"

namespace anynpu::backend {
namespace {

using Stamp = std::atomic<int64_t>;

// Shared with queued tasks, which may outlive the timeline.
struct TimedSpan {
  int device = 0;
  c10::StreamId stream = 0;
  Stamp start_ns{0};
  Stamp end_ns{0};
};

struct OpenSpan {
  const void* owner = nullptr;
  Stream* stream = nullptr;
  std::shared_ptr<TimedSpan> record;
  std::optional<at::RecordFunction> range;
};

std::atomic<bool> g_recording{false};
thread_local OpenSpan* t_open = nullptr;

Guarded<std::vector<std::shared_ptr<TimedSpan>>>& records() {
  static auto* const all = new Guarded<std::vector<std::shared_ptr<TimedSpan>>>;
  return *all;
}

int64_t now_ns() {
  return std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count();
}

// Notes when the stream gets to this point.
void stamp(const OpenSpan& span, Stamp TimedSpan::* field) {
  HostStream* host = span.stream->as_host();
  if (host == nullptr) return;
  const auto note = [record = span.record, field] { (*record).*field = now_ns(); };
  if (host->queue()->idle()) {
    note();
  } else {
    host->queue()->push("profiler", note);
  }
}

// How PyTorch's own profiler times a device that Kineto does not know: by events around operators.
class EventTimer final : public torch::profiler::impl::ProfilerStubs {
 public:
  using Handle = torch::profiler::impl::ProfilerVoidEventStub;

  void record(c10::DeviceIndex* device, Handle* event, int64_t* cpu_ns) const override {
    if (device != nullptr) *device = npu(current_device()).index();
    if (cpu_ns != nullptr) *cpu_ns = now_ns();
    const std::shared_ptr<Event> made = engine().make_event(/*timing=*/true);
    made->record(peek_current_stream(current_device()));
    *event = made;
  }

  float elapsed(const Handle* from, const Handle* to) const override {
    auto* start = static_cast<Event*>(from->get());
    auto* end = static_cast<Event*>(to->get());
    start->wait();
    end->wait();
    return static_cast<float>(end->milliseconds_since(*start) * 1e3);
  }

  // These three serve NVTX and its like.
  void mark(const char* /*name*/) const override {}
  void rangePush(const char* /*name*/) const override {}
  void rangePop() const override {}

  bool enabled() const override { return true; }
  void onEachDevice(std::function<void(int)> visit) const override {
    for (int device = 0; device < device_count(); ++device) visit(device);
  }
  void synchronize() const override { synchronize_device(current_device()); }
};

}  // namespace

void start_timeline() {
  stop_timeline();
  g_recording = true;
}

std::vector<Span> stop_timeline() {
  g_recording = false;
  std::vector<Span> spans;
  const std::scoped_lock lock(records().mutex);
  for (const std::shared_ptr<TimedSpan>& record : std::exchange(records().value, {})) {
    spans.push_back({record->device, record->stream, record->start_ns, record->end_ns});
  }
  return spans;
}

void open_span(Stream& stream, const void* owner) {
  if (!g_recording.load(std::memory_order_relaxed) || t_open != nullptr) return;
  if (capture_of(stream) != nullptr || on_worker_thread()) return;  // Both belong to a replay.
  auto span = std::make_unique<OpenSpan>();
  span->owner = owner;
  span->stream = &stream;
  span->record =
      std::make_shared<TimedSpan>(stream.device(), current_c10_stream(stream.device()).id());
  size_t index = 0;
  {
    const std::scoped_lock lock(records().mutex);
    index = records().value.size();
    records().value.push_back(span->record);
  }
  span->range.emplace(at::RecordScope::FUNCTION);
  if (span->range->isActive()) span->range->before(concat("anynpu::span#", index));
  stamp(*span, &TimedSpan::start_ns);
  t_open = span.release();
}

void close_span(const void* owner) noexcept {
  if (t_open == nullptr || t_open->owner != owner) return;
  const std::unique_ptr<OpenSpan> span(std::exchange(t_open, nullptr));
  try {
    stamp(*span, &TimedSpan::end_ns);
  } catch (const std::exception&) {
    span->record->start_ns = 0;  // Ctrl-C ended the wait for room in the queue: drop the span.
  }
}

void register_profiler() { torch::profiler::impl::registerPrivateUse1Methods(new EventTimer); }

}  // namespace anynpu::backend
