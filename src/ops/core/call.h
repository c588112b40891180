#pragma once

#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

#include "ops/core/kernel.h"
#include "ops/core/tensor.h"
#include "runtime/error.h"
#include "runtime/export.h"
#include "runtime/rules.h"
#include "runtime/status.h"
#include "runtime/stream.h"

namespace anynpu::ops {

// Alternatives. In a local variable, write them out: a copy of the list would dangle.
using DTypes = std::initializer_list<DType>;
using Shapes = std::initializer_list<Shape>;

inline constexpr DTypes kFloats = {DType::kFloat32, DType::kFloat16, DType::kBFloat16};
inline constexpr DTypes kHalves = {DType::kFloat16, DType::kBFloat16};
inline constexpr DTypes kIndices = {DType::kInt32, DType::kInt64};

// An ErrorCode::kValue about a rank or a shape, for which some of the C API has its own status.
class ANYNPU_API ShapeError : public Error {
 public:
  explicit ShapeError(const std::string& message)
      : Error(ErrorDomain::kOps, ErrorCode::kValue, message) {}
};

// One call of an operator, as the operator sees it.
//
// An operator is one function, `void name(Call&, inputs..., attributes..., Tensor& outputs...)`.
// Its first part is the plan: it checks the arguments and declares the outputs, over sizes that may
// be symbolic. It then returns if the call only traces(), and otherwise launches kernels. It never
// reads tensor data and never waits. Each front end derives from Call: PyTorch's allocates the
// outputs, and the C API's verifies the caller's. The C API runs the function twice, first without
// a stream to learn the scratch size, so the same arguments must lead to the same requests.
class ANYNPU_API Call {
 public:
  // `name` is the operator as the user knows it, in static storage. A null stream launches nothing.
  Call(std::string_view name, Stream* stream, bool traces = false)
      : name_(name), stream_(stream), traces_(traces) {}
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;
  virtual ~Call() = default;

  std::string_view name() const { return name_; }
  bool traces() const { return traces_; }

  // Each check throws an Error that starts with the operator's name. One that only data can decide
  // passes in a trace, and is made when the call runs.
  template <class... Parts>
  [[noreturn]] void fail(ErrorCode code, const Parts&... parts) const {
    raise(code, {parts...});
  }
  // ErrorCode::kValue. The parts give the rule and the value seen.
  template <class... Parts>
  void check(bool holds, const Parts&... parts) const {
    if (fails(holds)) raise(ErrorCode::kValue, {parts...});
  }
  // It is present (ErrorCode::kPointer), with one of these dtypes (kType) and, if any are named,
  // shapes (ShapeError).
  void check_tensor(const Tensor& tensor, DTypes dtypes, Shapes shapes = {}) const;
  void check_optional(const Tensor& tensor, DTypes dtypes, Shapes shapes = {}) const {
    if (tensor.present()) check_tensor(tensor, dtypes, shapes);
  }
  void check_shape(const Tensor& tensor, const Shape& shape) const;
  void check_rank(const Tensor& tensor, int least, int most) const;
  void check_rank(const Tensor& tensor, int rank) const { check_rank(tensor, rank, rank); }
  void check_dtype(std::string_view what, DType dtype, DTypes allowed) const;
  // Both bounds are allowed.
  void check_between(std::string_view what, Size value, Size low, Size high) const;
  // Returns the place of `text` among the choices.
  int check_choice(std::string_view what, std::string_view text,
                   std::initializer_list<std::string_view> choices) const;

  // For what Ascend computes and we do not. `when` completes "<argument> is not supported".
  void unsupported(std::string_view argument, bool used, std::string_view when = {}) const;
  // For arguments that have a meaning, which we compute, but that Ascend does not take.
  template <class... Parts>
  void limit(const Rule& rule, bool holds, const Parts&... parts) const {
    if (stream_ == nullptr) note(rule);
    if (fails(holds)) exceed(rule, {parts...});
  }
  // For an argument that Ascend would silently ignore. `when` completes "<argument> has no effect".
  void no_effect(std::string_view argument, bool given, std::string_view when) const;
  void check_chip(Families chips) const;

  // For a kernel to tell of bad data. `rule` is a literal, which may hold {value} and {bound}.
  Reporter reporter(std::string_view rule) const {
    return stream_ != nullptr ? make_reporter(*stream_, name_, rule) : Reporter();
  }

  // Declares an output that the operator writes in full, and fills in `tensor`. An output that is
  // never declared stays as the caller left it.
  virtual void output(Tensor& tensor, DType dtype, const Shape& shape) = 0;

  // Uninitialised device memory, aligned to 64 bytes, that lasts until the call's kernels are done.
  template <class T>
  T* scratch(int64_t count) {
    return static_cast<T*>(scratch_bytes(count * static_cast<int64_t>(sizeof(T))));
  }

  template <Kernel K>
  void launch(const K& kernel) {
    if (stream_ != nullptr) launch_kernel(kernel, name_, *stream_);
  }

  // While this is set, the thread's traces add to it each limit that they consult.
  static void collect_limits(std::vector<const Rule*>* limits);

 protected:
  virtual void* scratch_bytes(int64_t bytes) = 0;

 private:
  bool fails(bool holds) const { return (!holds || traces_) && decided() && !holds; }
  // Whether all comparisons since the last check had an answer.
  static bool decided();
  static void note(const Rule& rule);
  [[noreturn, gnu::cold]] void raise(ErrorCode code, Message message) const;
  [[gnu::cold]] void exceed(const Rule& rule, Message message) const;

  std::string_view name_;
  Stream* stream_;
  bool traces_;
};

}  // namespace anynpu::ops
