#pragma once

#include <ATen/core/Tensor.h>

#include <chrono>
#include <cstdint>
#include <functional>
#include <span>
#include <stdexcept>
#include <string_view>

#include "runtime/stream.h"

namespace anynpu::hccl {

enum class Reduction : uint8_t { kSum, kProduct, kMin, kMax, kAnd, kOr, kXor };

struct Message {
  at::Tensor tensor;
  int peer;
  bool outgoing;
  int tag = 0;
  c10::ScalarType dtype = at::kByte;  // As the caller has it.
  bool is_strict = true;              // Whether the peer's tag and dtype must be these.
};

inline constexpr std::string_view kAborted = "the group was aborted";

// A peer's earlier work has failed, so it has nothing valid to give. The ranks are still in step.
struct PeerFault : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Waits for the peers, and throws if their calls differ from this rank's.
using Check = std::function<void()>;

// The few exchanges that all collectives are made of, carried out by Gloo or NCCL. Tensors are flat
// and contiguous, and reductions get only dtypes that both libraries have.
//
// Gloo takes CPU tensors and returns when it is done. NCCL takes CUDA tensors and launches on the
// current stream. Collectives come from one thread at a time; messages may come from others.
class Transport {
 public:
  Transport(int rank, int size) : rank_(rank), size_(size) {}
  Transport(const Transport&) = delete;
  Transport& operator=(const Transport&) = delete;
  virtual ~Transport() = default;

  int rank() const { return rank_; }
  int size() const { return size_; }
  virtual bool is_nccl() const = 0;

  // Throws on every rank unless all make the same call, and each expects the bytes that its peers
  // send. The libraries would otherwise abort the process, hang or mix calls up.
  virtual void agree(std::string_view call, c10::IntArrayRef sent, c10::IntArrayRef expected) = 0;

  // NCCL must not wait as it launches, so it puts off that and the comparison of messages until
  // this is called. Null if there is nothing to check.
  virtual Check take_check() { return nullptr; }

  // In place of a collective, or of a message to `peer`: has the others throw a PeerFault. Only
  // Gloo can, since NCCL launches before the work that it follows is done.
  virtual void pass_fault(std::string_view /*why*/, std::optional<int> /*peer*/) {}

  virtual void broadcast(const at::Tensor& tensor, int root) = 0;
  virtual void all_reduce(const at::Tensor& tensor, Reduction how) = 0;
  // May spoil the tensor on the other ranks.
  virtual void reduce(const at::Tensor& tensor, Reduction how, int root) = 0;
  virtual void all_gather(const at::Tensor& output, const at::Tensor& input) = 0;
  virtual void reduce_scatter(const at::Tensor& output, const at::Tensor& input, Reduction how) = 0;
  virtual void all_to_all(const at::Tensor& output, const at::Tensor& input,
                          c10::IntArrayRef output_counts, c10::IntArrayRef input_counts) = 0;

  // Messages are bytes, and those between two ranks match in order.
  virtual void pass(const Message& message) = 0;
  // Passes them all at once. Gloo needs this, and can do it, only for a rank's messages to itself.
  virtual void exchange(std::span<const Message> messages) = 0;

  // The limit of the next collective, if it has its own.
  virtual void limit_next(Timeout timeout) = 0;
  virtual void set_timeout(std::chrono::milliseconds timeout) = 0;

  // Makes the calls that are waiting, and all later ones, fail.
  virtual void abort() = 0;
  // The same, but only for what waits on the host.
  virtual void stop_waiting() = 0;
  virtual void shutdown() = 0;

 private:
  int rank_;
  int size_;
};

}  // namespace anynpu::hccl
