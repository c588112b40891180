#include "torch/graph/graph.h"

#include <ATen/record_function.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <utility>

#include "runtime/devices.h"
#include "runtime/error.h"
#include "runtime/rule_table.h"
#include "runtime/stream_registry.h"
#include "runtime/trace.h"
#include "torch/device/engine_scope.h"
#include "torch/device/generator.h"
#include "torch/device/streams.h"
#include "torch/graph/host_segment.h"
#include "torch/measure/timeline.h"

namespace anynpu::backend {
namespace {

// A captured random offset says in its high bits which segment it counts from.
constexpr int kSegmentShift = 44;

constexpr int kStreamsOfADevice = 2048;

// How many streams the live graphs would hold on Ascend.
std::atomic<int>& streams_in_graphs(int device) {
  static std::array<std::atomic<int>, kMaxDevices> counts{};
  return counts.at(device);
}

// A segment may be cut inside an operator that is about to launch a kernel on another stream.
template <class Function>
void with_cuda_stream(Stream& stream, const Function& function) {
  const Stream* outer = StreamScope::active();
  const auto restore = c10::make_scope_exit([&] {
    make_current_on_cuda(outer != nullptr ? *outer : peek_current_stream(current_device()));
  });
  const EngineScope scope(stream);
  function();
}

}  // namespace

Graph::Graph(CaptureMode mode)
    : mode_(mode), device_(current_device()), origin_(current_stream(device_)) {}

Graph::~Graph() {
  streams_in_graphs(device_) -= held_streams_;
  trace::notify_even_if_unseen(&trace::Observer::graph_destroyed, this);
}

std::shared_ptr<Graph> Graph::begin(CaptureMode mode, std::shared_ptr<HostPool> pool) {
  const std::shared_ptr<Graph> graph(new Graph(mode));
  graph->host_pool_ = std::move(pool);
  return graph->start();
}

std::shared_ptr<Graph> Graph::begin(CaptureMode mode, CudaSegments segments) {
  const std::shared_ptr<Graph> graph(new Graph(mode));
  graph->cuda_ = std::move(segments);
  return graph->start();
}

std::shared_ptr<Graph> Graph::start() {
  generators_ = {default_generator(origin_.device())};
  join(origin_);
  GraphInputs::watch_operators(true);
  trace::notify(&trace::Observer::capture_began, this, origin_);
  try {
    open_segment();
  } catch (...) {
    release_streams();
    throw;
  }
  note_capture_began(shared_from_this());
  return shared_from_this();
}

void Graph::join(Stream& stream) {
  if (&stream == &default_stream(stream.device())) {
    fail(ErrorCode::kNotSupported,
         "NPU graphs must be captured on a non-default stream, and the default stream cannot wait "
         "for captured work. (It can replay a graph.)");
  }
  if (capture_of(stream) != nullptr) {
    fail(ErrorCode::kNotSupported, "the stream is already capturing another graph");
  }
  if (stream.device() != origin_.device()) {
    fail(ErrorCode::kNotSupported, "a graph on ", npu(origin_.device()),
         " cannot capture a stream of ", npu(stream.device()));
  }
  // The default stream and this one are not the graphs'.
  if (const int held = streams_in_graphs(device_); held >= kStreamsOfADevice - 2) {
    refuse(rules::kGraphStreams,
           concat("capture_begin: error code is 207008. Insufficient_Stream_Resources(EL0009): The "
                  "stream resources are insufficient: the live graphs of ",
                  npu(device_), " hold ", held, " streams"),
           ErrorDomain::kPta, ErrorCode::kAcl);
  }
  ++streams_in_graphs(device_);
  ++held_streams_;
  streams_.emplace(&stream, Member{.stream = &stream});
  set_capture(stream, this);
}

void Graph::release_streams() {
  GraphInputs::watch_operators(false);
  trace::notify(&trace::Observer::capture_ended, this);
  for (const auto& [key, member] : std::exchange(streams_, {}))
    set_capture(*member.stream, nullptr);
  note_capture_ended(shared_from_this());
}

void Graph::end() {
  if (!capturing()) fail(ErrorCode::kParam, "capture_end: the graph is not being captured");
  const auto release = c10::make_scope_exit([&] { release_streams(); });
  close_segment();
  if (in_task_group_) fail(ErrorCode::kParam, "the capture ended inside a task group");
  Progress& joined = streams_.at(&origin_).progress;
  for (auto& [stream, member] : streams_) {
    if (joined[stream] == member.progress[stream]) continue;
    fail(ErrorCode::kParam,
         "the capture ended with unjoined work on another stream: make the stream on which it "
         "began wait for that one first");
  }
  inputs_.finish();
  complete_ = true;
  // To the trace a replay is one launch, which would misstate one that waits half-way.
  if (std::ranges::any_of(steps_, [](const Step& step) { return step.ready != nullptr; })) {
    trace::notify(&trace::Observer::graph_destroyed, this);
  }
}

void Graph::open_segment() {
  ++segment_;
  if (host_pool_) {
    host_segment_ = std::make_shared<HostSegment>(retained_);
    segment_is_open_ = true;
    return;
  }
  with_cuda_stream(origin_, [&] {
    std::vector<at::Generator> on_cuda(generators_.size());
    std::ranges::transform(generators_, on_cuda.begin(), cuda_generator);
    cuda_.begin(on_cuda);
  });
  segment_is_open_ = true;
  for (const auto& [key, member] : streams_) order_after(*member.stream, origin_);
}

void Graph::close_segment() {
  if (!std::exchange(segment_is_open_, false)) {
    fail(ErrorCode::kAcl, "the capture failed because of an earlier error");
  }
  Step step{.name = "CUDA graph"};
  if (!host_pool_) {
    try {
      for (const auto& [key, member] : streams_) order_after(origin_, *member.stream);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): ending the capture reports it too.
    }
    std::function<void()> launch;
    with_cuda_stream(origin_, [&] { launch = cuda_.end(!in_task_group_); });
    if (!launch) return;
    step.launch = [launch, device = origin_.device(), work = replayed()] {
      make_current_on_cuda(current_stream(device));
      launch();
      peek_current_stream(device).lineage().follow(work);
    };
  } else if (!host_segment_->empty()) {
    step = {.name = host_segment_->describe(),
            .launch = [segment = host_segment_, device = origin_.device(), work = replayed()] {
              segment->launch(current_stream(device));
              peek_current_stream(device).lineage().follow(work);
            }};
  }
  if (step.launch && !in_task_group_) steps_.push_back(std::move(step));
}

void Graph::record(std::string_view name, std::function<void()> work) {
  host_segment_->add(name, std::move(work));
}

void Graph::retain(std::shared_ptr<void> owner) {
  const std::scoped_lock lock(retained_mutex_);
  retained_->push_back(std::move(owner));
}

void Graph::add_step(Step step) {
  if (in_task_group_) return;
  close_segment();
  steps_.push_back(std::move(step));
  open_segment();
}

void Graph::begin_task_group() {
  if (in_task_group_) fail(ErrorCode::kParam, "task groups cannot be nested");
  close_segment();
  in_task_group_ = true;
  open_segment();
}

void Graph::end_task_group(std::function<void()> launch) {
  if (!in_task_group_) fail(ErrorCode::kParam, "no task group has begun");
  close_segment();
  in_task_group_ = false;
  steps_.push_back({.name = "task group", .launch = std::move(launch)});
  open_segment();
}

Graph::Point Graph::point_on(const Stream& stream) const {
  return {.progress = streams_.at(&stream).progress, .segment = segment_};
}

void Graph::wait_for(const Point& point, Event& recorded, Stream& stream) {
  if (!streams_.contains(&stream)) join(stream);
  Progress& progress = streams_.at(&stream).progress;
  for (const auto& [other, count] : point.progress)
    progress[other] = std::max(progress[other], count);

  // The host replays in the order of capture, and earlier segments are done in any case.
  if (host_pool_) return;
  point.segment == segment_ ? recorded.block(stream) : order_after(stream, origin_);
}

// CUDA must know a generator before its capture begins.
void Graph::use_generator(const at::Generator& generator) {
  has_drawn_ = true;
  if (host_pool_ || std::ranges::find(generators_, generator) != generators_.end()) return;
  close_segment();
  generators_.push_back(generator);
  open_segment();
}

std::function<at::Generator()> Graph::draw(const at::Generator& generator) {
  use_generator(generator);
  return host_segment_->draw(generator);
}

uint64_t Graph::random_offset(const at::Generator& generator) {
  const bool had_drawn = has_drawn_;
  use_generator(generator);
  has_drawn_ = had_drawn;
  const uint64_t offset =
      host_pool_ ? host_segment_->offset_of(generator) : captured_cuda_offset(generator);
  return offset | static_cast<uint64_t>(segment_ - 1) << kSegmentShift;
}

void Graph::set_random_offset(const at::Generator& generator, uint64_t offset) {
  if (offset >> kSegmentShift != random_offset(generator) >> kSegmentShift) {
    if (!has_drawn_) return;
    fail(ErrorCode::kNotSupported,
         "during capture, a random state cannot be restored across a task group, an external event "
         "or an operator that runs outside the graph");
  }
  offset %= uint64_t{1} << kSegmentShift;
  if (host_pool_) {
    host_segment_->offset_of(generator) = offset;
  } else {
    set_captured_cuda_offset(generator, offset);
  }
}

void Graph::replay() {
  if (!complete_) fail(ErrorCode::kParam, "replay needs a preceding successful capture");
  const c10::Stream stream = current_c10_stream(origin_.device());
  if (capture_of(runtime_stream(stream)) != nullptr) {
    fail(ErrorCode::kNotSupported, "a graph cannot be replayed while the stream is capturing");
  }
  inputs_.check();
  trace::notify(&trace::Observer::graph_replayed, this, runtime_stream(stream));
  ++*replays_;
  RECORD_FUNCTION("NPUGraph.replay", c10::ArrayRef<const c10::IValue>());
  const SpanScope span(runtime_stream(stream));
  launch_in_order(stream, steps_);
  if (!is_held(stream)) synchronize_if_blocking(runtime_stream(stream));
}

std::vector<std::string> Graph::describe() const {
  std::vector<std::string> names(steps_.size());
  std::ranges::transform(steps_, names.begin(), &Step::name);
  return names;
}

bool Graph::forbids_waits_on_this_thread() const {
  return mode_ == CaptureMode::kGlobal ||
         (mode_ == CaptureMode::kThreadLocal && thread_ == std::this_thread::get_id());
}

void run_at_replay(Stream& stream, std::string_view name, std::function<void()> launch) {
  Graph* graph = graph_of(stream);
  if (graph == nullptr) fail(ErrorCode::kParam, name, ": the stream is not capturing a graph");
  graph->add_step({.name = std::string(name), .launch = std::move(launch)});
}

}  // namespace anynpu::backend
