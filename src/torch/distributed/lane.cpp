#include "torch/distributed/lane.h"

#include <ATen/ops/empty.h>
#include <c10/core/Event.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <mutex>

#include "runtime/capture.h"
#include "runtime/error.h"
#include "runtime/fork.h"
#include "runtime/host/host_stream.h"
#include "runtime/stream_registry.h"
#include "torch/device/engine_scope.h"
#include "torch/device/storage.h"
#include "torch/device/streams.h"
#include "torch/forward/twins.h"
#include "torch/graph/events.h"
#include "torch/graph/graph.h"
#include "torch/measure/timeline.h"
#include "torch/trace/accesses.h"

namespace anynpu::hccl {
namespace {

constexpr std::string_view kPeerIsGone = "a rank has died or given up. ";

Error as_stream_error(const std::string& failure) {
  return {ErrorDomain::kDist, ErrorCode::kUnavailable, failure};
}

// Gives a tensor that is both read and written the same counterpart on both sides.
template <class MapInput, class MapOutput>
void map_tensors(Job& job, const MapInput& map_input, const MapOutput& map_output) {
  const Tensors originals = job.inputs;
  for (at::Tensor& input : job.inputs) input = map_input(input);
  for (size_t i = 0; i < job.outputs.size(); ++i) {
    const bool in_place = i < originals.size() && originals[i].is_same(job.outputs[i]);
    job.outputs[i] = in_place ? job.inputs[i] : map_output(job.outputs[i]);
  }
}

// For ranks that share a GPU. Returns when the outputs are on it.
void run_through_cpu(const Job& job, const Stream& stream) {
  Job staged = job;
  map_tensors(
      staged, [](const at::Tensor& input) { return input.cpu(); },
      [](const at::Tensor& output) { return at::empty(output.sizes(), output.scalar_type()); });
  job.run(staged.inputs, staged.outputs);
  for (size_t i = 0; i < job.outputs.size(); ++i) job.outputs[i].copy_(staged.outputs[i]);
  c10::impl::getDeviceGuardImpl(c10::kCUDA)->synchronizeStream(backend::as_cuda_stream(stream));
}

std::string explain(const std::string& label, std::string_view cause) {
  cause = cause.substr(0, cause.find("\nException raised from"));
  std::string_view hint;
  if (cause.find("Timed out") != std::string_view::npos) {
    hint = "a rank did not join it in time (HCCL's error EI0002). ";
  } else if (cause.find("by peer") != std::string_view::npos) {
    hint = kPeerIsGone;
  }
  return concat(label, " failed: ", hint, cause);
}

// What a job on the worker shares with those who wait for it.
struct Outcome {
  // A receive that was posted in case of a message need not fail a process that never asks for it.
  void fail(const std::string& why, bool is_receive) {
    const bool was_not_served =
        why.find(kAborted) != std::string::npos || why.find(kPeerIsGone) != std::string::npos;
    const std::scoped_lock lock(mutex);
    failure = why;
    post_fault(launch, as_stream_error(why), /*excused=*/is_receive && was_not_served);
  }

  // For a caller who tells the program, so that no stream need.
  std::optional<std::string> take() {
    const std::scoped_lock lock(mutex);
    if (failure) withdraw_fault(launch);
    return failure;
  }

  std::mutex mutex;
  std::optional<std::string> failure;
  anynpu::Launch launch;
};

}  // namespace

void throw_failure(const std::string& message) {
  C10_THROW_ERROR(DistBackendError,
                  message + error_suffix(ErrorDomain::kDist, ErrorCode::kUnavailable));
}

struct Pending::State {
  void wait_for_worker(Timeout timeout = {}) const {
    if (queue != nullptr) queue->wait(ticket, timeout);
    if (const auto failure = outcome->take()) throw_failure(*failure);
  }

  std::string label;
  c10::Stream stream;
  c10::Event done{c10::kPrivateUse1};
  WorkQueue* queue = nullptr;  // Null if the stream itself does the work.
  WorkQueue::Ticket ticket = 0;
  std::shared_ptr<Outcome> outcome = std::make_shared<Outcome>();
  std::optional<Pending> replayed;  // What the latest replay launched, if this was captured.
  bool captured = false;
};

Pending Pending::at_replay(Stream& stream, std::string_view name, std::function<Pending()> launch) {
  const auto state =
      std::make_shared<State>(State{.label = std::string(name),
                                    .stream = backend::current_c10_stream(stream.device()),
                                    .captured = true});
  backend::run_at_replay(stream, name,
                         [state, launch = std::move(launch)] { state->replayed = launch(); });
  return Pending(state);
}

bool Pending::query() const {
  if (state_->replayed) return state_->replayed->query();
  return (state_->queue == nullptr || state_->queue->reached(state_->ticket)) &&
         state_->done.query();
}

std::optional<std::string> Pending::failure() const {
  if (state_->replayed) return state_->replayed->failure();
  return state_->outcome->take();
}

void Pending::block_current_stream() const {
  const int device = backend::index_of(state_->stream.device());
  Stream& current = backend::current_stream(device);
  if (state_->captured) {
    if (capture_of(current) != nullptr) {
      backend::run_at_replay(current, "hccl wait", [self = *this] { self.block_current_stream(); });
    } else if (state_->replayed) {
      state_->replayed->block_current_stream();
    }
    return;
  }
  refuse_in_capture(current, "waiting for a collective from before the capture");

  HostStream* host = current.as_host();
  // A GPU cannot wait for our worker, and an idle default stream is this very thread.
  if (host == nullptr || host->ready_for_caller()) state_->wait_for_worker();
  state_->done.block(backend::current_c10_stream(device));
}

void Pending::synchronize(Timeout timeout) const {
  refuse_in_capture(backend::current_stream(backend::index_of(state_->stream.device())),
                    "waiting for a collective on the host");
  if (state_->replayed) {
    state_->replayed->synchronize(timeout);
    return;
  }
  try {
    state_->wait_for_worker(timeout);
    // Only the engine's own events can be waited for with a limit.
    if (timeout && state_->done.eventId() != nullptr) {
      static_cast<backend::StreamEvent*>(state_->done.eventId())
          ->engine_event()
          .synchronize(timeout);
    }
    state_->done.synchronize();
  } catch (const Error& error) {
    if (!timeout || error.code() != ErrorCode::kTimeout) throw;
    throw_failure(concat(state_->label, " did not finish within ", timeout->count(), " ms"));
  }
}

c10::Stream Pending::hand_over() const {
  const int device = backend::index_of(state_->stream.device());
  if (state_->captured) {
    block_current_stream();
    return backend::current_c10_stream(device);
  }
  if (backend::current_stream(device).as_host() == nullptr) state_->wait_for_worker();
  if (const auto failure = state_->outcome->take()) throw_failure(*failure);
  return state_->stream;
}

// Tensors and futures may remember a stream, so these are reused and never destroyed.
struct Lane::Streams {
  static Guarded<std::vector<Streams*>>& unused() {
    static auto* const all = new Guarded<std::vector<Streams*>>;
    return *all;
  }

  static Streams* take(int device, StreamKind kind) {
    {
      const std::scoped_lock lock(unused().mutex);
      std::vector<Streams*>& all = unused().value;
      const auto found = std::ranges::find_if(all, [&](const Streams* streams) {
        return streams->npu->device() == device && streams->kind == kind && streams->queue().idle();
      });
      if (found != all.end()) {
        Streams* streams = *found;
        all.erase(found);
        return streams;
      }
    }
    const std::shared_ptr<Stream> npu = create_stream(device, kind);
    return new Streams{.kind = kind,
                       .npu = npu,
                       .id = backend::external_stream(npu.get()),
                       .worker = npu->as_host() != nullptr ? npu : create_host_stream(device)};
  }

  WorkQueue& queue() const { return *worker->as_host()->queue(); }

  StreamKind kind;
  std::shared_ptr<Stream> npu;
  c10::Stream id;
  std::shared_ptr<Stream> worker;  // The same stream on the host engine.
};

Lane::Lane(int device, bool high_priority, bool on_worker)
    : streams_(
          Streams::take(device, high_priority ? StreamKind::kHighPriority : StreamKind::kNormal)),
      on_worker_(on_worker) {}

Lane::~Lane() {
  const std::scoped_lock lock(Streams::unused().mutex);
  Streams::unused().value.push_back(streams_);
}

int Lane::device() const { return stream().device(); }

Stream& Lane::stream() const { return *streams_->npu; }

Pending Lane::launch(Job job, std::string label) {
  Stream& lane = stream();
  Stream& current = backend::current_stream(device());
  const Tensors reads = job.inputs, writes = job.outputs;
  const auto twin = [](const at::Tensor& tensor) {
    return backend::view_over(backend::twin_of(tensor.storage()), tensor);
  };
  map_tensors(job, twin, twin);

  c10::Event ready(c10::kPrivateUse1);
  ready.record(backend::current_c10_stream(device()));
  ready.block(streams_->id);
  if (trace::active()) backend::trace_launch(concat("hccl::", job.name), lane, reads, writes);

  const auto state = std::make_shared<Pending::State>(
      Pending::State{.label = std::move(label), .stream = streams_->id});
  const std::string_view name = job.name;
  const auto push = [&](std::function<void()> work) {
    // Queued even when launches are blocking: a send and a receive may depend on each other.
    state->queue = &streams_->queue();
    state->outcome->launch = new_launch(lane.lineage().source());
    state->ticket = state->queue->push(
        name, [name, work = std::move(work), label = state->label, outcome = state->outcome] {
          try {
            work();
          } catch (const std::exception& error) {
            outcome->fail(explain(label, error.what()), name == "recv");
          }
        });
  };
  if (const backend::SpanScope span(lane); on_worker_) {
    push([&lane, job = std::move(job)] {
      const backend::EngineScope scope(lane);
      if (lane.as_host() == nullptr) return run_through_cpu(job, lane);
      job.run(job.inputs, job.outputs);
    });
  } else {
    const auto restore = c10::make_scope_exit([&] { backend::make_current_on_cuda(current); });
    const backend::EngineScope scope(lane);
    if (Check check = job.run(job.inputs, job.outputs)) push(std::move(check));
  }
  state->done.record(streams_->id);
  return Pending(state);
}

void Lane::forget_failures() const {
  try {
    throw_faults({.own = stream().lineage().past().own});
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): taking them is the purpose.
  }
}

void Lane::drain() const { streams_->queue().wait(streams_->queue().last_ticket()); }

}  // namespace anynpu::hccl
