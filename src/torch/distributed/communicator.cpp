#include "torch/distributed/communicator.h"

#include <c10/util/ScopeExit.h>

#include "runtime/capture.h"
#include "runtime/devices.h"
#include "runtime/error.h"
#include "runtime/faults.h"
#include "runtime/fork.h"
#include "torch/device/storage.h"
#include "torch/device/streams.h"

namespace anynpu::hccl {
namespace {

constexpr size_t kMaxNameLength = 127;

Guarded<std::vector<std::weak_ptr<Communicator>>>& registry() {
  static auto* const all = new Guarded<std::vector<std::weak_ptr<Communicator>>>;
  return *all;
}

std::vector<std::shared_ptr<Communicator>> live_communicators() {
  std::vector<std::shared_ptr<Communicator>> live;
  const std::scoped_lock lock(registry().mutex);
  for (const std::weak_ptr<Communicator>& entry : registry().value) {
    if (std::shared_ptr<Communicator> communicator = entry.lock()) {
      live.push_back(std::move(communicator));
    }
  }
  return live;
}

// The one overlap that Gloo and NCCL take: the smaller tensor is this rank's part of the larger.
bool is_own_part(const at::Tensor& a, const at::Tensor& b, int rank, int size) {
  const at::Tensor& part = a.numel() < b.numel() ? a : b;
  const at::Tensor& whole = a.numel() < b.numel() ? b : a;
  return part.is_contiguous() && whole.is_contiguous() && whole.nbytes() == part.nbytes() * size &&
         part.const_data_ptr() ==
             static_cast<const char*>(whole.const_data_ptr()) + (part.nbytes() * rank);
}

}  // namespace

// A transport, and whether it can still be used. Queued jobs keep it alive.
struct Communicator::Link {
  explicit Link(std::shared_ptr<Transport> given) : transport(std::move(given)) {}

  std::optional<std::string> why_broken() {
    const std::scoped_lock lock(mutex);
    return broken;
  }

  void mark_broken(std::string_view why) {
    const std::scoped_lock lock(mutex);
    if (!broken) broken = why.substr(0, why.find("\nException raised from"));
  }

  // For work that waits for the peers. If it fails, the ranks are out of step.
  void run(const std::string& label, const std::function<void()>& work) {
    if (const std::optional<std::string> why = why_broken()) throw std::runtime_error(*why);
    try {
      work();
    } catch (const PeerFault&) {
      throw;
    } catch (const std::exception& error) {
      mark_broken(concat(label, " failed earlier: ", error.what()));
      throw;
    }
  }

  const std::shared_ptr<Transport> transport;
  std::mutex mutex;
  std::optional<std::string> broken;
};

Communicator::Communicator(std::shared_ptr<Transport> transport, std::string group,
                           bool high_priority, int64_t buffer_megabytes)
    : rank_(transport->rank()),
      size_(transport->size()),
      group_(std::move(group)),
      high_priority_(high_priority),
      buffer_megabytes_(buffer_megabytes),
      link_(std::make_shared<Link>(std::move(transport))) {}

std::shared_ptr<Communicator> Communicator::create(std::shared_ptr<Transport> transport,
                                                   std::string group, bool high_priority,
                                                   int64_t buffer_megabytes) {
  std::shared_ptr<Communicator> made(
      new Communicator(std::move(transport), std::move(group), high_priority, buffer_megabytes));
  const std::scoped_lock lock(registry().mutex);
  std::erase_if(registry().value, [](const auto& entry) { return entry.expired(); });
  registry().value.push_back(made);
  return made;
}

std::shared_ptr<Communicator> Communicator::find(std::string_view name) {
  for (const std::shared_ptr<Communicator>& communicator : live_communicators()) {
    const std::scoped_lock lock(communicator->mutex_);
    if (!name.empty() && communicator->name_ == name) return communicator;
  }
  return nullptr;
}

void Communicator::close_all(bool finish) {
  if (is_forked_child()) return;
  const std::vector<std::shared_ptr<Communicator>> live = live_communicators();
  const auto stop = c10::make_scope_exit([&] {  // Also when Ctrl-C ends the wait.
    for (const auto& communicator : live) communicator->link()->transport->stop_waiting();
  });
  if (!finish) return;
  for (const auto& communicator : live) communicator->drain(/*receives_too=*/false);
}

std::shared_ptr<Communicator::Link> Communicator::link() const {
  const std::scoped_lock lock(mutex_);
  return link_;
}

bool Communicator::is_nccl() const { return link()->transport->is_nccl(); }

std::string Communicator::name() {
  const std::scoped_lock lock(mutex_);
  if (name_.empty()) name_ = "group_name_" + group_;
  return name_;
}

void Communicator::set_name(const std::string& name) {
  const auto reject = [&](const auto&... why) {
    throw Error(ErrorDomain::kDist, ErrorCode::kValue,
                concat("cannot name the HCCL communicator '", name, "': ", why...));
  };
  if (name.empty() || name.size() > kMaxNameLength) {
    reject("a name has 1 to ", kMaxNameLength, " characters");
  }
  if (const auto other = find(name); other && other.get() != this) reject("another has that name");
  const std::scoped_lock lock(mutex_);
  if (!name_.empty() && name_ != name) reject("it is called '", name_, "' already");
  name_ = name;
}

bool Communicator::is_in_use() const {
  const std::scoped_lock lock(mutex_);
  return device_ || !name_.empty();
}

std::optional<int> Communicator::device() const {
  const std::scoped_lock lock(mutex_);
  return device_;
}

uint64_t Communicator::collective_count() const {
  const std::scoped_lock lock(mutex_);
  return collective_count_;
}

std::optional<std::string> Communicator::failure() const { return link()->why_broken(); }

Lane& Communicator::lane_for(const Route& route, int device) {
  const auto found = lanes_.find(route);
  if (found != lanes_.end()) {
    if (found->second->device() == device) return *found->second;
    found->second->drain();  // Keeps the order across devices.
  }
  auto lane = std::make_unique<Lane>(device, high_priority_, /*on_worker=*/!is_nccl());
  return *(lanes_[route] = std::move(lane));
}

Pending Communicator::launch(std::string_view op, Tensors inputs, Tensors outputs,
                             const Launch& how, Run run, Route route) {
  const int device = check_tensors(op, inputs, outputs);
  if (Stream& current = backend::current_stream(device); capture_of(current) != nullptr) {
    return Pending::at_replay(current, op, [=, self = shared_from_this()] {
      return self->launch(op, inputs, outputs, how, run, route);
    });
  }
  const std::shared_ptr<Link> used = link();
  if (const std::optional<std::string> why = used->why_broken()) {
    throw_failure(concat("hccl ", op, " cannot run, because ", *why));
  }

  separate(op, inputs, outputs, [&](size_t i) {
    return i < outputs.size() &&
           (inputs[i].is_same(outputs[i]) || is_own_part(inputs[i], outputs[i], rank_, size_));
  });

  std::unique_lock launching(launch_mutex_);
  std::string label = "hccl " + std::string(op);
  {
    const std::scoped_lock lock(mutex_);
    device_ = device;
    label += route ? (route->second ? " to rank " : " from rank ") + std::to_string(route->first)
                   : " #" + std::to_string(++collective_count_);
  }
  label += " of group " + group_ + " on rank " + std::to_string(rank_);

  Lane& lane = lane_for(route, device);
  if (how.async) {
    for (const Tensors* side : {&inputs, &outputs}) {
      for (const at::Tensor& tensor : *side) {
        backend::record_stream(tensor.storage().data_ptr(), lane.stream());
      }
    }
  }
  // This rank meets a fault of its own work through its streams. Its peers must be told.
  const bool gives = !inputs.empty() && size_ > 1 && (!route || route->first != rank_);
  const Past past = gives ? backend::current_stream(device).lineage().past() : Past();
  Job job{.name = op, .inputs = std::move(inputs), .outputs = std::move(outputs)};
  job.run = [used, label, route, past, timeout = how.timeout, run = std::move(run)](
                const Tensors& in, const Tensors& out) -> Check {
    Transport& transport = *used->transport;
    if (!route) transport.limit_next(timeout);
    if (!transport.is_nccl()) {
      used->run(label, [&] {
        const std::optional<Error> fault = find_fault(past);
        if (!fault) return run(transport, in, out);
        transport.pass_fault(fault->message(), route ? std::optional(route->first) : std::nullopt);
      });
      return nullptr;
    }
    run(transport, in, out);  // What NCCL throws at a launch leaves the group usable.
    Check check = transport.take_check();
    if (!check) return nullptr;
    return [used, label, check = std::move(check)] { used->run(label, check); };
  };
  Pending pending = lane.launch(std::move(job), std::move(label));
  launching.unlock();

  if (!how.async) pending.block_current_stream();
  return pending;
}

void Communicator::drain(bool receives_too) {
  const std::scoped_lock lock(launch_mutex_);
  for (const auto& [route, lane] : lanes_) {
    if (receives_too || !route || route->second) lane->drain();
  }
}

void Communicator::set_timeout(std::chrono::milliseconds timeout) {
  link()->transport->set_timeout(timeout);
}

void Communicator::reconnect(std::shared_ptr<Transport> transport) {
  abort();
  drain(/*receives_too=*/true);
  {
    const std::scoped_lock lock(launch_mutex_);
    for (const auto& [route, lane] : lanes_) lane->forget_failures();
  }
  auto fresh = std::make_shared<Link>(std::move(transport));
  const std::scoped_lock lock(mutex_);
  std::swap(link_, fresh);
}

void Communicator::abort() {
  const std::shared_ptr<Link> used = link();
  used->mark_broken(kAborted);
  used->transport->abort();
}

void Communicator::shutdown() {
  drain(/*receives_too=*/false);
  const std::shared_ptr<Link> used = link();
  used->mark_broken("the group was destroyed");
  used->transport->shutdown();
  const std::scoped_lock lock(mutex_);
  name_.clear();
}

}  // namespace anynpu::hccl
