#pragma once

#include <concepts>
#include <cstdint>
#include <iosfwd>
#include <span>
#include <type_traits>

#include "runtime/export.h"

namespace anynpu::ops {

// A number that, while a call is traced, may be an expression of unknown sizes. Arithmetic, min()
// and max() keep it symbolic. A comparison ties the trace to its answer, and a conversion to its
// value: so convert only after `Call::traces()`.
class ANYNPU_API Size {
 public:
  constexpr Size(int64_t value = 0) : bits_(value) {}
  operator int64_t() const { return symbolic() ? fixed() : bits_; }

  bool symbolic() const { return bits_ >> 32 == kTag && is_symbol(); }

  enum class Operation : uint8_t { kAdd, kSubtract, kMultiply, kDivide, kModulo, kMin, kMax };
  enum class Relation : uint8_t { kEqual, kLess, kAtMost };

  template <Operation kOperation>
  static Size apply(Size a, Size b) {
    using enum Operation;
    constexpr bool kDivides = kOperation == kDivide || kOperation == kModulo;
    if (a.tagged() || b.tagged() || (kDivides && b.bits_ == 0)) [[unlikely]] {
      return apply_slowly(kOperation, a, b);
    }
    return compute(kOperation, a.bits_, b.bits_);
  }

  template <Relation kRelation>
  static bool holds(Size a, Size b) {
    if (a.tagged() || b.tagged()) [[unlikely]]
      return holds_slowly(kRelation, a, b);
    return compare(kRelation, a.bits_, b.bits_);
  }

 private:
  friend class Symbols;

  // A symbol is its index under these high bits. Outside a trace they make an ordinary number.
  static constexpr int64_t kTag = -0x61C88647;

  static constexpr int64_t compute(Operation operation, int64_t a, int64_t b) {
    switch (operation) {
      case Operation::kAdd: return a + b;
      case Operation::kSubtract: return a - b;
      case Operation::kMultiply: return a * b;
      case Operation::kDivide: return a / b;
      case Operation::kModulo: return a % b;
      case Operation::kMin: return a < b ? a : b;
      default: return a < b ? b : a;
    }
  }
  static constexpr bool compare(Relation relation, int64_t a, int64_t b) {
    if (relation == Relation::kEqual) return a == b;
    return relation == Relation::kLess ? a < b : a <= b;
  }

  bool tagged() const { return bits_ >> 32 == kTag; }
  bool is_symbol() const;
  int64_t fixed() const;
  static Size apply_slowly(Operation operation, Size a, Size b);
  static bool holds_slowly(Relation relation, Size a, Size b);

  int64_t bits_;
};

using Sizes = std::span<const Size>;

ANYNPU_API std::ostream& operator<<(std::ostream& out, Size size);

// A front end's table of expressions. It serves the thread that made it, for as long as it lives.
class ANYNPU_API Symbols {
 public:
  Symbols();
  Symbols(const Symbols&) = delete;
  Symbols& operator=(const Symbols&) = delete;
  virtual ~Symbols();

  static Symbols* current();

  virtual size_t count() const = 0;
  virtual Size apply(Size::Operation operation, Size a, Size b) = 0;
  // False, and sets `undecided`, if the answer depends on data.
  virtual bool holds(Size::Relation relation, Size a, Size b) = 0;
  virtual int64_t fix(Size size) = 0;
  virtual void print(std::ostream& out, Size size) const = 0;

  bool undecided = false;

 protected:
  static Size symbol(size_t index) { return (Size::kTag << 32) | static_cast<int64_t>(index); }
  static size_t index_of(Size size) { return static_cast<uint32_t>(size.bits_); }

 private:
  Symbols* outer_;
};

template <class T>
concept SizeOrInteger = std::same_as<T, Size> || std::integral<T> || std::is_enum_v<T>;
template <class A, class B>
concept WithSize =
    SizeOrInteger<A> && SizeOrInteger<B> && (std::same_as<A, Size> || std::same_as<B, Size>);

// Templates, so that they beat the built-in operators when one side is an integer.
#define ANYNPU_SIZE_OPERATOR(name, call, first, second) \
  template <class A, class B>                           \
    requires WithSize<A, B>                             \
  auto name(A a, B b) {                                 \
    return call(Size(first), Size(second));             \
  }
ANYNPU_SIZE_OPERATOR(operator+, Size::apply<Size::Operation::kAdd>, a, b)
ANYNPU_SIZE_OPERATOR(operator-, Size::apply<Size::Operation::kSubtract>, a, b)
ANYNPU_SIZE_OPERATOR(operator*, Size::apply<Size::Operation::kMultiply>, a, b)
ANYNPU_SIZE_OPERATOR(operator/, Size::apply<Size::Operation::kDivide>, a, b)
ANYNPU_SIZE_OPERATOR(operator%, Size::apply<Size::Operation::kModulo>, a, b)
ANYNPU_SIZE_OPERATOR(min, Size::apply<Size::Operation::kMin>, a, b)
ANYNPU_SIZE_OPERATOR(max, Size::apply<Size::Operation::kMax>, a, b)
ANYNPU_SIZE_OPERATOR(operator==, Size::holds<Size::Relation::kEqual>, a, b)
ANYNPU_SIZE_OPERATOR(operator!=, !Size::holds<Size::Relation::kEqual>, a, b)
ANYNPU_SIZE_OPERATOR(operator<, Size::holds<Size::Relation::kLess>, a, b)
ANYNPU_SIZE_OPERATOR(operator>, Size::holds<Size::Relation::kLess>, b, a)
ANYNPU_SIZE_OPERATOR(operator<=, Size::holds<Size::Relation::kAtMost>, a, b)
ANYNPU_SIZE_OPERATOR(operator>=, Size::holds<Size::Relation::kAtMost>, b, a)
#undef ANYNPU_SIZE_OPERATOR

}  // namespace anynpu::ops
