#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "acl/core/executor.h"
#include "ops/core/call.h"

namespace anynpu::acl {

enum class Pass : uint8_t {
  kPlan,    // The first phase, when addresses may still be missing.
  kCheck,   // The same with all addresses, so that nothing is refused after the first launch.
  kLaunch,  // Only this one has a stream and a workspace.
};

// One pass over an operator. Kernels see only contiguous tensors that do not alias what they write,
// so any other tensor is staged: it goes through a copy in the workspace.
class ExecutorCall final : public ops::Call {
 public:
  ExecutorCall(const Operator& op, std::span<Argument> arguments, Pass pass,
               Stream* stream = nullptr, void* workspace = nullptr);

  // Returns the size of workspace that it takes.
  uint64_t run();

  void output(ops::Tensor& tensor, ops::DType dtype, const ops::Shape& shape) override;

 private:
  void* scratch_bytes(int64_t bytes) override;

  void arrive(Operand& operand);
  // Checks the view and the address, and sets the extent.
  void locate(Operand& operand) const;
  bool overlaps_another(const Operand& output) const;
  void give_memory(Operand& operand, bool stage);

  const Operator& op_;
  std::span<Argument> arguments_;
  Pass pass_;
  Stream* stream_;
  std::byte* workspace_;
  int64_t used_ = 0;
  std::vector<Operand*> operands_;
  std::vector<std::shared_ptr<void>> sanitized_blocks_;
};

}  // namespace anynpu::acl
