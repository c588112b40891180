#include "runtime/dtype_set.h"

#include <array>
#include <utility>

#include "runtime/error.h"

namespace anynpu {
namespace {

struct NamedDType {
  int number;
  std::string_view name;
  std::string_view cann_name;
};

constexpr auto kNamedDTypes = std::to_array<NamedDType>({
    {6, "float32", "DT_FLOAT"},
    {5, "float16", "DT_FLOAT16"},
    {15, "bfloat16", "DT_BFLOAT16"},
    {7, "float64", "DT_DOUBLE"},
    {0, "uint8", "DT_UINT8"},
    {1, "int8", "DT_INT8"},
    {2, "int16", "DT_INT16"},
    {3, "int32", "DT_INT32"},
    {4, "int64", "DT_INT64"},
    {11, "bool", "DT_BOOL"},
    {8, "complex32", "DT_COMPLEX32"},
    {9, "complex64", "DT_COMPLEX64"},
    {10, "complex128", "DT_COMPLEX128"},
    {27, "uint16", "DT_UINT16"},
    {28, "uint32", "DT_UINT32"},
    {29, "uint64", "DT_UINT64"},
    {24, "float8_e4m3fn", "DT_FLOAT8_E4M3FN"},
    {23, "float8_e5m2", "DT_FLOAT8_E5M2"},
    {26, "float8_e4m3fnuz", "DT_FLOAT8_E4M3FNUZ"},
    {25, "float8_e5m2fnuz", "DT_FLOAT8_E5M2FNUZ"},
    {44, "float8_e8m0fnu", "DT_FLOAT8_E8M0"},
    {45, "float4_e2m1fn_x2", "DT_FLOAT4_E2M1"},
});

constexpr auto kDTypeGroups = std::to_array<std::pair<std::string_view, DTypeSet>>({
    {"floats", 1U << 15U | 1U << 5U | 1U << 6U},
    {"ints", 0b11111U},
    {"complex", 1U << 9U | 1U << 10U},
    {"float8", 0b1111U << 23U},
});

DTypeSet bit_of(const NamedDType& dtype) { return DTypeSet{1} << dtype.number; }

}  // namespace

std::optional<DTypeSet> find_dtypes(std::string_view word) {
  for (const auto& [name, dtypes] : kDTypeGroups) {
    if (name == word) return dtypes;
  }
  for (const NamedDType& dtype : kNamedDTypes) {
    if (dtype.name == word) return bit_of(dtype);
  }
  return std::nullopt;
}

DTypeSet parse_dtypes(std::string_view words) {
  DTypeSet dtypes = 0;
  for (const std::string_view word : split(words, ' ')) {
    const std::optional<DTypeSet> found = word.empty() ? 0 : find_dtypes(word);
    if (!found) fail(ErrorCode::kValue, "'", word.substr(0, 40), "' is not a dtype");
    dtypes |= *found;
  }
  return dtypes;
}

std::vector<std::string_view> dtype_names(DTypeSet dtypes) {
  std::vector<std::string_view> names;
  for (const NamedDType& dtype : kNamedDTypes) {
    if ((dtypes & bit_of(dtype)) != 0) names.push_back(dtype.name);
  }
  return names;
}

std::string cann_dtype_names(DTypeSet dtypes) {
  std::string names;
  for (const NamedDType& dtype : kNamedDTypes) {
    if ((dtypes & bit_of(dtype)) != 0) names += concat(names.empty() ? "" : ",", dtype.cann_name);
  }
  return names;
}

}  // namespace anynpu
