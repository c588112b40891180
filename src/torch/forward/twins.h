#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/SmallVector.h>

#include <string_view>

namespace anynpu::backend {

// Refuses what no kernel on the chip can take: a rank above 8, or a storage that is too small for
// the tensor, as a freed one is.
void check_readable(std::string_view op, const at::Tensor& tensor);
// Whether that has nothing to say.
bool is_readable(const c10::TensorImpl& tensor);

// A tensor like `like` (shape, dtype, conjugate and negative bits) over another device's storage.
at::Tensor view_over(c10::Storage storage, const at::Tensor& like);

// The tensors of one call, on their way to the engine and back. The caller's tensors are never
// relabelled: other threads may be using them.
class Twins {
 public:
  // Without `keep_requires_grad`, no alias has that flag.
  Twins(std::string_view op, int device, bool keep_requires_grad = true)
      : op_(op), device_(device), keep_requires_grad_(keep_requires_grad) {}
  Twins(const Twins&) = delete;
  Twins& operator=(const Twins&) = delete;
  ~Twins();

  void reserve(size_t tensors) { pairs_.reserve(tensors); }

  // An engine tensor over the same bytes. The same argument gives the same alias, as kernels
  // compare their arguments.
  at::Tensor alias(at::Tensor tensor, bool written = false);

  // The npu tensor for a kernel's result: an argument, a view of one, or a new tensor. A CPU
  // result of a CUDA kernel stays as it is.
  at::Tensor adopt(const at::Tensor& result);
  // The same, but it may reuse the tensor.
  at::Tensor adopt_result(at::Tensor result);

  // Gives the written arguments the geometry that the kernel gave their aliases.
  void write_back();

 private:
  struct Pair {
    at::Tensor npu;
    at::Tensor alias;
    bool written;
  };

  at::Tensor make_alias(const at::Tensor& tensor);
  c10::Storage npu_storage_for(const at::Tensor& result);
  void write_back_dense(const Pair& pair);

  std::string_view op_;
  int device_;
  bool keep_requires_grad_;
  c10::SmallVector<Pair, 8> pairs_;
  c10::SmallVector<c10::Storage, 2> shared_results_;  // Storages that later results may view.
};

}  // namespace anynpu::backend
