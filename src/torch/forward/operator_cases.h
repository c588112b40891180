#pragma once

#include <ATen/core/function_schema.h>
#include <ATen/core/ivalue.h>

#include <string_view>

namespace anynpu::backend {

// A kind of call that runtime/rules/operators.txt names, where a dtype does not tell it.
struct OperatorCase {
  std::string_view name;
  std::string_view description;  // Follows the operator's name in a message.
  bool (*holds)(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> arguments);
};

// The empty name stands for every call. Throws for an unknown one.
const OperatorCase& find_operator_case(std::string_view name);

}  // namespace anynpu::backend
