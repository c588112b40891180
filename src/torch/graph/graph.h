#pragma once

#include <ATen/core/Generator.h>
#include <c10/core/Stream.h>

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "runtime/export.h"
#include "torch/device/graph_capture.h"
#include "torch/device/held_streams.h"
#include "torch/graph/inputs.h"

namespace anynpu::backend {

class HostSegment;

// Makes the CUDA graphs. PyTorch's class for them is in a library that we do not link, so the
// bindings supply this. Both calls find the capturing stream current.
struct CudaSegments {
  std::function<void(const std::vector<at::Generator>& cuda_generators)> begin;
  // Gives what launches the segment on the current stream; nothing if it is empty or unwanted.
  std::function<std::function<void()>(bool wanted)> end;
};

// Which threads must not wait for other streams during a capture.
enum class CaptureMode : uint8_t { kGlobal, kThreadLocal, kRelaxed };

// A captured graph is a list of steps. Most have just one: a *segment*, which is a CUDA graph or
// the host's recorded work. A segment is cut short where the launching thread has to act at each
// replay: at an external event, a task group, or an operator that reads values on our engines only.
//
// One thread at a time captures or replays.
class ANYNPU_API Graph final : public GraphCapture, public std::enable_shared_from_this<Graph> {
 public:
  // How much of each stream's captured work comes before some point.
  using Progress = std::map<const Stream*, int64_t>;
  struct Point {
    Progress progress;
    int64_t segment = 0;
  };

  ~Graph() override;

  // Each starts capturing on the current stream.
  static std::shared_ptr<Graph> begin(CaptureMode mode, std::shared_ptr<HostPool> pool);
  static std::shared_ptr<Graph> begin(CaptureMode mode, CudaSegments segments);
  // Frees the streams, even if it throws.
  void end();
  bool capturing() const { return !streams_.empty(); }

  // On the current stream of the graph's device.
  void replay();
  std::shared_ptr<const int64_t> replays() const { return replays_; }
  std::vector<std::string> describe() const;

  void record(std::string_view name, std::function<void()> work) override;
  void retain(std::shared_ptr<void> owner) override;
  void add_step(Step step);

  // What is captured between these two is dropped, and `launch` takes its place.
  void begin_task_group();
  void end_task_group(std::function<void()> launch);
  bool in_task_group() const { return in_task_group_; }

  // Events: waiting for a point draws a stream into the capture.
  void note_launch(const Stream& stream) override { ++streams_.at(&stream).progress[&stream]; }
  Point point_on(const Stream& stream) const;
  void wait_for(const Point& point, Event& recorded, Stream& stream);

  void use_generator(const at::Generator& generator) override;
  uint64_t random_offset(const at::Generator& generator) override;
  void set_random_offset(const at::Generator& generator, uint64_t offset) override;
  std::function<at::Generator()> draw(const at::Generator& generator) override;

  GraphInputs& inputs() { return inputs_; }
  const std::shared_ptr<HostPool>& host_pool() const override { return host_pool_; }
  bool forbids_waits_on_this_thread() const override;

 private:
  struct Member {
    Stream* stream;
    Progress progress;
  };

  explicit Graph(CaptureMode mode);

  std::shared_ptr<Graph> start();
  void join(Stream& stream);
  void open_segment();
  void close_segment();
  void release_streams();

  CaptureMode mode_;
  std::thread::id thread_ = std::this_thread::get_id();
  int device_;
  int held_streams_ = 0;
  Stream& origin_;
  std::map<const Stream*, Member> streams_;
  std::vector<Step> steps_;
  int64_t segment_ = 0;
  std::shared_ptr<int64_t> replays_ = std::make_shared<int64_t>(0);
  bool segment_is_open_ = false;
  bool in_task_group_ = false;
  bool has_drawn_ = false;
  bool complete_ = false;

  GraphInputs inputs_;
  CudaSegments cuda_;
  std::vector<at::Generator> generators_;
  std::shared_ptr<HostPool> host_pool_;
  std::shared_ptr<HostSegment> host_segment_;
  std::mutex retained_mutex_;  // Any thread may free a tensor.
  std::shared_ptr<std::vector<std::shared_ptr<void>>> retained_ =
      std::make_shared<std::vector<std::shared_ptr<void>>>();
};

// The graph that is capturing the stream, or null.
inline Graph* graph_of(const Stream& stream) {
  return static_cast<Graph*>(capture_of(stream));  // NOLINT(*-static-cast-downcast): the only kind.
}

// For work that a segment cannot hold. At this point of each replay, `launch` runs as eager code
// below autograd, with the replay's stream current. `stream` must be capturing.
ANYNPU_API void run_at_replay(Stream& stream, std::string_view name, std::function<void()> launch);

}  // namespace anynpu::backend
