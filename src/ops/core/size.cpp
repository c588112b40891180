#include "ops/core/size.h"

#include <ostream>
#include <utility>

#include "runtime/error.h"

namespace anynpu::ops {
namespace {

thread_local Symbols* t_symbols = nullptr;

}  // namespace

Symbols::Symbols() : outer_(std::exchange(t_symbols, this)) {}
Symbols::~Symbols() { t_symbols = outer_; }
Symbols* Symbols::current() { return t_symbols; }

bool Size::is_symbol() const {
  return t_symbols != nullptr && static_cast<uint32_t>(bits_) < t_symbols->count();
}

int64_t Size::fixed() const { return t_symbols->fix(*this); }

Size Size::apply_slowly(Operation operation, Size a, Size b) {
  if (b.bits_ == 0 && (operation == Operation::kDivide || operation == Operation::kModulo)) {
    throw Error(ErrorDomain::kOps, ErrorCode::kValue, "a size that divides another is 0");
  }
  if (a.symbolic() || b.symbolic()) return t_symbols->apply(operation, a, b);
  return compute(operation, a.bits_, b.bits_);
}

bool Size::holds_slowly(Relation relation, Size a, Size b) {
  if (a.symbolic() || b.symbolic()) return t_symbols->holds(relation, a, b);
  return compare(relation, a.bits_, b.bits_);
}

std::ostream& operator<<(std::ostream& out, Size size) {
  if (!size.symbolic()) return out << static_cast<int64_t>(size);
  t_symbols->print(out, size);
  return out;
}

}  // namespace anynpu::ops
