#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Stream.h>

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "runtime/stream.h"
#include "torch/distributed/arguments.h"
#include "torch/distributed/transport.h"

namespace anynpu::hccl {

// Communication that has been launched on a lane. Thread-safe.
class Pending {
 public:
  // For a stream that is capturing: each replay calls `launch`, and repeats the waits for it.
  static Pending at_replay(Stream& stream, std::string_view name, std::function<Pending()> launch);

  bool query() const;
  // Why it failed, if it has.
  std::optional<std::string> failure() const;

  // Orders the current stream after it. A failure is thrown here if this thread had to wait, and
  // otherwise by that stream's next synchronisation.
  void block_current_stream() const;
  // Waits on the host, and throws a failure.
  void synchronize(Timeout timeout = {}) const;

  // For callers who order streams by events of their own: a stream whose work so far includes
  // this. A failure is thrown here, or by the current stream's next synchronisation.
  c10::Stream hand_over() const;

 private:
  friend class Lane;
  struct State;

  explicit Pending(std::shared_ptr<State> state) : state_(std::move(state)) {}

  std::shared_ptr<State> state_;
};

// One piece of communication. `run` gets the tensors as the library needs them: their twins, or
// copies on the CPU if Gloo serves a GPU. It must write every element of every output. If it only
// launches work, it may leave a check for the lane's thread.
struct Job {
  std::string_view name;  // In static storage.
  Tensors inputs;
  Tensors outputs;
  std::function<Check(const Tensors& inputs, const Tensors& outputs)> run;
};

// A stream that is kept for communication. It is not one of the pool's: a receive that waits for
// its peer must not hold up anybody's kernels.
class Lane {
 public:
  // With `on_worker`, jobs may block, so a thread of the lane runs them. Otherwise they only launch
  // work on the stream.
  Lane(int device, bool high_priority, bool on_worker);
  Lane(const Lane&) = delete;
  Lane& operator=(const Lane&) = delete;
  ~Lane();

  int device() const;
  Stream& stream() const;

  // Runs the job after the work that is on the current stream now. Errors begin with `label`.
  Pending launch(Job job, std::string label);

  // Waits until the worker has nothing left. Errors stay with their jobs.
  void drain() const;
  // Keeps its jobs' failures from streams, and from the exit.
  void forget_failures() const;

 private:
  struct Streams;
  Streams* streams_;
  bool on_worker_;
};

// Throws torch.distributed.DistBackendError.
[[noreturn]] void throw_failure(const std::string& message);

}  // namespace anynpu::hccl
