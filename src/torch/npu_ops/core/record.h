#pragma once

#include <initializer_list>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "runtime/chip.h"
#include "torch/npu_ops/core/gradient.h"
#include "torch/npu_ops/core/op.h"

// An operator is declared once, in a Record. All else follows from that: its kernels for npu and
// for fake tensors, autograd, what tracing and DTensor do with it, its page and its tests.
namespace anynpu::backend {

// A function `void(Op& or ops::Call&, arguments..., results...)`. It takes the schema's arguments
// in order, less the unsupported ones and the hints; or it takes none, and asks for them by name.
class Body {
 public:
  template <class Call, class... Parameters>
  Body(void (*function)(Call&, Parameters...)) noexcept
      : function_(reinterpret_cast<void (*)()>(function)),
        invoke_([](void (*erased)(), Op& op) {
          struct InOrder {  // Only a braced list is evaluated from left to right.
            InOrder(decltype(function) typed, Op& call, Parameters... all) { typed(call, all...); }
          };
          InOrder{reinterpret_cast<decltype(function)>(erased), op, op.next<Parameters>()...};
        }),
        arguments_((size_t{!kIsResult<Parameters>} + ... + 0)) {}

  void operator()(Op& op) const { invoke_(function_, op); }
  size_t arguments() const { return arguments_; }

 private:
  template <class T>
  static constexpr bool kIsResult =
      std::is_reference_v<T> && !std::is_const_v<std::remove_reference_t<T>>;

  void (*function_)();
  void (*invoke_)(void (*)(), Op&);
  size_t arguments_;
};

// Upstream's schema, in pieces if operators share a part. The namespace is `npu` unless it is
// given.
struct Schema {
  constexpr Schema(const char* first, const char* second = "", const char* third = "") noexcept
      : pieces{first, second, third} {}

  std::array<const char*, 3> pieces;
};

enum class Form : uint8_t {
  kOpaque,     // Its function has a plan. Tracing sees one operator.
  kComposite,  // It only calls other operators, whose gradients and fake kernels serve for it.
  kLabel,      // Likewise, and it computes nothing: no rule on dtypes or ranks concerns it.
};

// How DTensor may split a call: a scheme of distributed/tensor/_schemes.py, and how many of the
// last results are then partial sums.
struct Sharding {
  std::string_view scheme;
  int summed_results = 0;
};

// Lists of arguments are names with spaces between them.
struct Record {
  Schema schema;
  std::string_view summary;  // Markdown, for the reference.
  // Valid calls, a line each: Python arguments for `n` tokens, made with
  // tools/operator_examples.py. The reference finds its dtypes and limits from them, and the tests
  // their inputs.
  std::string_view examples;
  Body body;
  Form form = Form::kOpaque;
  Families chips = kAllFamilies;
  // Those that the schema does not declare as written. If an opaque operator has results, these
  // must be among them.
  std::string_view writes;
  std::string_view on_cpu;       // Tensors that the host reads, wherever the others are.
  std::string_view unsupported;  // Refused unless they have their default.
  std::string_view hints;        // They change no value on Ascend either.
  Gradient gradient;
  Sharding sharding;
  int64_t (*flops)(const Arguments&) = nullptr;
  // For an operator that draws a `seed` and an `offset`: one that is given them, for traces.
  std::string_view seeded_form;
  // For an operator that sets a format, which fake tensors lack: a form in _compile/formats.py.
  std::string_view format_form;
  Families base_formats = 0;  // The chips on which it refuses tensors in an internal format.
  // If upstream has deprecated it: what to use instead, or "". Its first call warns.
  const char* deprecated = nullptr;
};

// Define one at namespace scope in the folder of its family.
class ANYNPU_API Operator {
 public:
  explicit Operator(const Record& record, const char* file = __builtin_FILE()) noexcept;
  // The same under another schema, perhaps with other examples.
  Operator(const Operator& other, Schema schema, std::string_view examples = {}) noexcept;
  Operator(const Operator&) = delete;
  Operator& operator=(const Operator&) = delete;
  ~Operator() = default;

  const Record& record() const { return record_; }
  std::string_view family() const;
  const Binding& binding() const { return *binding_; }

  // Calls it through the dispatcher. Arguments that are left out have their defaults.
  Tensors operator()(std::initializer_list<c10::IValue> arguments) const;
  // Likewise, with what `value_of` gives for each name, unless that is None.
  torch::jit::Stack by_name(c10::function_ref<c10::IValue(std::string_view)> value_of) const;

  static const std::vector<Operator*>& all();
  // Tells the dispatcher of them all.
  static void register_all();

 private:
  Record record_;
  const char* file_;
  const Binding* binding_ = nullptr;
};

}  // namespace anynpu::backend
