#include "ops/core/call.h"

#include <algorithm>
#include <utility>

#include "runtime/rule_table.h"
#include "runtime/settings.h"

namespace anynpu::ops {
namespace {

thread_local std::vector<const Rule*>* t_limits = nullptr;

// A dtype may be listed twice, as in {x.dtype, float32}.
template <class T>
std::string alternatives(std::initializer_list<T> items) {
  std::string text;
  for (const T& item : items) {
    if (std::find(items.begin(), &item, item) != &item) continue;
    text += concat(text.empty() ? "" : " or ", item);
  }
  return text;
}

template <class T>
bool is_among(const T& item, std::initializer_list<T> items) {
  return std::ranges::find(items, item) != items.end();
}

void check_present(const Call& call, const Tensor& tensor) {
  if (!tensor.present()) call.fail(ErrorCode::kPointer, tensor.name, " is required, got none");
}

}  // namespace

void Call::collect_limits(std::vector<const Rule*>* limits) { t_limits = limits; }

void Call::note(const Rule& rule) {
  if (t_limits != nullptr) t_limits->push_back(&rule);
}

bool Call::decided() {
  Symbols* symbols = Symbols::current();
  return symbols == nullptr || !std::exchange(symbols->undecided, false);
}

void Call::raise(ErrorCode code, Message message) const {
  throw Error(ErrorDomain::kOps, code, concat(name_, ": ", to_text(message)));
}

void Call::exceed(const Rule& rule, Message message) const {
  if (traces_ && rule.basis == RuleBasis::kManual) return;  // It warns when it runs.
  refuse(rule, concat(name_, ": ", to_text(message)));
}

void Call::check_dtype(std::string_view what, DType dtype, DTypes allowed) const {
  if (is_among(dtype, allowed)) return;
  fail(ErrorCode::kType, what, " must be ", alternatives(allowed), ", got ", dtype);
}

void Call::check_tensor(const Tensor& tensor, DTypes dtypes, Shapes shapes) const {
  if (!tensor.present() || !is_among(tensor.dtype, dtypes)) [[unlikely]] {
    check_present(*this, tensor);
    check_dtype(tensor.name, tensor.dtype, dtypes);
  }
  if (shapes.size() > 0 && fails(is_among(tensor.shape, shapes))) {
    throw ShapeError(concat(name_, ": ", tensor.name, " must have shape ", alternatives(shapes),
                            ", got ", tensor.shape));
  }
}

void Call::check_shape(const Tensor& tensor, const Shape& shape) const {
  check_tensor(tensor, {tensor.dtype}, {shape});
}

void Call::check_rank(const Tensor& tensor, int least, int most) const {
  check_present(*this, tensor);
  if (least <= tensor.rank() && tensor.rank() <= most) return;
  throw ShapeError(concat(name_, ": ", tensor.name, " must be ",
                          least < most ? concat(least, "-D to ") : "", most, "-D, got shape ",
                          tensor.shape));
}

void Call::check_between(std::string_view what, Size value, Size low, Size high) const {
  check(value >= low && value <= high, what, " must be from ", low, " to ", high, ", got ", value);
}

int Call::check_choice(std::string_view what, std::string_view text,
                       std::initializer_list<std::string_view> choices) const {
  const auto* found = std::find(choices.begin(), choices.end(), text);
  if (found != choices.end()) return static_cast<int>(found - choices.begin());
  fail(ErrorCode::kValue, what, " must be ", alternatives(choices), ", got '", text, "'");
}

void Call::unsupported(std::string_view argument, bool used, std::string_view when) const {
  if (!used) return;
  fail(ErrorCode::kNotSupported, argument, " is not supported", when.empty() ? "" : " ", when);
}

void Call::no_effect(std::string_view argument, bool given, std::string_view when) const {
  limit(rules::kIgnoredArgument, !given, argument, " has no effect ", when);
}

void Call::check_chip(Families chips) const {
  if (chips == kAllFamilies || (settings().chip.family & chips) != 0) return;
  refuse(rules::kMissingOperator, concat(name_, ": ", settings().chip.name, " lacks this operator"),
         ErrorDomain::kOps, ErrorCode::kNotSupported);
}

}  // namespace anynpu::ops
