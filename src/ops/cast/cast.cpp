#include "ops/cast/cast.h"

#include <array>

#include "ops/cast/hifloat8.h"
#include "ops/cast/strided_copy.h"
#include "runtime/rules/breach.h"

namespace anynpu::ops {

void encode_hifloat8(Call& call, const Tensor& self, DType code_dtype, Tensor& out) {
  call.check_tensor(self, kFloats);
  call.output(out, code_dtype, self.shape);
  if (call.traces()) return;
  if (const int64_t count = self.numel(); count > 0) {
    call.launch(EncodeHiFloat8{self.data, self.dtype, static_cast<uint8_t*>(out.data), count});
  }
}

void decode_hifloat8(Call& call, const Tensor& self, DType dtype, Tensor& out) {
  call.check_tensor(self, {DType::kHiFloat8, DType::kUInt8});
  call.check_dtype("dtype", dtype, kFloats);
  call.output(out, dtype, self.shape);
  if (call.traces()) return;
  if (const int64_t count = self.numel(); count > 0) {
    call.launch(DecodeHiFloat8{static_cast<const uint8_t*>(self.data), out.data, dtype, count});
  }
}

void check_castable(const Call& call, DType from, DType to) {
  static const auto kSets = [] {
    std::array<DTypeSet, 256> sets{};
    for (size_t number = 0; number < sets.size(); ++number) {
      const auto dtype = static_cast<DType>(number);
      if (size_of(dtype) > 0) sets.at(number) = find_dtypes(concat(dtype)).value_or(0);
    }
    return sets;
  }();
  const auto as_set = [](DType dtype) { return kSets.at(static_cast<uint8_t>(dtype)); };
  if (const auto breach = limits::find_cast_breach(as_set(from), as_set(to))) {
    call.limit(*breach->rule, false, breach->detail);
  }
}

void cast(Call& call, const Tensor& self, DType dtype, Tensor& out) {
  using enum DType;
  if (self.dtype == kHiFloat8) return decode_hifloat8(call, self, dtype, out);
  if (dtype == kHiFloat8) return encode_hifloat8(call, self, dtype, out);

  const auto types = {kBool,    kInt8,      kUInt8,     kInt16,     kUInt16,   kInt32,
                      kUInt32,  kInt64,     kUInt64,    kFloat16,   kBFloat16, kFloat32,
                      kFloat64, kComplex32, kComplex64, kComplex128};
  call.check_tensor(self, types);
  call.output(out, dtype, self.shape);
  call.check_tensor(out, types);
  check_castable(call, self.dtype, dtype);

  const int64_t count = self.numel();
  if (count == 0) return;
  if (dtype == self.dtype) {
    pack(call, self.data, {1}, {out.data, dtype, {count}});
  } else {
    call.launch(Convert{self.data, self.dtype, out.data, dtype, count});
  }
}

}  // namespace anynpu::ops
