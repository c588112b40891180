#pragma once

#include <cstddef>
#include <cstdint>
#include <mutex>
#include <optional>
#include <span>
#include <string_view>
#include <variant>
#include <vector>

#include "acl/core/objects.h"
#include "acl/core/status.h"
#include "ops/core/call.h"

namespace anynpu::acl {

enum class Role : uint8_t { kInput, kOutput };

// A tensor argument of an executor.
struct ANYNPU_API Operand {
  // Copies the descriptor. A null handle gives an absent operand.
  Operand(std::string_view parameter, Role purpose, const aclTensor* descriptor);

  std::string_view name;
  Role role;
  const aclTensor* handle;
  std::optional<View> view;
  void* address = nullptr;

  // These belong to the pass in progress.
  ops::Tensor tensor;  // What the operator sees.
  Extent extent;       // Empty unless the operand is used and has an address.
  bool staged = false;
};

using Argument = std::variant<Operand, std::vector<int64_t>, std::vector<ops::Size>, int64_t,
                              double, bool, ops::DType>;

struct Operator {
  std::string_view name;  // Of the second phase.
  void (*invoke)(ops::Call& call, std::span<Argument> arguments);
  Families chips;
};

// An operator with copies of its arguments: what the first phase hands to the second. Thread-safe.
class ANYNPU_API Executor {
 public:
  static constexpr std::string_view kKind = "aclOpExecutor";

  // Checks the arguments, and reads no tensor data.
  Executor(const Operator& op, std::vector<Argument> arguments);

  uint64_t workspace_bytes() const { return workspace_bytes_; }

  void make_repeatable();
  void set_address(Role role, size_t index, const aclTensor* tensor, void* address);

  // The second phase. Ends `handle` unless it is repeatable; a refused call changes nothing.
  static void run(std::string_view name, const aclOpExecutor* handle, void* workspace,
                  uint64_t workspace_bytes, aclrtStream stream);

 private:
  Operator op_;
  std::vector<Argument> arguments_;
  uint64_t workspace_bytes_;
  bool repeatable_ = false;
  std::mutex mutex_;
};

}  // namespace anynpu::acl
