#include "torch/distributed/process_group.h"

#include <c10/core/StreamGuard.h>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include <algorithm>

#include "runtime/devices.h"
#include "runtime/error.h"
#include "runtime/findings.h"
#include "runtime/rule_table.h"
#include "runtime/settings.h"
#include "torch/device/streams.h"
#include "torch/distributed/collectives.h"
#include "torch/distributed/limits.h"

namespace anynpu::hccl {

using at::Tensor;
using c10d::OpType;

// As with NCCL, waiting orders the current stream, and a future is complete from the start.
class Work final : public c10d::Work {
 public:
  Work(int rank, OpType type) : c10d::Work(rank, type) {}

  void add(Pending part, const Tensors& results) {
    parts_.push_back(std::move(part));
    results_.insert(results_.end(), results.begin(), results.end());
  }

  void set_unsent(bool unsent) { has_unsent_ = unsent; }

  bool isCompleted() override {
    return !has_unsent_ && std::ranges::all_of(parts_, &Pending::query);
  }
  bool isSuccess() const override { return !exception(); }

  std::exception_ptr exception() const override {
    try {
      for (const Pending& part : parts_) {
        if (const std::optional<std::string> why = part.failure()) throw_failure(*why);
      }
    } catch (const c10::Error&) {
      return std::current_exception();
    }
    return nullptr;
  }

  void synchronize() override {
    check_sent();
    for (const Pending& part : parts_) part.block_current_stream();
    if (c10d::allow_inflight_collective_as_graph_input()) {
      c10d::unregister_work(WorkPtr::unsafe_reclaim_from_nonowning(this));
    }
  }

  void blockCurrentStream() override { synchronize(); }

  bool wait(std::chrono::milliseconds timeout) override {
    const Timeout limit = timeout > kNoTimeout ? Timeout(timeout) : Timeout();
    if (limit || opType_ == OpType::BARRIER) {
      for (const Pending& part : parts_) part.synchronize(limit);
    }
    synchronize();
    return true;
  }

  Tensors result() override { return results_; }

  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    check_sent();
    std::vector<c10::Device> devices;
    c10::OptionalStreamGuard guard;
    for (const Pending& part : parts_) {
      const c10::Stream stream = part.hand_over();
      devices.push_back(stream.device());
      if (!guard.current_stream()) guard.reset_stream(stream);
    }
    // The future's event is recorded on the first part's stream.
    for (size_t i = 1; i < parts_.size(); ++i) parts_[i].block_current_stream();
    auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(), devices);
    future->markCompleted(results_);
    return future;
  }

 private:
  void check_sent() const {
    if (!has_unsent_) return;
    throw Error(ErrorDomain::kDist, ErrorCode::kParam,
                "wait: the messages of a batch start only when it ends. Use isend and irecv in it; "
                "if an exception has left it open, begin another");
  }

  bool has_unsent_ = false;
  std::vector<Pending> parts_;
  Tensors results_;
};

namespace {

template <class Item>
const Item& only(const std::vector<Item>& items, std::string_view op) {
  if (items.size() == 1) return items[0];
  throw Error(ErrorDomain::kDist, ErrorCode::kParam,
              concat(op, ": a rank takes part with one tensor or list, got ", items.size()));
}

ReduceOp from_c10d(const c10d::ReduceOp& op) {
  using Op = c10d::ReduceOp;
  switch (op.op_) {  // clang-format off
    case Op::SUM: return {};
    case Op::AVG: return {.average = true};
    case Op::PRODUCT: return {.reduction = Reduction::kProduct};
    case Op::MIN: return {.reduction = Reduction::kMin};
    case Op::MAX: return {.reduction = Reduction::kMax};
    case Op::BAND: return {.reduction = Reduction::kAnd};
    case Op::BOR: return {.reduction = Reduction::kOr};
    case Op::BXOR: return {.reduction = Reduction::kXor};
    default: break;
  }  // clang-format on
  if (op.op_ != Op::PREMUL_SUM || !op.supplement_) {
    throw Error(ErrorDomain::kDist, ErrorCode::kValue, concat("invalid ReduceOp ", int{op.op_}));
  }
  const auto scale =
      c10::static_intrusive_pointer_cast<c10d::NCCLPreMulSumSupplement>(op.supplement_);
  const Tensor& tensor = scale->tensor_factor;
  if (!tensor.defined()) return {.factor = scale->double_factor};
  return tensor.is_cpu() ? ReduceOp{.factor = tensor.item<double>()}
                         : ReduceOp{.factor_tensor = tensor};
}

int64_t buffer_megabytes(const GroupOptions& options) {
  constexpr int64_t kDefault = 200;
  const auto set = options.hccl_config.find("hccl_buffer_size");
  const int64_t* own =
      set != options.hccl_config.end() ? std::get_if<int64_t>(&set->second) : nullptr;
  const int64_t size =
      own != nullptr ? *own : parse_int(environment("HCCL_BUFFSIZE").value_or("")).value_or(0);
  return size > 0 ? std::min<int64_t>(size, INT32_MAX) : kDefault;
}

template <class Options>
Launch how(const Options& opts) {
  return {.async = opts.asyncOp,
          .timeout = opts.timeout > kNoTimeout ? Timeout(opts.timeout) : Timeout()};
}

}  // namespace

ProcessGroup::ProcessGroup(const std::shared_ptr<Transport>& transport,
                           c10::intrusive_ptr<c10d::Store> store,
                           c10::intrusive_ptr<GroupOptions> options)
    : Backend(transport->rank(), transport->size()),
      store_(std::move(store)),
      options_(std::move(options)),
      group_(Communicator::create(transport, options_->group_id, options_->is_high_priority_stream,
                                  buffer_megabytes(*options_))) {
  init();
  let_lazy_views_through();
}

ProcessGroup::~ProcessGroup() = default;

WorkPtr ProcessGroup::broadcast(Tensors& tensors, const c10d::BroadcastOptions& opts) {
  check_carried("broadcast", tensors, Layout::kContiguous);
  return work(OpType::BROADCAST, tensors,
              hccl::broadcast(*group_, only(tensors, "broadcast"), opts.rootRank, how(opts)));
}

WorkPtr ProcessGroup::allreduce(Tensors& tensors, const c10d::AllreduceOptions& opts) {
  check_carried("all_reduce", tensors, Layout::kContiguous);
  return work(
      OpType::ALLREDUCE, tensors,
      all_reduce(*group_, {only(tensors, "all_reduce")}, from_c10d(opts.reduceOp), how(opts)));
}

WorkPtr ProcessGroup::allreduce_coalesced(Tensors& tensors,
                                          const c10d::AllreduceCoalescedOptions& opts) {
  check_carried("all_reduce", tensors, Layout::kDense);
  return work(OpType::ALLREDUCE_COALESCED, tensors,
              all_reduce(*group_, tensors, from_c10d(opts.reduceOp), how(opts)));
}

WorkPtr ProcessGroup::reduce(Tensors& tensors, const c10d::ReduceOptions& opts) {
  check_carried("reduce", tensors, Layout::kContiguous);
  return work(OpType::REDUCE, tensors,
              hccl::reduce(*group_, only(tensors, "reduce"), from_c10d(opts.reduceOp),
                           opts.rootRank, how(opts)));
}

WorkPtr ProcessGroup::allgather(std::vector<Tensors>& outputs, Tensors& inputs,
                                const c10d::AllgatherOptions& opts) {
  const Tensors& list = only(outputs, "all_gather");
  check_carried("all_gather", inputs, Layout::kContiguous);
  check_carried("all_gather", list, Layout::kDense);
  return work(OpType::ALLGATHER, list,
              all_gather(*group_, list, only(inputs, "all_gather"), how(opts)));
}

// There is a list of outputs for each rank.
WorkPtr ProcessGroup::allgather_coalesced(std::vector<Tensors>& outputs, Tensors& inputs,
                                          const c10d::AllgatherOptions& opts) {
  std::vector<Tensors> lists(inputs.size());
  for (const Tensors& of_rank : outputs) {
    TORCH_CHECK(of_rank.size() == inputs.size(),
                "all_gather_coalesced: each list of outputs needs ", inputs.size(),
                " tensors, got ", of_rank.size());
    for (size_t i = 0; i < inputs.size(); ++i) lists[i].push_back(of_rank[i]);
  }
  const c10::intrusive_ptr<Work> all = work(OpType::ALLGATHER_COALESCED);
  for (size_t i = 0; i < inputs.size(); ++i) {
    all->add(all_gather(*group_, lists[i], inputs[i], how(opts)), lists[i]);
  }
  return all;
}

WorkPtr ProcessGroup::_allgather_base(Tensor& output, Tensor& input,
                                      const c10d::AllgatherOptions& opts) {
  check_carried("all_gather_into_tensor", {input, output}, Layout::kContiguous);
  return work(OpType::_ALLGATHER_BASE, {output},
              all_gather_into_tensor(*group_, {output}, {input}, how(opts)));
}

WorkPtr ProcessGroup::allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                      const c10d::AllgatherOptions& opts) {
  check_carried("all_gather_into_tensor", inputs, Layout::kContiguous);
  check_carried("all_gather_into_tensor", outputs, Layout::kContiguous);
  return work(OpType::COALESCED, outputs,
              all_gather_into_tensor(*group_, outputs, inputs, how(opts)));
}

WorkPtr ProcessGroup::gather(std::vector<Tensors>& outputs, Tensors& inputs,
                             const c10d::GatherOptions& opts) {
  const Tensors list = outputs.empty() ? Tensors() : only(outputs, "gather");
  check_carried("gather", inputs, Layout::kContiguous);
  check_carried("gather", list, Layout::kDense);
  return work(OpType::GATHER, list,
              hccl::gather(*group_, list, only(inputs, "gather"), opts.rootRank, how(opts)));
}

WorkPtr ProcessGroup::scatter(Tensors& outputs, std::vector<Tensors>& inputs,
                              const c10d::ScatterOptions& opts) {
  const Tensors list = inputs.empty() ? Tensors() : only(inputs, "scatter");
  check_carried("scatter", outputs, Layout::kContiguous);
  check_scattered_sizes(list, only(outputs, "scatter"));
  return work(OpType::SCATTER, outputs,
              hccl::scatter(*group_, only(outputs, "scatter"), list, opts.rootRank, how(opts)));
}

WorkPtr ProcessGroup::reduce_scatter(Tensors& outputs, std::vector<Tensors>& inputs,
                                     const c10d::ReduceScatterOptions& opts) {
  check_carried("reduce_scatter", outputs, Layout::kContiguous);
  check_carried("reduce_scatter", only(inputs, "reduce_scatter"), Layout::kDense);
  return work(
      OpType::REDUCE_SCATTER, outputs,
      hccl::reduce_scatter(*group_, only(outputs, "reduce_scatter"), only(inputs, "reduce_scatter"),
                           from_c10d(opts.reduceOp), how(opts)));
}

WorkPtr ProcessGroup::_reduce_scatter_base(Tensor& output, Tensor& input,
                                           const c10d::ReduceScatterOptions& opts) {
  check_carried("reduce_scatter_tensor", {input, output}, Layout::kContiguous);
  return work(
      OpType::_REDUCE_SCATTER_BASE, {output},
      reduce_scatter_tensor(*group_, {output}, {input}, from_c10d(opts.reduceOp), how(opts)));
}

WorkPtr ProcessGroup::reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                      const c10d::ReduceScatterOptions& opts) {
  check_carried("reduce_scatter_tensor", inputs, Layout::kContiguous);
  check_carried("reduce_scatter_tensor", outputs, Layout::kContiguous);
  return work(OpType::COALESCED, outputs,
              reduce_scatter_tensor(*group_, outputs, inputs, from_c10d(opts.reduceOp), how(opts)));
}

WorkPtr ProcessGroup::alltoall_base(Tensor& output, Tensor& input,
                                    std::vector<int64_t>& output_splits,
                                    std::vector<int64_t>& input_splits,
                                    const c10d::AllToAllOptions& opts) {
  check_carried("all_to_all_single", {input, output}, Layout::kContiguous);
  return work(
      OpType::ALLTOALL_BASE, {output},
      hccl::all_to_all_single(*group_, output, input, output_splits, input_splits, how(opts)));
}

WorkPtr ProcessGroup::alltoall(Tensors& outputs, Tensors& inputs,
                               const c10d::AllToAllOptions& opts) {
  check_carried("all_to_all", inputs, Layout::kContiguous);
  check_carried("all_to_all", outputs, Layout::kContiguous);
  return work(OpType::ALLTOALL, outputs, all_to_all(*group_, outputs, inputs, how(opts)));
}

WorkPtr ProcessGroup::barrier(const c10d::BarrierOptions& opts) {
  return work(OpType::BARRIER, {}, hccl::barrier(*group_, barrier_device(opts), how(opts)));
}

WorkPtr ProcessGroup::send(Tensors& tensors, int peer, int tag) {
  return post(tensors, peer, tag, /*outgoing=*/true);
}

WorkPtr ProcessGroup::recv(Tensors& tensors, int peer, int tag) {
  return post(tensors, peer, tag, /*outgoing=*/false);
}

WorkPtr ProcessGroup::recvAnysource(Tensors& /*tensors*/, int /*tag*/) {
  throw Error(ErrorDomain::kDist, ErrorCode::kNotSupported,
              "recv: HCCL does not support receiving from any source; name src");
}

bool ProcessGroup::supportsCoalescing() const { return true; }

void ProcessGroup::startCoalescing() {
  // An exception may have kept the last batch from its end. Its messages were never sent.
  batched_.clear();
  batch_ = c10::make_intrusive<Work>(rank_, OpType::COALESCED);
}

WorkPtr ProcessGroup::endCoalescing() {
  TORCH_CHECK(batch_, "the end of coalescing came without a start");
  const c10::intrusive_ptr<Work> all = std::exchange(batch_, nullptr);
  std::vector<Message> messages = std::exchange(batched_, {});
  all->set_unsent(false);
  Tensors results;
  for (const Message& message : messages) results.push_back(message.tensor);
  for (Pending& part : pass_together(*group_, std::move(messages))) {
    all->add(std::move(part), std::exchange(results, {}));
  }
  return all;
}

void ProcessGroup::setSequenceNumberForGroup() {}

uint64_t ProcessGroup::getSequenceNumberForGroup() { return group_->collective_count(); }

c10d::ErrorType ProcessGroup::getError() {
  return group_->failure() ? c10d::ErrorType::COMM_ERROR : c10d::ErrorType::SUCCESS;
}

void ProcessGroup::setTimeout(std::chrono::milliseconds timeout) {
  options_->timeout = timeout;
  group_->set_timeout(timeout);
}

void ProcessGroup::abort() { group_->abort(); }

void ProcessGroup::shutdown() { group_->shutdown(); }

// While coalescing, every call returns the work of the whole batch.
c10::intrusive_ptr<Work> ProcessGroup::work(OpType type) {
  return batch_ ? batch_ : c10::make_intrusive<Work>(rank_, type);
}

WorkPtr ProcessGroup::work(OpType type, const Tensors& results, Pending pending) {
  const c10::intrusive_ptr<Work> made = work(type);
  made->add(std::move(pending), results);
  return made;
}

WorkPtr ProcessGroup::post(const Tensors& tensors, int peer, int tag, bool outgoing) {
  const std::string_view op = outgoing ? "send" : "recv";
  const Tensor& tensor = only(tensors, op);
  check_carried(op, tensor, Layout::kContiguous);
  // Messages are compared on a thread that can fail them, but not warn.
  const Rule& rule = rules::kHcclMessageOrder;
  const bool is_strict = applies(rule) && settings().rules == RuleMode::kEnforce;
  if (!is_strict && tag != 0) enforced(rule, concat(op, ": tag=", tag, " is not compared"));
  const Message message{.tensor = tensor,
                        .peer = peer,
                        .outgoing = outgoing,
                        .tag = tag,
                        .dtype = tensor.scalar_type(),
                        .is_strict = is_strict};
  if (!batch_) {
    return work(message.outgoing ? OpType::SEND : OpType::RECV, {message.tensor},
                pass(*group_, message));
  }
  batched_.push_back(message);
  batch_->set_unsent(true);
  return batch_;
}

int ProcessGroup::barrier_device(const c10d::BarrierOptions& opts) const {
  if (!opts.device_ids.empty()) {
    check_device(opts.device_ids[0]);
    return static_cast<int>(opts.device_ids[0]);
  }
  if (const std::optional<at::Device> bound = getBoundDeviceId()) return backend::index_of(*bound);
  if (const std::optional<int> used = group_->device()) return *used;
  if (current_device() != 0 || !group_->is_nccl() || size_ == 1) return current_device();
  // No device may have been chosen yet, and NCCL refuses two ranks on one GPU.
  const std::vector<uint64_t>& ranks = options_->global_ranks_in_group;
  return static_cast<int>((ranks.empty() ? rank_ : ranks.at(rank_)) % device_count());
}

}  // namespace anynpu::hccl
