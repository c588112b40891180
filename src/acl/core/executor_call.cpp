#include "acl/core/executor_call.h"

#include <algorithm>
#include <new>

#include "acl/core/allocations.h"
#include "runtime/rule_table.h"

namespace anynpu::acl {
namespace {

constexpr int64_t kAlignment = 256;
constexpr int kMaxAscendRank = 8;

#if defined(__SANITIZE_ADDRESS__)
constexpr bool kAddressSanitizer = true;
#elif defined(__has_feature)
constexpr bool kAddressSanitizer = __has_feature(address_sanitizer);
#else
constexpr bool kAddressSanitizer = false;
#endif

uintptr_t number(const void* address) { return reinterpret_cast<uintptr_t>(address); }

// Null until the tensor has an address.
void* first_element(const Operand& operand) {
  if (operand.address == nullptr || operand.tensor.shape.numel() == 0) return operand.address;
  return static_cast<std::byte*>(operand.address) +
         operand.view->offset * ops::size_of(operand.tensor.dtype);
}

}  // namespace

ExecutorCall::ExecutorCall(const Operator& op, std::span<Argument> arguments, Pass pass,
                           Stream* stream, void* workspace)
    : Call(op.name, stream),
      op_(op),
      arguments_(arguments),
      pass_(pass),
      stream_(stream),
      workspace_(static_cast<std::byte*>(workspace)) {
  if (pass == Pass::kPlan) check_chip(op.chips);
}

uint64_t ExecutorCall::run() {
  for (Argument& argument : arguments_) {
    if (auto* operand = std::get_if<Operand>(&argument)) arrive(*operand);
  }
  op_.invoke(*this, arguments_);
  for (const Operand* operand : operands_) {
    if (operand->role == Role::kOutput && operand->staged) {
      ops::unpack(*this, operand->tensor, first_element(*operand), operand->view->strides);
    }
  }
  for (const auto& block : sanitized_blocks_) stream_->as_host()->retain(block);
  // The caller's workspace may start anywhere.
  return used_ > 0 ? used_ + kAlignment : 0;
}

void ExecutorCall::arrive(Operand& operand) {
  operands_.push_back(&operand);
  operand.tensor = {.name = operand.name};
  operand.extent = {};
  operand.staged = false;
  if (!operand.view) return;
  operand.tensor = {nullptr, to_dtype(operand.view->type), operand.view->shape, operand.name};
  if (operand.role == Role::kOutput) return;  // It counts only if the operator declares it.

  locate(operand);
  give_memory(operand, /*stage=*/!operand.view->contiguous());
  if (operand.staged) {
    ops::pack(*this, first_element(operand), operand.view->strides, operand.tensor);
  }
}

void ExecutorCall::output(ops::Tensor& tensor, ops::DType dtype, const ops::Shape& shape) {
  const auto found = std::ranges::find(operands_, &tensor, [](Operand* o) { return &o->tensor; });
  if (found == operands_.end()) fail(ErrorCode::kInternal, "an output is not an argument");
  Operand& operand = **found;
  if (operand.view) locate(operand);
  check_tensor(tensor, {dtype}, {shape});
  operand.view->check_writable(operand.name);
  give_memory(operand, /*stage=*/!operand.view->contiguous() || overlaps_another(operand));
}

void ExecutorCall::locate(Operand& operand) const {
  const ops::Shape& shape = operand.view->shape;
  limit(rules::kMaxRank, shape.rank() <= kMaxAscendRank, operand.name, " cannot be larger than ",
        kMaxAscendRank, " dimensions, got shape ", shape);
  const Extent extent = operand.view->checked_extent(operand.name);
  if (shape.numel() == 0) return;
  if (operand.address == nullptr) {
    if (pass_ != Pass::kPlan) fail(ErrorCode::kPointer, operand.name, " has no data");
    return;
  }
  if (number(operand.address) % ops::size_of(operand.tensor.dtype) != 0) {
    fail(ErrorCode::kParam, operand.name, " must be aligned for ", operand.tensor.dtype, ", got ",
         operand.address);
  }
  check_bounds(operand.name, operand.address, extent.begin, extent.end);
  operand.extent = extent;
}

// Outputs that are declared later are compared with this one then.
bool ExecutorCall::overlaps_another(const Operand& output) const {
  const auto begin = [](const Operand& o) { return number(o.address) + o.extent.begin; };
  const auto end = [](const Operand& o) { return number(o.address) + o.extent.end; };
  return std::ranges::any_of(operands_, [&](const Operand* other) {
    return other != &output && !other->staged &&
           std::max(begin(*other), begin(output)) < std::min(end(*other), end(output));
  });
}

void ExecutorCall::give_memory(Operand& operand, bool stage) {
  operand.staged = stage;
  if (stage) {
    operand.tensor.data = scratch_bytes(operand.tensor.bytes());
  } else if (pass_ == Pass::kLaunch) {
    operand.tensor.data = first_element(operand);
  }
}

void* ExecutorCall::scratch_bytes(int64_t bytes) {
  const int64_t offset = used_;
  used_ += (bytes + kAlignment - 1) / kAlignment * kAlignment;
  if (pass_ != Pass::kLaunch || used_ == 0) return nullptr;
  if constexpr (kAddressSanitizer) {
    // Apart, so that an overrun does not end unnoticed in the next block.
    static constexpr std::align_val_t kAligned{kAlignment};
    return sanitized_blocks_
        .emplace_back(operator new(bytes, kAligned),
                      [](void* block) { operator delete(block, kAligned); })
        .get();
  }
  return workspace_ + -number(workspace_) % kAlignment + offset;
}

}  // namespace anynpu::acl
