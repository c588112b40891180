#pragma once

#include <ATen/core/Tensor.h>

#include <utility>

// Making a tensor costs about as much as a small kernel. So each thread reuses a few engine tensors
// to stand in for its arguments, and a kernel's fresh result becomes the npu tensor itself.
namespace anynpu::backend {

// The keys that change what a tensor's bytes mean.
inline constexpr c10::DispatchKeySet kLazyKeys({c10::DispatchKey::Conjugate,
                                                c10::DispatchKey::Negative,
                                                c10::DispatchKey::ZeroTensor});

// Like view_over(twin, tensor). It is the caller's alone.
at::Tensor borrow_alias(const c10::Storage& twin, const at::Tensor& tensor);

// Keeps the alias for this thread's next call, unless it is still in use. Takes any tensor.
void return_alias(at::Tensor alias) noexcept;

// A borrowed alias, for as long as this lives. A CPU tensor stands for itself.
class Lent {
 public:
  Lent(const c10::Storage& twin, const at::Tensor& tensor) : alias_(borrow_alias(twin, tensor)) {}
  explicit Lent(at::Tensor on_cpu) : alias_(std::move(on_cpu)) {}
  Lent(const Lent&) = delete;
  Lent& operator=(const Lent&) = delete;
  ~Lent() { return_alias(std::move(alias_)); }

  operator at::Tensor&() { return alias_; }  // NOLINT(google-explicit-constructor)

 private:
  at::Tensor alias_;
};

// Whether nothing else can see this dense result of a kernel, or its bytes.
bool is_fresh(const at::Tensor& result);

// Moves such a result to the npu device, in place.
void relabel(const at::Tensor& fresh, int device);

}  // namespace anynpu::backend
