#include "torch/npu_ops/core/out_form.h"

#include <ATen/core/dispatch/Dispatcher.h>

namespace anynpu::backend {
namespace {

void copy_into_out(Op& op, Out y) {
  const c10::OperatorHandle plain =
      c10::Dispatcher::singleton().findSchemaOrThrow(concat("npu::", op.name()).c_str(), "");
  torch::jit::Stack stack;
  for (size_t i = 0; i < plain.schema().arguments().size(); ++i) {
    stack.push_back(op.arguments().at(i));
  }
  plain.callBoxed(stack);
  const Arg result = op.describe("the result", stack.front().toTensor()), out = op.tensor("out");
  op.check_tensor(out, {result.dtype});
  if (out.shape.empty()) {
    out->resize__symint(result->sym_sizes());
  } else {
    op.check_shape(out, result.shape);
  }
  y = out->copy_(*result);
}

}  // namespace

Record out_form(const Operator& plain, Schema schema, std::string_view examples) noexcept {
  return {.schema = schema,
          .summary =
              "The same into `out`, which has the result's dtype, and its shape or no "
              "elements.",
          .examples = examples,
          .body = copy_into_out,
          .form = plain.record().form == Form::kLabel ? Form::kLabel : Form::kComposite,
          .unsupported = plain.record().unsupported,
          .hints = plain.record().hints};
}

}  // namespace anynpu::backend
