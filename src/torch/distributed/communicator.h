#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>

#include "runtime/export.h"
#include "torch/distributed/lane.h"
#include "torch/distributed/transport.h"

namespace anynpu::hccl {

// How a caller wants a collective launched.
struct Launch {
  // If false, the current stream waits at once, so the tensors need no further care.
  bool async = true;
  Timeout timeout = {};
  // What else the ranks must agree on, in all_gather_into_tensor and all_to_all.
  std::string terms = {};
};

// This rank's end of a group. Collectives run in order on one lane; messages have a lane for each
// peer and direction. After one failure, every later call fails. Thread-safe.
class ANYNPU_API Communicator : public std::enable_shared_from_this<Communicator> {
 public:
  using Run = std::function<void(Transport&, const Tensors& inputs, const Tensors& outputs)>;
  // Which lane: a peer and a direction, or that of the collectives.
  using Route = std::optional<std::pair<int, bool>>;

  static std::shared_ptr<Communicator> create(std::shared_ptr<Transport> transport,
                                              std::string group, bool high_priority,
                                              int64_t buffer_megabytes);
  // Null if no live communicator has that name.
  static std::shared_ptr<Communicator> find(std::string_view name);
  // For the end of the process, where pending work would hold up the exit until it times out.
  // `finish` first completes what peers may be waiting for.
  static void close_all(bool finish);

  int rank() const { return rank_; }
  int size() const { return size_; }
  bool is_nccl() const;
  // The size that its buffer would have on Ascend.
  int64_t buffer_megabytes() const { return buffer_megabytes_; }

  // What fused operators know it by. Fixed once it has been set or read.
  std::string name();
  void set_name(const std::string& name);
  bool is_in_use() const;
  // The device of the latest call.
  std::optional<int> device() const;
  uint64_t collective_count() const;
  std::optional<std::string> failure() const;

  // Checks the tensors, which are on one npu device, and launches `run` on them.
  Pending launch(std::string_view op, Tensors inputs, Tensors outputs, const Launch& how, Run run,
                 Route route = {});

  void set_timeout(std::chrono::milliseconds timeout);
  // Forgets a failure. Work that is pending on the old transport fails.
  void reconnect(std::shared_ptr<Transport> transport);
  void abort();
  // Completes pending collectives and sends, and refuses further calls.
  void shutdown();

 private:
  struct Link;

  Communicator(std::shared_ptr<Transport> transport, std::string group, bool high_priority,
               int64_t buffer_megabytes);

  std::shared_ptr<Link> link() const;
  Lane& lane_for(const Route& route, int device);
  void drain(bool receives_too);

  const int rank_;
  const int size_;
  const std::string group_;
  const bool high_priority_;
  const int64_t buffer_megabytes_;

  std::mutex launch_mutex_;  // Guards the lanes. Taken first, and never with the GIL.
  std::map<Route, std::unique_ptr<Lane>> lanes_;

  mutable std::mutex mutex_;
  std::shared_ptr<Link> link_;
  std::string name_;
  std::optional<int> device_;
  uint64_t collective_count_ = 0;
};

}  // namespace anynpu::hccl
