#pragma once

#include <ATen/core/stack.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <optional>
#include <span>
#include <string_view>
#include <type_traits>
#include <vector>

#include "torch/npu_ops/core/arguments.h"
#include "torch/npu_ops/core/torch_call.h"

namespace anynpu::backend {

struct Binding;

// A kernel's output() fills it. Or else declare it with Op::result(), and assign it a tensor, which
// is cast and reshaped to what was declared. Left alone, it is None.
struct Output : Arg {
  Output& operator=(at::Tensor tensor) {
    value = std::move(tensor);
    return *this;
  }
};

// What an operator's function may take, besides `const ops::Tensor&`, `ops::Tensor&`, Size, Sizes,
// int64_t, double, bool, at::Scalar, std::string_view and `Size&`. None stands for the schema's
// default, or else for zero, unless the parameter is optional.
using In = const Arg&;
using InList = const std::vector<Arg>&;
using Out = Output&;
using OutList = std::vector<Output>&;
using Ints = std::span<const int64_t>;
using MaybeInt = std::optional<int64_t>;
using MaybeText = std::optional<std::string_view>;
using Tensors = std::vector<Tensor>;
using ops::DTypes;
using ops::kFloats;
using ops::kHalves;
using ops::kIndices;

// One call of an operator from PyTorch. Before the operator's function sees the tensors, they are
// known to be dense and on one device, none is a lazy view, and none overlaps one that is written.
// Autocast is off, since the operator chooses its own precision.
class ANYNPU_API Op final : public TorchCall {
 public:
  // Replaces the arguments on the stack with the results.
  static void run(const Binding& binding, bool traces, torch::jit::Stack& stack);

  const Arguments& arguments() const { return arguments_; }
  // For operators with too many arguments to take as parameters.
  Arg tensor(std::string_view argument) { return describe(argument, arguments_.tensor(argument)); }
  std::vector<Arg> tensors(std::string_view argument);
  Sizes sizes(std::string_view argument) { return sizes_in(arguments_[argument]); }
  Ints integers(std::string_view argument) { return fixed(sizes(argument)); }

  // In a trace, a number that only the run will know. `like` is one of the call's tensors.
  Size unknown(const Arg& like, bool is_size);
  // Only Python can make such a number.
  static void set_source_of_unknowns(c10::SymInt (*source)(const Tensor& like, bool is_size));

  using Call::no_effect;
  void no_effect(std::string_view argument, std::string_view when) const {
    no_effect(argument, arguments_.given(argument), when);
  }
  // The dtype that an `int` argument names, or `fallback` for None.
  DType check_dtype_named(std::string_view argument, MaybeInt number, DType fallback,
                          DTypes allowed) const;

  // Declares a result that ATen's operators will compute. One without elements needs no value.
  static void result(Out out, DType dtype, const Shape& shape) {
    out.dtype = dtype;
    out.shape = shape;
  }
  // For a result that upstream allocates even where the operator does not write it.
  static void or_empty(Out out, DType dtype) {
    if (!out.present()) result(out, dtype, {0});
  }

  // As strided(), for a kernel that writes an argument, or a view of one.
  ops::Strided in_place(const Arg& tensor, int64_t dense_axes);
  // Copies back what in_place() had to stage. The end of the call does so too.
  void write_back();

  // The function's next parameter.
  template <class T>
  decltype(auto) next() {
    return take(std::type_identity<T>());
  }

 private:
  template <class T>
  using Tag = std::type_identity<T>;
  struct Replaced {
    Tensor original;
    Tensor used;
  };

  Op(const Binding& binding, std::span<c10::IValue> values, Stream* stream, bool traces);

  void prepare();
  void separate_from_writes();
  Tensor finish(const Output& result, std::span<const c10::IValue> earlier) const;
  Size size_in(const c10::IValue& value);
  Sizes sizes_in(const c10::IValue& list);
  Ints fixed(Sizes latest);

  const c10::IValue& next_value();
  const c10::IValue& next_or_default();
  Arg take(Tag<In>);
  ops::Tensor take(Tag<const ops::Tensor&>) { return dense(take(Tag<In>())); }
  std::vector<Arg> take(Tag<InList>);
  int64_t take(Tag<int64_t>) { return take(Tag<Size>()); }
  MaybeInt take(Tag<MaybeInt>);
  Size take(Tag<Size>) { return size_in(next_or_default()); }
  Sizes take(Tag<Sizes>) { return sizes_in(next_value()); }
  Ints take(Tag<Ints>) { return fixed(take(Tag<Sizes>())); }
  double take(Tag<double>) { return next_value().toDouble(); }
  bool take(Tag<bool>);
  at::Scalar take(Tag<const at::Scalar&>) { return next_value().toScalar(); }
  std::string_view take(Tag<std::string_view>) { return next_or_default().toStringView(); }
  MaybeText take(Tag<MaybeText>);
  Output& take(Tag<Out>) { return results_[next_result_++]; }
  Output& take(Tag<ops::Tensor&>) { return take(Tag<Out>()); }
  std::vector<Output>& take(Tag<OutList>) { return result_list_; }
  Size& take(Tag<Size&>) { return numbers_[next_number_++]; }

  const Binding& binding_;
  std::span<c10::IValue> values_;
  Arguments arguments_;
  size_t next_parameter_ = 0;
  size_t next_result_ = 0;
  size_t next_number_ = 0;
  c10::SmallVector<Output, 4> results_;
  std::vector<Output> result_list_;
  c10::SmallVector<Size, 3> numbers_;
  c10::SmallVector<std::vector<Size>, 2> lists_;
  c10::SmallVector<Replaced, 2> written_;
  c10::SmallVector<Replaced, 2> staged_;
  c10::impl::ExcludeDispatchKeyGuard excluded_;
};

}  // namespace anynpu::backend
