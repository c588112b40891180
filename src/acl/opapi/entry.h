#pragma once

#include <array>
#include <cstddef>
#include <tuple>
#include <type_traits>
#include <utility>

#include "acl/core/executor.h"
#include "acl/core/handles.h"

// Defines the two C functions of an operator, which its public header must have declared.
//
// `function` is the operator in anynpu::ops, `statuses` one of the sets in status.h, and the rest
// are the names of the parameters. Their C types come from the declaration, and which tensors are
// outputs from the signature of `function`.
#define ANYNPU_ACLNN(Name, function, statuses, ...)                                         \
  aclnnStatus aclnn##Name##GetWorkspaceSize(                                                \
      ANYNPU_RESCAN(ANYNPU_PARAMETERS(aclnn##Name##GetWorkspaceSize, 0, __VA_ARGS__))       \
          uint64_t* workspaceSize,                                                          \
      aclOpExecutor** executor) {                                                           \
    using namespace anynpu::acl;                                                            \
    using Entry = OperatorEntry<anynpu::ops::function>;                                     \
    static constexpr auto kNames = split_names<Entry::kCount>(#__VA_ARGS__);                \
    return guard("aclnn" #Name, statuses, [&] {                                             \
      prepare({"aclnn" #Name, Entry::invoke}, workspaceSize, executor,                      \
              [&] { return Entry::capture(kNames, __VA_ARGS__); });                         \
    });                                                                                     \
  }                                                                                         \
  aclnnStatus aclnn##Name(void* workspace, uint64_t workspaceSize, aclOpExecutor* executor, \
                          aclrtStream stream) {                                             \
    using namespace anynpu::acl;                                                            \
    return guard("aclnn" #Name, statuses, [&] {                                             \
      Executor::run("aclnn" #Name, executor, workspace, workspaceSize, stream);             \
    });                                                                                     \
  }

// Declares one parameter and calls itself for the rest. A macro can do that only through another,
// one step for each time that the text is scanned again.
#define ANYNPU_PARAMETERS(declared, index, name, ...)       \
  anynpu::acl::Parameter<decltype(declared), (index)> name, \
      __VA_OPT__(ANYNPU_MORE_PARAMETERS ANYNPU_PARENTHESES(declared, (index) + 1, __VA_ARGS__))
#define ANYNPU_MORE_PARAMETERS() ANYNPU_PARAMETERS
#define ANYNPU_PARENTHESES ()
#define ANYNPU_RESCAN(...) \
  ANYNPU_SCAN(ANYNPU_SCAN(ANYNPU_SCAN(ANYNPU_SCAN(ANYNPU_SCAN(ANYNPU_SCAN(__VA_ARGS__))))))
#define ANYNPU_SCAN(...) ANYNPU_SAME(ANYNPU_SAME(ANYNPU_SAME(ANYNPU_SAME(__VA_ARGS__))))
#define ANYNPU_SAME(...) __VA_ARGS__

namespace anynpu::acl {

template <class Result, class... Parameters>
std::tuple<Parameters...> parameters_of(Result (*)(Parameters...));

template <class Function, size_t kIndex>
using Parameter = std::tuple_element_t<kIndex, decltype(parameters_of(std::declval<Function*>()))>;

template <size_t kCount>
constexpr std::array<std::string_view, kCount> split_names(std::string_view list) {
  std::array<std::string_view, kCount> names;
  for (std::string_view& name : names) {
    name = list.substr(0, list.find(','));
    list.remove_prefix(std::min(list.size(), name.size() + 2));
  }
  return names;
}

// How an operator's parameter of type T is copied from the C call, and handed to the operator.
template <class T>
struct Binding {
  static Argument capture(std::string_view /*name*/, std::same_as<T> auto value) { return value; }
  static T get(Argument& argument) { return std::get<T>(argument); }
};

template <class T>
  requires std::same_as<std::remove_const_t<T>, ops::Tensor>
struct Binding<T&> {
  static Argument capture(std::string_view name, const aclTensor* tensor) {
    return Operand(name, std::is_const_v<T> ? Role::kInput : Role::kOutput, tensor);
  }
  static T& get(Argument& argument) { return std::get<Operand>(argument).tensor; }
};

template <>
struct Binding<std::span<const int64_t>> {
  using Values = std::vector<int64_t>;
  static Argument capture(std::string_view name, const aclIntArray* array) {
    return array != nullptr ? Values(*find<IntArrayObject>(name, array)) : Values();
  }
  static std::span<const int64_t> get(Argument& argument) { return std::get<Values>(argument); }
};

template <>
struct Binding<ops::DType> {
  static Argument capture(std::string_view /*name*/, aclDataType type) { return to_dtype(type); }
  static ops::DType get(Argument& argument) { return std::get<ops::DType>(argument); }
};

template <auto kFunction>
struct OperatorEntry;

template <class... Parameters, void (*kFunction)(ops::Call&, Parameters...)>
struct OperatorEntry<kFunction> {
  static constexpr size_t kCount = sizeof...(Parameters);

  static std::vector<Argument> capture(std::span<const std::string_view> names, auto... values) {
    std::vector<Argument> arguments;
    arguments.reserve(kCount);
    (arguments.push_back(Binding<Parameters>::capture(names[arguments.size()], values)), ...);
    return arguments;
  }

  static void invoke(ops::Call& call, std::span<Argument> arguments) {
    [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
      kFunction(call, Binding<Parameters>::get(arguments[kIndex])...);
    }(std::make_index_sequence<kCount>());
  }
};

// The first phase. On failure, it leaves a null executor.
template <class Capture>
void prepare(const Operator& op, uint64_t* workspace_bytes, aclOpExecutor** handle,
             const Capture& capture) {
  *not_null("executor", handle) = nullptr;
  *not_null("workspaceSize", workspace_bytes) = 0;
  const auto executor = std::make_shared<Executor>(op, capture());
  *workspace_bytes = executor->workspace_bytes();
  *handle = static_cast<aclOpExecutor*>(add_object(Executor::kKind, executor));
}

}  // namespace anynpu::acl
