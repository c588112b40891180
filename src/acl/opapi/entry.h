#pragma once

#include <array>
#include <cstddef>
#include <type_traits>
#include <utility>

#include "acl/core/executor.h"
#include "acl/core/handles.h"

// Defines the two C functions of an operator. entries.cmake calls it for each public header.
//
// `function` is the operator in anynpu::ops, `statuses` one of the sets in status.h, and the rest
// are the names of the parameters. Which tensors are outputs follows from the function's signature.
#define ANYNPU_ACLNN(name, function, statuses, chips, parameters, ...)                       \
  aclnnStatus name##GetWorkspaceSize(ANYNPU_UNWRAP parameters, uint64_t* workspaceSize,      \
                                     aclOpExecutor** executor) {                             \
    using namespace anynpu::acl;                                                             \
    using Entry = OperatorEntry<anynpu::ops::function>;                                      \
    static constexpr auto kNames = split_names<Entry::kCount>(#__VA_ARGS__);                 \
    return guard(#name, statuses, [&] {                                                      \
      prepare({#name, Entry::invoke, anynpu::chips}, workspaceSize, executor,                \
              [&] { return Entry::capture(kNames, __VA_ARGS__); });                          \
    });                                                                                      \
  }                                                                                          \
  aclnnStatus name(void* workspace, uint64_t workspaceSize, aclOpExecutor* executor,         \
                   aclrtStream stream) {                                                     \
    using namespace anynpu::acl;                                                             \
    return guard(#name, statuses,                                                            \
                 [&] { Executor::run(#name, executor, workspace, workspaceSize, stream); }); \
  }
#define ANYNPU_UNWRAP(...) __VA_ARGS__

namespace anynpu::acl {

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
struct Binding<ops::Size> : Binding<int64_t> {};

template <class T>
struct Binding<std::span<const T>> {
  using Values = std::vector<T>;
  static Argument capture(std::string_view name, const aclIntArray* array) {
    if (array == nullptr) return Values();
    const auto values = find<IntArrayObject>(name, array);
    return Values(values->begin(), values->end());
  }
  static std::span<const T> get(Argument& argument) { return std::get<Values>(argument); }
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
