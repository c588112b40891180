#include "acl/core/executor.h"
#include "acl/core/handles.h"

using namespace anynpu::acl;

namespace {

aclnnStatus set_address(std::string_view function, Role role, const aclOpExecutor* executor,
                        size_t index, const aclTensor* tensor, void* address) {
  return guard(function, kParamInvalid, [&] {
    find<Executor>("executor", executor)->set_address(role, index, tensor, address);
  });
}

}  // namespace

aclnnStatus aclSetAclOpExecutorRepeatable(aclOpExecutor* executor) {
  return guard(__func__, kParamInvalid, [&] {
    if (executor == nullptr) {
      throw StatusError(ACLNN_ERR_INNER_NULLPTR, "executor must not be null");
    }
    find<Executor>("executor", executor)->make_repeatable();
  });
}

aclnnStatus aclDestroyAclOpExecutor(aclOpExecutor* executor) {
  if (executor == nullptr) return ACLNN_SUCCESS;
  return guard(__func__, kParamInvalid, [&] { take<Executor>("executor", executor); });
}

aclnnStatus aclSetInputTensorAddr(aclOpExecutor* executor, size_t index, aclTensor* tensor,
                                  void* addr) {
  return set_address(__func__, Role::kInput, executor, index, tensor, addr);
}

aclnnStatus aclSetOutputTensorAddr(aclOpExecutor* executor, size_t index, aclTensor* tensor,
                                   void* addr) {
  return set_address(__func__, Role::kOutput, executor, index, tensor, addr);
}
