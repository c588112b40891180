#pragma once

#include <ATen/core/function_schema.h>
#include <ATen/core/ivalue.h>

#include <span>
#include <string_view>

namespace anynpu::backend {

// The arguments of a boxed call, by name. One that the operator lacks is None.
class Arguments {
 public:
  Arguments(const c10::FunctionSchema& schema, std::span<const c10::IValue> values)
      : schema_(schema), values_(values) {}

  const c10::IValue& operator[](std::string_view name) const {
    static const c10::IValue none;
    const std::optional<int> index = schema_.argumentIndexWithName(name);
    return index ? values_[*index] : none;
  }
  const c10::IValue& at(size_t position) const { return values_[position]; }

  // Undefined for None.
  at::Tensor tensor(std::string_view name) const { return tensor_in((*this)[name]); }
  static const at::Tensor& tensor_in(const c10::IValue& value) {
    if (value.isTensor()) return value.toTensor();
    static const at::Tensor undefined;
    return undefined;
  }

  // Whether it is anything but None, an empty list or the schema's default.
  bool given(std::string_view name) const {
    const std::optional<int> index = schema_.argumentIndexWithName(name);
    return index && given_at(*index);
  }
  bool given_at(size_t position) const {
    const c10::IValue& value = values_[position];
    if (value.isNone()) return false;
    if (value.isTensor()) return value.toTensor().defined();
    if (value.isList()) return !value.toListRef().empty();
    const std::optional<c10::IValue>& usual = schema_.arguments()[position].default_value();
    return !usual || value.isSymInt() || value != *usual;
  }

 private:
  const c10::FunctionSchema& schema_;
  std::span<const c10::IValue> values_;
};

}  // namespace anynpu::backend
