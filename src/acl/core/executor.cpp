#include "acl/core/executor.h"

#include "acl/core/allocations.h"
#include "acl/core/contexts.h"
#include "acl/core/executor_call.h"
#include "acl/core/handles.h"

namespace anynpu::acl {

Operand::Operand(std::string_view parameter, Role purpose, const aclTensor* descriptor)
    : name(parameter), role(purpose), handle(descriptor) {
  if (handle == nullptr) return;
  const auto object = find<TensorObject>(name, handle);
  view = object->view;
  address = object->address;
}

Executor::Executor(const Operator& op, std::vector<Argument> arguments)
    : op_(op),
      arguments_(std::move(arguments)),
      workspace_bytes_(ExecutorCall(op_, arguments_, Pass::kPlan).run()) {}

void Executor::make_repeatable() {
  const std::scoped_lock lock(mutex_);
  repeatable_ = true;
}

void Executor::set_address(Role role, size_t index, const aclTensor* tensor, void* address) {
  const auto object = find<TensorObject>("tensor", tensor);
  const std::scoped_lock lock(mutex_);
  if (!repeatable_) {
    fail(ErrorCode::kParam, "the executor must be repeatable: call aclSetAclOpExecutorRepeatable");
  }
  // The tensor says which operand is meant, so `index` may count the null ones or leave them out.
  size_t among_all = 0;
  size_t among_present = 0;
  for (Argument& argument : arguments_) {
    auto* operand = std::get_if<Operand>(&argument);
    if (operand == nullptr || operand->role != role) continue;
    if (operand->handle == tensor && (index == among_all || index == among_present)) {
      object->address = operand->address = address;
      return;
    }
    ++among_all;
    among_present += operand->view ? 1 : 0;
  }
  fail(ErrorCode::kParam, "tensor is not ", role == Role::kInput ? "input " : "output ", index,
       " of this call of ", op_.name);
}

void Executor::run(std::string_view name, const aclOpExecutor* handle, void* workspace,
                   uint64_t workspace_bytes, aclrtStream stream) {
  const auto executor = find<Executor>("executor", handle);
  const std::scoped_lock lock(executor->mutex_);
  const Operator& op = executor->op_;
  if (op.name != name) fail(ErrorCode::kParam, "the executor was made for ", op.name);

  const uint64_t needed = ExecutorCall(op, executor->arguments_, Pass::kCheck).run();
  if (workspace_bytes < needed) {
    fail(ErrorCode::kParam, "workspaceSize must be at least ", needed, ", got ", workspace_bytes,
         needed > executor->workspace_bytes_ ? ": a new address made an output overlap" : "");
  }
  if (needed > 0) {
    check_bounds("workspace", not_null("workspace", workspace), 0, static_cast<int64_t>(needed));
  }
  const std::shared_ptr<Stream> target = stream_of(stream);

  if (!executor->repeatable_) take<Executor>("executor", handle);
  ExecutorCall(op, executor->arguments_, Pass::kLaunch, target.get(), workspace).run();
}

}  // namespace anynpu::acl
