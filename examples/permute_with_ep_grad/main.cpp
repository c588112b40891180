// The backward pass of token permutation, on one rank of an expert-parallel layer.
//
// Three tokens chose two experts each, which makes six rows in expert order. This rank holds rows
// 1 to 4, and adds the gradients of those rows back to their tokens.

#include <acl/acl.h>
#include <aclnnop/aclnn_moe_token_permute_with_ep_grad.h>

#include <cstdio>
#include <cstdlib>
#include <vector>

namespace {

void check(int status) {
  if (status == ACL_SUCCESS) return;
  std::fprintf(stderr, "error %d: %s\n", status, aclGetRecentErrMsg());
  std::exit(EXIT_FAILURE);
}

// Device memory, and the aclTensor that describes it.
template <class T>
class DeviceTensor {
 public:
  DeviceTensor(aclDataType type, const std::vector<int64_t>& shape, const std::vector<T>& values)
      : bytes_(values.size() * sizeof(T)) {
    check(aclrtMalloc(&data_, bytes_, ACL_MEM_MALLOC_HUGE_FIRST));
    check(aclrtMemcpy(data_, bytes_, values.data(), bytes_, ACL_MEMCPY_HOST_TO_DEVICE));
    tensor_ = aclCreateTensor(shape.data(), shape.size(), type, /*stride=*/nullptr, /*offset=*/0,
                              ACL_FORMAT_ND, shape.data(), shape.size(), data_);
  }
  DeviceTensor(const DeviceTensor&) = delete;
  DeviceTensor& operator=(const DeviceTensor&) = delete;
  ~DeviceTensor() {
    check(aclDestroyTensor(tensor_));
    check(aclrtFree(data_));
  }

  aclTensor* get() const { return tensor_; }

  std::vector<T> read() const {
    std::vector<T> values(bytes_ / sizeof(T));
    check(aclrtMemcpy(values.data(), bytes_, data_, bytes_, ACL_MEMCPY_DEVICE_TO_HOST));
    return values;
  }

 private:
  size_t bytes_;
  void* data_ = nullptr;
  aclTensor* tensor_ = nullptr;
};

void print(const char* name, const std::vector<float>& values) {
  std::printf("%s:", name);
  for (const float value : values) std::printf(" %g", value);
  std::printf("\n");
}

void run(aclrtStream stream) {
  const int64_t topk = 2;
  const std::vector<int64_t> rows_held = {1, 5};
  aclIntArray* range = aclCreateIntArray(rows_held.data(), rows_held.size());

  // Token t's choice j went to row sorted_indices[t * topk + j].
  const DeviceTensor<int32_t> sorted_indices(ACL_INT32, {6}, {2, 0, 4, 1, 5, 3});
  const DeviceTensor<float> rows_grad(ACL_FLOAT, {4, 2}, {1, 2, 10, 20, 100, 200, 1000, 2000});
  const DeviceTensor<float> row_probs_grad(ACL_FLOAT, {4}, {0.1F, 0.2F, 0.3F, 0.4F});
  const DeviceTensor<float> tokens_grad(ACL_FLOAT, {3, 2}, std::vector<float>(6));
  const DeviceTensor<float> probs_grad(ACL_FLOAT, {3, topk}, std::vector<float>(6));

  // The first phase checks the arguments, and the second queues the work.
  uint64_t workspace_size = 0;
  aclOpExecutor* executor = nullptr;
  check(aclnnMoeTokenPermuteWithEpGradGetWorkspaceSize(
      rows_grad.get(), sorted_indices.get(), row_probs_grad.get(), topk, range,
      /*paddedMode=*/false, tokens_grad.get(), probs_grad.get(), &workspace_size, &executor));
  void* workspace = nullptr;
  if (workspace_size > 0) check(aclrtMalloc(&workspace, workspace_size, ACL_MEM_MALLOC_HUGE_FIRST));
  check(aclnnMoeTokenPermuteWithEpGrad(workspace, workspace_size, executor, stream));
  check(aclrtSynchronizeStream(stream));

  print("tokens_grad", tokens_grad.read());
  print("probs_grad", probs_grad.read());

  if (workspace != nullptr) check(aclrtFree(workspace));
  check(aclDestroyIntArray(range));
}

}  // namespace

int main() {
  aclrtStream stream = nullptr;
  check(aclInit(nullptr));
  check(aclrtSetDevice(0));
  check(aclrtCreateStream(&stream));
  run(stream);
  check(aclrtDestroyStream(stream));
  check(aclrtResetDevice(0));
  check(aclFinalize());
}
