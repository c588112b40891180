#include "torch/distributed/transport.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <atomic>
#include <future>
#include <mutex>
#include <set>

#include "runtime/rule_table.h"
#include "runtime/text.h"
#include "torch/distributed/process_group.h"

namespace anynpu::hccl {
namespace {

using at::Tensor;

c10d::ReduceOp to_c10d(Reduction how) {
  using Op = c10d::ReduceOp;
  constexpr std::array kOps{Op::SUM, Op::PRODUCT, Op::MIN, Op::MAX, Op::BAND, Op::BOR, Op::BXOR};
  return kOps.at(static_cast<size_t>(how));
}

void check_bytes(int from, int64_t sent, int to, int64_t expected) {
  if (sent == expected) return;
  throw std::runtime_error(concat("the ranks disagree: rank ", from, " has ", sent,
                                  " bytes for rank ", to, ", which expects ", expected));
}

[[noreturn]] void throw_peer_fault(int rank, std::string_view why) {
  throw PeerFault(concat("it depends on work that failed on rank ", rank, ": ", why));
}

// What goes ahead of a message. Gloo aborts the process if one is too long for its buffer.
struct Envelope {
  int64_t bytes;
  int64_t tag;
  int64_t dtype;  // Or kFault: the bytes are then the text of an error.

  static constexpr int64_t kFault = -1;

  static Envelope of(const Message& message) {
    return {message.tensor.numel(), message.tag, static_cast<int64_t>(message.dtype)};
  }

  void check(int from, const Envelope& expected, int to, bool is_strict) const {
    const auto describe_one = [](const Envelope& one) {
      return concat(static_cast<c10::ScalarType>(one.dtype), " with tag ", one.tag);
    };
    if (is_strict && (tag != expected.tag || dtype != expected.dtype)) {
      throw std::runtime_error(describe(
          rules::kHcclMessageOrder,
          concat("the ranks disagree: the next message of rank ", from, " is ", describe_one(*this),
                 ", but rank ", to, " expects ", describe_one(expected))));
    }
    check_bytes(from, bytes, to, expected.bytes);
  }
};

// The exchange of a rank with itself.
void check_own_messages(std::span<const Message> messages, int rank) {
  auto sent = messages.begin();
  const auto is_own_send = [&](const Message& one) { return one.outgoing && one.peer == rank; };
  for (const Message& message : messages) {
    if (message.outgoing || message.peer != rank) continue;
    sent = std::find_if(sent, messages.end(), is_own_send);
    Envelope::of(*sent++).check(rank, Envelope::of(message), rank, message.is_strict);
  }
}

// What the two libraries do alike.
class BackendTransport : public Transport {
 public:
  explicit BackendTransport(c10::intrusive_ptr<c10d::Backend> backend)
      : Transport(backend->getRank(), backend->getSize()), backend_(std::move(backend)) {}

  void broadcast(const Tensor& tensor, int root) override {
    if (tensor.numel() == 0) return;
    std::vector tensors{tensor};
    auto opts = options<c10d::BroadcastOptions>();
    opts.rootRank = root;
    finish(backend_->broadcast(tensors, opts));
  }

  void all_reduce(const Tensor& tensor, Reduction how) override {
    if (tensor.numel() == 0) return;
    std::vector tensors{tensor};
    auto opts = options<c10d::AllreduceOptions>();
    opts.reduceOp = to_c10d(how);
    finish(backend_->allreduce(tensors, opts));
  }

  void reduce(const Tensor& tensor, Reduction how, int root) override {
    if (tensor.numel() == 0) return;
    std::vector tensors{tensor};
    auto opts = options<c10d::ReduceOptions>();
    opts.reduceOp = to_c10d(how);
    opts.rootRank = root;
    finish(backend_->reduce(tensors, opts));
  }

  void all_gather(const Tensor& output, const Tensor& input) override {
    if (input.numel() == 0) return;
    Tensor to = output, from = input;
    finish(backend_->_allgather_base(to, from, options<c10d::AllgatherOptions>()));
  }

  void all_to_all(const Tensor& output, const Tensor& input, c10::IntArrayRef output_counts,
                  c10::IntArrayRef input_counts) override {
    Tensor to = output, from = input;
    std::vector<int64_t> to_counts = output_counts.vec(), from_counts = input_counts.vec();
    finish(backend_->alltoall_base(to, from, to_counts, from_counts,
                                   options<c10d::AllToAllOptions>()));
  }

  void limit_next(Timeout timeout) override { limit_ = timeout.value_or(c10d::kUnsetTimeout); }
  void set_timeout(std::chrono::milliseconds timeout) override { backend_->setTimeout(timeout); }

 protected:
  virtual void finish(const WorkPtr& work) = 0;

  template <class Options>
  Options options() const {
    Options opts;
    opts.timeout = limit_;
    opts.asyncOp = !is_nccl();  // NCCL then uses the current stream, not one of its own.
    return opts;
  }

  WorkPtr post(const Message& message) {
    std::vector tensors{message.tensor};
    return message.outgoing ? backend_->send(tensors, message.peer, /*tag=*/0)
                            : backend_->recv(tensors, message.peer, /*tag=*/0);
  }

  c10::intrusive_ptr<c10d::Backend>& backend() { return backend_; }
  std::chrono::milliseconds limit() const { return limit_; }

 private:
  c10::intrusive_ptr<c10d::Backend> backend_;
  std::chrono::milliseconds limit_ = c10d::kUnsetTimeout;
};

class Gloo final : public BackendTransport {
 public:
  using BackendTransport::BackendTransport;

  ~Gloo() override {
    // Its destructor would wait for the collective until that times out.
    if (abandoned_collective_) [[maybe_unused]]
      const c10d::Backend* leaked = backend().release();
  }

  bool is_nccl() const override { return false; }

  void agree(std::string_view call, c10::IntArrayRef sent, c10::IntArrayRef expected) override {
    if (size() == 1) return check_bytes(0, sent[0], 0, expected[0]);
    const int64_t width = row_width();
    const Tensor all = gather_calls(call, sent, expected);
    const auto row = [&](int rank) { return all.const_data_ptr<int64_t>() + (rank * width); };
    const auto text = [&](int rank) {
      return std::string_view(reinterpret_cast<const char*>(row(rank)));
    };
    for (int other = 0; other < size(); ++other) {
      if (text(other).starts_with(kFaultMark)) throw_peer_fault(other, text(other).substr(1));
    }
    for (int other = 1; other < size(); ++other) {
      if (text(other) == text(0)) continue;
      throw std::runtime_error(concat("the ranks disagree: rank 0 called ", text(0), " but rank ",
                                      other, " called ", text(other)));
    }
    for (int from = 0; from < size(); ++from) {
      for (int to = 0; to < size(); ++to) {
        check_bytes(from, row(from)[kTextWords + to], to, row(to)[kTextWords + size() + from]);
      }
    }
  }

  void pass_fault(std::string_view why, std::optional<int> peer) override {
    if (!peer) {
      gather_calls(concat(kFaultMark, why), {}, {});
      return;
    }
    const Tensor text = at::empty({std::ssize(why)}, at::kByte);
    why.copy(static_cast<char*>(text.mutable_data_ptr()), why.size());
    const Message message{.tensor = text, .peer = *peer, .outgoing = true};
    announce(message, {.bytes = text.numel(), .tag = 0, .dtype = Envelope::kFault})();
    await(begin(message));
  }

  // Gloo's own is an all_reduce of everything, which moves twice the bytes.
  void reduce_scatter(const Tensor& output, const Tensor& input, Reduction how) override {
    if (output.numel() == 0) return;
    const Tensor parts = at::empty({size(), output.numel()}, input.options());
    const std::vector<int64_t> counts(size(), output.numel());
    all_to_all(parts.view(-1), input, counts, counts);
    output.copy_(parts[0]);
    for (int rank = 1; rank < size(); ++rank) combine(output, parts[rank], how);
  }

  void exchange(std::span<const Message> messages) override {
    check_own_messages(messages, rank());
    auto sent = messages.begin();
    for (const Message& message : messages) {
      if (message.outgoing) continue;
      sent = std::find_if(sent, messages.end(), std::mem_fn(&Message::outgoing));
      message.tensor.copy_((sent++)->tensor);
    }
  }

  void pass(const Message& message) override {
    const Envelope own = Envelope::of(message), sent = announce(message, own)();
    const bool is_fault = sent.dtype == Envelope::kFault;
    const Tensor body =
        sent.bytes == own.bytes && !is_fault ? message.tensor : at::empty({sent.bytes}, at::kByte);
    // Even one that is refused, or its sender would wait.
    if (sent.bytes > 0) {
      await(begin({.tensor = body, .peer = message.peer, .outgoing = message.outgoing}));
    }
    if (is_fault) {
      throw_peer_fault(message.peer,
                       {static_cast<const char*>(body.const_data_ptr()), body.nbytes()});
    }
    sent.check(message.peer, own, rank(), message.is_strict);
  }

  // Starts to pass a message's envelope. The result waits for that, and gives the sender's.
  std::function<Envelope()> announce(const Message& message, const Envelope& own) {
    const Tensor bytes = at::empty({sizeof(Envelope)}, at::kByte);
    *static_cast<Envelope*>(bytes.mutable_data_ptr()) = own;
    return [this, bytes,
            work = begin({.tensor = bytes, .peer = message.peer, .outgoing = message.outgoing})] {
      await(work);
      return *static_cast<const Envelope*>(bytes.const_data_ptr());
    };
  }

  void abort() override {
    const std::scoped_lock lock(mutex_);
    aborted_ = true;
    for (const WorkPtr& work : posted_) work->abort();
  }

  void stop_waiting() override { abort(); }
  void shutdown() override { abort(); }
  bool is_aborted() const { return aborted_; }

 private:
  static constexpr int64_t kTextWords = 32;
  static constexpr char kFaultMark = '!';

  // A row has a rank's call as text, then the bytes that it sends and expects.
  int64_t row_width() const { return kTextWords + (int64_t{2} * size()); }

  Tensor gather_calls(std::string_view call, c10::IntArrayRef sent, c10::IntArrayRef expected) {
    const Tensor own = at::zeros({row_width()}, at::kLong);
    Tensor all = at::empty({size() * row_width()}, at::kLong);
    auto* words = own.mutable_data_ptr<int64_t>();
    call.copy(reinterpret_cast<char*>(words), (kTextWords * sizeof(int64_t)) - 1);
    std::ranges::copy(expected, std::ranges::copy(sent, words + kTextWords).out);
    all_gather(all, own);
    return all;
  }

  static void combine(Tensor total, const Tensor& part, Reduction how) {
    switch (how) {  // clang-format off
      case Reduction::kSum: total.add_(part); break;
      case Reduction::kProduct: total.mul_(part); break;
      case Reduction::kMin: at::minimum_out(total, total, part); break;
      case Reduction::kMax: at::maximum_out(total, total, part); break;
      case Reduction::kAnd: total.bitwise_and_(part); break;
      case Reduction::kOr: total.bitwise_or_(part); break;
      case Reduction::kXor: total.bitwise_xor_(part); break;
    }  // clang-format on
  }

  void check_not_aborted() const {
    if (aborted_) throw std::runtime_error(std::string(kAborted));
  }

  // A collective of Gloo's cannot be stopped, only left behind.
  void finish(const WorkPtr& work) override {
    const auto done = std::make_shared<std::promise<void>>();
    const std::future<void> end = done->get_future();
    work->getFuture()->addCallback([done](c10::ivalue::Future&) { done->set_value(); });
    abandoned_collective_ = true;
    while (end.wait_for(std::chrono::milliseconds(20)) != std::future_status::ready) {
      check_not_aborted();
    }
    abandoned_collective_ = false;
    work->wait();
  }

  WorkPtr begin(const Message& message) {
    const std::scoped_lock lock(mutex_);
    check_not_aborted();
    return *posted_.insert(post(message)).first;
  }

  void await(const WorkPtr& work) {
    const auto forget = c10::make_scope_exit([&] {
      const std::scoped_lock lock(mutex_);
      posted_.erase(work);
    });
    // Left to itself, a message would keep the timeout that the connection was made with.
    if (!work->wait(backend()->getBackendOptions()->timeout)) check_not_aborted();
  }

  std::mutex mutex_;
  std::set<WorkPtr> posted_;
  std::atomic<bool> aborted_{false};
  bool abandoned_collective_ = false;
};

// NCCL compares nothing, so Gloo does that beside it.
class Nccl final : public BackendTransport {
 public:
  // A group of one has no referee.
  Nccl(c10::intrusive_ptr<c10d::Backend> backend, c10::intrusive_ptr<c10d::Backend> referee)
      : BackendTransport(std::move(backend)),
        referee_(referee ? std::make_unique<Gloo>(std::move(referee)) : nullptr) {}

  bool is_nccl() const override { return true; }

  void agree(std::string_view call, c10::IntArrayRef sent, c10::IntArrayRef expected) override {
    if (!referee_) return check_bytes(0, sent[0], 0, expected[0]);
    checks_.emplace_back([this, call = std::string(call), sent = sent.vec(),
                          expected = expected.vec(), timeout = limit()] {
      referee_->limit_next(timeout);
      referee_->agree(call, sent, expected);
    });
  }

  Check take_check() override {
    if (checks_.empty()) return nullptr;
    return [this, checks = std::exchange(checks_, {})] {
      try {
        for (const Check& check : checks) check();
      } catch (const std::exception&) {
        if (!referee_->is_aborted()) abort();  // Its kernels would wait for ever.
        throw;
      }
    };
  }

  // NCCL has no bitwise reductions, which a waived rule or `anynpu check` lets through.
  void all_reduce(const Tensor& tensor, Reduction how) override {
    if (how < Reduction::kAnd) return BackendTransport::all_reduce(tensor, how);
    const Tensor flat = tensor.view(-1), all = tensor.new_empty({size(), tensor.numel()});
    all_gather(all, flat);
    flat.copy_(all[0]);
    for (int rank = 1; rank < size(); ++rank) {
      if (how == Reduction::kAnd) flat.bitwise_and_(all[rank]);
      if (how == Reduction::kOr) flat.bitwise_or_(all[rank]);
      if (how == Reduction::kXor) flat.bitwise_xor_(all[rank]);
    }
  }

  void reduce_scatter(const Tensor& output, const Tensor& input, Reduction how) override {
    if (output.numel() == 0) return;
    Tensor to = output, from = input;
    auto opts = options<c10d::ReduceScatterOptions>();
    opts.reduceOp = to_c10d(how);
    finish(backend()->_reduce_scatter_base(to, from, opts));
  }

  void exchange(std::span<const Message> messages) override {
    check_own_messages(messages, rank());
    for (const Message& message : messages) compare(message);
    backend()->startCoalescing();
    for (const Message& message : messages) post(message);
    finish(backend()->endCoalescing());
  }

  void pass(const Message& message) override {
    compare(message);
    finish(post(message));
  }

  void set_timeout(std::chrono::milliseconds timeout) override {
    BackendTransport::set_timeout(timeout);
    if (referee_) referee_->set_timeout(timeout);
  }

  void abort() override {
    stop_waiting();
    backend()->abort();
  }

  void stop_waiting() override {
    if (referee_) referee_->abort();
  }

  void shutdown() override {
    stop_waiting();
    backend()->shutdown();
  }

 private:
  // Envelopes start at once, so that they keep the order of their messages across lanes.
  void compare(const Message& message) {
    if (message.peer == rank()) return;
    const Envelope own = Envelope::of(message);
    checks_.emplace_back(
        [sent = referee_->announce(message, own), own, from = message.peer, to = rank(),
         is_strict = message.is_strict] { sent().check(from, own, to, is_strict); });
  }

  void finish(const WorkPtr& work) override {
    if (work) work->wait();  // Only the stream waits.
  }

  std::unique_ptr<Gloo> referee_;
  std::vector<Check> checks_;
};

}  // namespace

std::shared_ptr<Transport> make_transport(c10::intrusive_ptr<c10d::Backend> gloo,
                                          c10::intrusive_ptr<c10d::Backend> nccl) {
  if (nccl) return std::make_shared<Nccl>(std::move(nccl), std::move(gloo));
  return std::make_shared<Gloo>(std::move(gloo));
}

}  // namespace anynpu::hccl
