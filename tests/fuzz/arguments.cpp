#include "arguments.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>
#include <new>

namespace anynpu::fuzz {
namespace {

constexpr double kMaxElements = 1 << 17;
constexpr int64_t kMin = std::numeric_limits<int64_t>::min();
constexpr int64_t kMax = std::numeric_limits<int64_t>::max();

void set_integer(std::byte* data, aclDataType type, int64_t index, int64_t value) {
  const size_t bytes = aclDataTypeSize(type);
  std::memcpy(data + index * bytes, &value, std::min(bytes, sizeof(value)));
}

}  // namespace

std::shared_ptr<void> exact_block(size_t bytes) {
  static constexpr std::align_val_t kAligned{64};
  return {operator new(bytes, kAligned), [](void* block) { operator delete(block, kAligned); }};
}

Arguments::Arguments(const uint8_t* data, size_t size)
    : data_(data, size),
      random_(between(1, 0xFFFF)),
      first_spoiled_(between(0, 63)),
      second_spoiled_(between(0, 255)) {}

int64_t Arguments::between(int64_t low, int64_t high) {
  const uint64_t span = std::max(low, high) - low;
  uint64_t value = 0;
  for (uint64_t rest = span; rest > 0 && !data_.empty(); rest /= 256) {
    value = value * 256 + data_.front();
    data_ = data_.subspan(1);
  }
  return low + static_cast<int64_t>(value % (span + 1));
}

bool Arguments::spoil() {
  ++count_;
  return count_ == first_spoiled_ || count_ == second_spoiled_;
}

int64_t Arguments::extreme() {
  const auto base = pick<int64_t>({0, 512, 1024, 2048, 10240, 1 << 24, 1LL << 31, -(1LL << 31),
                                   1LL << 32, 1LL << 47, kMax - 2, kMin + 2});
  return base + between(-2, 2);
}

int64_t Arguments::size(int64_t usual) {
  switch (between(0, 63)) {
    case 60: return 0;
    case 61: return between(1, 3000);
    case 62: return pick<int64_t>({512, 1024, 2048, 10240, 16384}) + between(-1, 1);
    case 63: return pick<int64_t>({1 << 20, 1 << 24, 1LL << 31}) - between(0, 2);
    default: return between(1, usual);
  }
}

int64_t Arguments::attribute(int64_t value) {
  if (!spoil()) return value;
  return flip() ? extreme() : value + between(-4, 4);
}

aclIntArray* Arguments::array(Dims values) {
  for (int64_t& value : values) value = attribute(value);
  if (spoil()) values.resize(between(0, 3), 1);
  aclIntArray* array = aclCreateIntArray(values.data(), values.size());
  owned_.emplace_back(array, aclDestroyIntArray);
  return array;
}

Dims Arguments::strides_for(const Dims& shape, bool is_input) {
  const int64_t layout = between(0, 15);
  Dims strides(shape.size());
  uint64_t step = layout == 10 ? 2 : 1;  // Unsigned, since a spoiled shape may overflow it.
  for (size_t i = 0; i < shape.size(); ++i) {
    const size_t axis = layout == 11 ? i : shape.size() - 1 - i;
    strides[axis] = static_cast<int64_t>(layout == 12 && flip() ? -step : step);
    if (layout == 13 && is_input) strides[axis] = between(-3, 9);
    step *= static_cast<uint64_t>(shape[axis]) + (layout == 14 ? between(0, 16) : 0);
  }
  return strides;
}

Arguments::Storage Arguments::make(aclDataType type, Dims shape, bool is_input) {
  enum Fault { kNull, kType, kSize, kDropAxis, kAddAxis, kStride, kOffset, kFormat, kAlias, kNone };
  const int64_t fault = spoil() ? between(0, kNone - 1) : kNone;
  const auto any = [&](Dims& values) -> int64_t& {
    return values[between(0, std::ssize(values) - 1)];
  };
  if (fault == kNull) return {};
  if (fault == kType) type = static_cast<aclDataType>(between(-1, 42));
  if (fault == kSize && !shape.empty()) any(shape) = flip() ? extreme() : between(0, 70);
  if (fault == kDropAxis && !shape.empty()) shape.pop_back();
  if (fault == kAddAxis) shape.insert(shape.begin() + between(0, std::ssize(shape)), between(0, 3));

  Dims strides = strides_for(shape, is_input);
  int64_t offset = between(0, 7) == 7 ? between(1, 9) : 0;
  double before = 0;
  double after = 0;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    const double reach =
        (static_cast<double>(shape[axis]) - 1) * static_cast<double>(strides[axis]);
    (reach < 0 ? before : after) += std::abs(reach);
  }

  Storage storage{nullptr, type};
  const bool fits = before + after < kMaxElements;
  if (std::find(shape.begin(), shape.end(), 0) != shape.end()) {
    storage.elements = 0;
  } else if (fits) {
    offset += static_cast<int64_t>(before);
    storage.elements = offset + static_cast<int64_t>(after) + 1;
    const size_t bytes = storage.elements * aclDataTypeSize(type);
    if (fault == kAlias && bytes <= previous_.elements * aclDataTypeSize(previous_.type)) {
      storage.data = previous_.data;
    } else {
      storage.data = static_cast<std::byte*>(owned_.emplace_back(exact_block(bytes)).get());
    }
    previous_ = storage;
  } else {
    complete_ = false;
  }

  if (fault == kStride && !shape.empty()) any(strides) = flip() ? extreme() : between(-9, 99);
  if (fault == kOffset) offset = flip() ? extreme() : between(-2, 9);
  const auto format = fault == kFormat ? static_cast<aclFormat>(between(-1, 48)) : ACL_FORMAT_ND;
  storage.tensor = aclCreateTensor(shape.data(), shape.size(), type, strides.data(), offset, format,
                                   &storage.elements, fits ? 1 : 0, storage.data);
  owned_.emplace_back(storage.tensor, aclDestroyTensor);
  return storage;
}

aclTensor* Arguments::input(aclDataType type, Dims shape) {
  const Storage storage = make(type, std::move(shape), /*is_input=*/true);
  // Random bits make infinities and NaNs; the masks make small floats, sparse maps and zeros.
  const auto mask = pick<uint8_t>({0x3F, 0xFF, 0xBF, 0x01, 0x00});
  const uint8_t fixed = between(0, 15) == 15 ? 0xFF : 0;
  std::generate_n(storage.data, storage.elements * aclDataTypeSize(storage.type),
                  [&] { return static_cast<std::byte>((random_() >> 8 | fixed) & mask); });
  return storage.tensor;
}

aclTensor* Arguments::indices(Dims shape, int64_t bound, aclDataType type) {
  const Storage storage = make(type, std::move(shape), /*is_input=*/true);
  bound = std::max<int64_t>(bound, 1);
  const int64_t pattern = between(0, 4);
  for (int64_t i = 0; i < storage.elements; ++i) {
    const auto noise = static_cast<int64_t>(random_());
    const std::array values{i % bound, noise % bound, noise % (bound + 4) - 2, bound - 1,
                            (noise - (1 << 30)) * noise};
    set_integer(storage.data, storage.type, i, values.at(pattern));
  }
  for (int64_t strays = storage.elements > 0 ? between(0, 3) : 0; strays > 0; --strays) {
    const int64_t index = between(0, storage.elements - 1);
    set_integer(storage.data, storage.type, index, flip() ? extreme() : between(-1, bound));
  }
  return storage.tensor;
}

aclTensor* Arguments::output(aclDataType type, Dims shape) {
  return make(type, std::move(shape), /*is_input=*/false).tensor;
}

}  // namespace anynpu::fuzz
