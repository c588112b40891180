#pragma once

#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>

#include "ops/core/kernel.h"
#include "ops/core/tensor.h"
#include "runtime/error.h"
#include "runtime/export.h"
#include "runtime/rules.h"
#include "runtime/stream.h"

namespace anynpu::ops {

inline constexpr std::initializer_list<DType> kFloats = {DType::kFloat32, DType::kFloat16,
                                                         DType::kBFloat16};

// An ErrorCode::kValue about a rank or a shape, for which some of the C API has its own status.
class ANYNPU_API ShapeError : public Error {
 public:
  explicit ShapeError(const std::string& message)
      : Error(ErrorDomain::kOps, ErrorCode::kValue, message) {}
};

// One call of an operator, as the operator sees it.
//
// An operator is one function, `void name(Call&, const Tensor& inputs..., attributes...,
// Tensor& outputs...)`, that checks its arguments, declares its outputs and launches kernels. It
// never reads tensor data and never waits. Each front end derives from Call: PyTorch's allocates
// the outputs, and the C API's verifies the caller's. The C API runs the function twice, first
// without a stream to learn the scratch size, so the same arguments must lead to the same requests.
class ANYNPU_API Call {
 public:
  // `name` is the operator as the user knows it, in static storage. A null stream only plans.
  Call(std::string_view name, Stream* stream) : name_(name), stream_(stream) {}
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;
  virtual ~Call() = default;

  std::string_view name() const { return name_; }

  // Each check throws an Error that starts with the operator's name.
  template <class... Parts>
  [[noreturn, gnu::cold, gnu::noinline]] void fail(ErrorCode code, const Parts&... parts) const {
    throw Error(ErrorDomain::kOps, code, concat(name_, ": ", parts...));
  }
  // ErrorCode::kValue. The parts give the rule and the value seen.
  template <class... Parts>
  void check(bool holds, const Parts&... parts) const {
    if (!holds) fail(ErrorCode::kValue, parts...);
  }
  // ErrorCode::kPointer if absent, kType if of another dtype.
  void check_dtype(std::string_view argument, const Tensor& tensor,
                   std::initializer_list<DType> allowed) const;
  // Likewise for weights that must be float32 or have the dtype of the `values` that they scale.
  void check_weights(std::string_view argument, const Tensor& weights, const Tensor& values) const;
  // ErrorCode::kPointer if absent, a ShapeError otherwise.
  void check_rank(std::string_view argument, const Tensor& tensor, int rank) const;
  void check_shape(std::string_view argument, const Tensor& tensor, const Shape& shape) const;

  // For arguments that have a meaning, which we compute, but that Ascend does not take.
  template <class... Parts>
  void limit(const Rule& rule, bool holds, const Parts&... parts) const {
    if (!holds) refuse(rule, concat(name_, ": ", parts...));
  }

  // Declares an output that the operator writes in full, and fills in `tensor`. An output that is
  // never declared stays as the caller left it.
  virtual void output(std::string_view argument, Tensor& tensor, DType dtype,
                      const Shape& shape) = 0;

  // Uninitialised device memory, aligned to 64 bytes, that lasts until the call's kernels are done.
  template <class T>
  T* scratch(int64_t count) {
    return static_cast<T*>(scratch_bytes(count * static_cast<int64_t>(sizeof(T))));
  }

  template <Kernel K>
  void launch(const K& kernel) {
    if (stream_ != nullptr) launch_kernel(kernel, name_, *stream_);
  }

 protected:
  virtual void* scratch_bytes(int64_t bytes) = 0;

 private:
  std::string_view name_;
  Stream* stream_;
};

}  // namespace anynpu::ops
