#include "ops/moe/kernels/sort.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <span>

namespace anynpu::ops::moe {
namespace {

// A radix sort of key - least, from the lowest digit up to the last that is not always 0.
template <class Key>
void sort_keys(const Sort& sort, std::span<const Key> keys) {
  const auto [least, most] = std::ranges::minmax(keys);
  const auto distance = [least = static_cast<uint64_t>(least)](Key key) {
    return static_cast<uint64_t>(key) - least;
  };

  std::span order(sort.scratch, keys.size());
  std::span next(sort.scratch + keys.size(), keys.size());
  std::iota(order.begin(), order.end(), 0);
  for (int shift = 0; shift < 64 && distance(most) >> shift != 0; shift += Sort::kDigitBits) {
    const auto digit = [&](Key key) { return (distance(key) >> shift) % Sort::kBins; };
    std::array<int32_t, Sort::kBins> places{};
    for (const Key key : keys) ++places[digit(key)];
    std::exclusive_scan(places.begin(), places.end(), places.begin(), 0);
    for (const int32_t index : order) next[places[digit(keys[index])]++] = index;
    std::swap(order, next);
  }

  for (int32_t place = 0; place < sort.count; ++place) sort.put(order[place], place);
}

}  // namespace

void run_on_host(const Sort& sort) {
  if (sort.count == 0) return;
  const auto count = static_cast<size_t>(sort.count);
  if (sort.keys.dtype == DType::kInt32) {
    sort_keys(sort, std::span(static_cast<const int32_t*>(sort.keys.data), count));
  } else {
    sort_keys(sort, std::span(static_cast<const int64_t*>(sort.keys.data), count));
  }
}

}  // namespace anynpu::ops::moe
