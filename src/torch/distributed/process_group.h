#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <map>
#include <memory>
#include <string>
#include <variant>

#include "runtime/export.h"
#include "torch/distributed/communicator.h"

namespace anynpu::hccl {

// Takes a ProcessGroupGloo, and a ProcessGroupNCCL if that is to carry the bytes. Python makes
// those, since PyTorch does not ship Gloo's headers and NCCL's need CUDA's.
ANYNPU_API std::shared_ptr<Transport> make_transport(c10::intrusive_ptr<c10d::Backend> gloo,
                                                     c10::intrusive_ptr<c10d::Backend> nccl);

struct ANYNPU_API GroupOptions final : c10d::Backend::Options {
  GroupOptions() : Options("hccl") {}

  std::chrono::milliseconds op_timeout{0};  // None if 0.
  bool is_high_priority_stream = false;
  std::string group_id;
  std::map<std::string, std::variant<int64_t, std::string>> hccl_config;
};

class Work;
using WorkPtr = c10::intrusive_ptr<c10d::Work>;

// What torch.distributed calls for tensors on the npu device.
class ANYNPU_API ProcessGroup final : public c10d::Backend {
 public:
  ProcessGroup(const std::shared_ptr<Transport>& transport, c10::intrusive_ptr<c10d::Store> store,
               c10::intrusive_ptr<GroupOptions> options);
  ~ProcessGroup() override;

  Communicator& communicator() const { return *group_; }
  c10::intrusive_ptr<c10d::Store> store() const { return store_; }
  c10::intrusive_ptr<GroupOptions> options() const { return options_; }

  // NOLINTNEXTLINE(readability-const-return-type): as in the base class.
  const std::string getBackendName() const override { return "hccl"; }
  c10::intrusive_ptr<Options> getBackendOptions() override { return options_; }

  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& opts) override;
  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& opts) override;
  WorkPtr allreduce_coalesced(Tensors& tensors,
                              const c10d::AllreduceCoalescedOptions& opts) override;
  WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& opts) override;
  WorkPtr allgather(std::vector<Tensors>& outputs, Tensors& inputs,
                    const c10d::AllgatherOptions& opts) override;
  WorkPtr allgather_coalesced(std::vector<Tensors>& outputs, Tensors& inputs,
                              const c10d::AllgatherOptions& opts) override;
  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input,
                          const c10d::AllgatherOptions& opts) override;
  WorkPtr allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::AllgatherOptions& opts) override;
  WorkPtr gather(std::vector<Tensors>& outputs, Tensors& inputs,
                 const c10d::GatherOptions& opts) override;
  WorkPtr scatter(Tensors& outputs, std::vector<Tensors>& inputs,
                  const c10d::ScatterOptions& opts) override;
  WorkPtr reduce_scatter(Tensors& outputs, std::vector<Tensors>& inputs,
                         const c10d::ReduceScatterOptions& opts) override;
  WorkPtr _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                               const c10d::ReduceScatterOptions& opts) override;
  WorkPtr reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::ReduceScatterOptions& opts) override;
  WorkPtr alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<int64_t>& output_splits,
                        std::vector<int64_t>& input_splits,
                        const c10d::AllToAllOptions& opts) override;
  WorkPtr alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& opts) override;
  WorkPtr barrier(const c10d::BarrierOptions& opts) override;
  WorkPtr send(Tensors& tensors, int peer, int tag) override;
  WorkPtr recv(Tensors& tensors, int peer, int tag) override;
  WorkPtr recvAnysource(Tensors& tensors, int tag) override;

  bool supportsCoalescing() const override;
  void startCoalescing() override;
  WorkPtr endCoalescing() override;

  void setSequenceNumberForGroup() override;
  uint64_t getSequenceNumberForGroup() override;
  c10d::ErrorType getError() override;
  void setTimeout(std::chrono::milliseconds timeout) override;
  void abort() override;
  void shutdown() override;

 private:
  c10::intrusive_ptr<Work> work(c10d::OpType type);
  WorkPtr work(c10d::OpType type, const Tensors& results, Pending pending);
  WorkPtr post(const Tensors& tensors, int peer, int tag, bool outgoing);
  int barrier_device(const c10d::BarrierOptions& opts) const;

  c10::intrusive_ptr<c10d::Store> store_;
  c10::intrusive_ptr<GroupOptions> options_;
  std::shared_ptr<Communicator> group_;
  c10::intrusive_ptr<Work> batch_;  // Only while coalescing.
  std::vector<Message> batched_;
};

}  // namespace anynpu::hccl
