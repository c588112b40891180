#include "ops/attention/host/softmax.inc"
#include "ops/simd/lanes.inc"

namespace pages {

using attention::kBlockKeys;
using attention::KeyPlaces;
using attention::kGroup;
using attention::PagedJob;
using attention::PagedWorkspace;

#include "ops/attention/host/paged_rows.inc"

inline constexpr float kLog2E = std::numbers::log2e_v<float>;

// With many rows, each lane is one of them, as in forward.inc.
template <int kVectors>
struct Strip {
  static constexpr int64_t kWidth = kVectors * kLanes;

  const PagedAttention& attention;
  const PagedJob& job;
  const PagedWorkspace& space;
  int64_t first;
  int64_t rows = std::min(kWidth, job.rows - first);
  float* queries = space.queries.at(first * space.width.key);
  float* outputs = space.outputs.at(first * space.width.value);

  Row row(int64_t index) const { return {attention, job, job.first_head, first + index}; }

  void start() const {
    std::fill_n(queries, space.width.key * kWidth, 0.0F);
    float* line = space.scales.at(0);
    for (int64_t i = 0; i < rows; ++i) {
      row(i).load_query(line, space.width.key);
      for (int64_t c = 0; c < attention.query.size; ++c) queries[c * kWidth + i] = line[c];
    }
    std::fill_n(outputs, space.width.value * kWidth, 0.0F);
    std::fill_n(space.max.at(first), kWidth, kHidden);
    std::fill_n(space.sum.at(first), kWidth, 0.0F);
  }

  void add(const KeyPlaces& places, bool masked, const float* keys, const float* values,
           int64_t value_width) const {
    const int64_t count = std::min(places.count, row(rows - 1).end_key() - places.first);
    if (count <= 0) return;
    float* scores = space.scores.at(0);
    for (int64_t key = 0; key < count; key += kGroup) {
      multiply_strip<kGroup, kVectors>(keys + key * space.width.key, space.width.key, 1, queries,
                                       attention.query.size, nullptr, scores + key * kWidth);
    }
    for (int64_t i = 0; masked && i < rows; ++i)
      row(i).mask(places.first, count, scores + i, kWidth);
    Floats factors[kVectors];
    softmax_of_strip<kVectors>(scores, count, 1, space.max.at(first), space.sum.at(first), factors);
    for (int64_t column = 0; column < attention.value.size; column += kGroup) {
      multiply_strip<kGroup, kVectors>(values + column, 1, value_width, scores, count, factors,
                                       outputs + column * kWidth);
    }
  }

  void leave(float* results) const {
    for (int64_t i = 0; i < rows; ++i) {
      float* result = results + (first + i) * space.width.result;
      for (int64_t c = 0; c < space.width.value; ++c) result[c] = outputs[c * kWidth + i];
      result[space.width.value] = *space.max.at(first + i);
      result[space.width.value + 1] = *space.sum.at(first + i);
    }
  }
};

inline void attend_many(const PagedAttention& attention, const PagedJob& job,
                        const PagedWorkspace& space, float* results) {
  const auto for_each_strip = [&](const auto& step) {
    int64_t first = 0;
    for (; job.rows - first > kStripRows / 2; first += kStripRows)
      step(Strip<kStripVectors>{attention, job, space, first});
    for (; first < job.rows; first += kLanes) step(Strip<1>{attention, job, space, first});
  };
  for_each_strip([&](const auto& strip) { strip.start(); });
  for (int64_t first = job.first_key; first < job.end_key; first += kBlockKeys) {
    const KeyPlaces places(attention, job, first, kBlockKeys);
    const Widener widener(attention, job, space, places, job.first_head);
    const float* keys = widener.keys();
    const auto values = widener.values();
    const bool masked = needs_masks(attention, job, places);
    for_each_strip(
        [&](const auto& strip) { strip.add(places, masked, keys, values.first, values.second); });
  }
  for_each_strip([&](const auto& strip) { strip.leave(results); });
}

// With few rows, the lanes are channels, and a plain cache is read without a copy.

inline constexpr int64_t kTileKeys = 32;
inline constexpr int kAtOnce = kLanes == 16 ? 4 : 2;  // Keys, or vectors of values, for each row.

// One head of a tile's keys or values. Those after the last repeat the first.
template <class T>
struct Lines {
  const T* now[kTileKeys];
  const T* next[kTileKeys];  // What to prefetch.
};

template <int kRows, class T>
void score_tile(const Lines<T>& keys, const float* queries, int64_t width, float* scores) {
  for (int64_t first = 0; first < kTileKeys; first += kLanes) {
    Floats products[kRows][kLanes];
    for (int64_t key = 0; key < kLanes; key += kAtOnce) {
      const T* const* now = keys.now + first + key;
      const T* const* next = keys.next + first + key;
      Floats sums[kAtOnce][kRows] = {};
      for (int64_t column = 0; column < width; column += 2 * kLanes) {
#pragma GCC unroll 4
        for (int i = 0; i < kAtOnce; ++i) {
          __builtin_prefetch(next[i] + column, 0, 2);
          const Pair pair = load_pair(now[i] + column);
#pragma GCC unroll 4
          for (int row = 0; row < kRows; ++row) {
            const Pair query = load_pair(queries + row * width + column);
            sums[i][row] = multiply_add(pair[0], query[0], sums[i][row]);
            sums[i][row] = multiply_add(pair[1], query[1], sums[i][row]);
          }
        }
      }
#pragma GCC unroll 16
      for (int i = 0; i < kAtOnce * kRows; ++i)
        products[i % kRows][key + i / kRows] = sums[i / kRows][i % kRows];
    }
    for (int row = 0; row < kRows; ++row)
      store(scores + row * kTileKeys + first, sum_each(products[row]));
  }
}

// Turns a row's scores into weights, and returns the factor for earlier weights.
inline Floats softmax_of_tile(float* scores, float& max, float& sum) {
  const auto larger = [&](Floats a, Floats b) { return a > b ? a : b; };
  const Floats old = splat(max);
  Floats most = old, total{};
  for (int64_t i = 0; i < kTileKeys; i += kLanes) most = larger(load(scores + i), most);
  most = across_lanes(most, larger);
  const Floats base = most == kHidden ? Floats{} : most;
  for (int64_t i = 0; i < kTileKeys; i += kLanes) {
    const Floats weights = exp2_of_negative((load(scores + i) - base) * kLog2E);
    store(scores + i, weights);
    total += weights;
  }
  const Floats factor = exp2_of_negative((old - base) * kLog2E);
  max = most[0];
  sum = sum * factor[0] + across_lanes(total, [&](Floats a, Floats b) { return a + b; })[0];
  return factor;
}

// For kPairs pairs of vectors from `column` on.
template <int kRows, int kPairs, class T>
[[gnu::always_inline]] inline void weigh_tile(const Lines<T>& values, int64_t count, int64_t column,
                                              const float* weights, const Floats* factors,
                                              float* results, int64_t width) {
  constexpr int kVectors = 2 * kPairs;
  Floats sums[kRows * kVectors];
  const auto place = [&](int i) {
    return results + i / kVectors * width + column + i % kVectors * kLanes;
  };
#pragma GCC unroll 16
  for (int i = 0; i < kRows * kVectors; ++i) sums[i] = load(place(i)) * factors[i / kVectors];
  for (int64_t key = 0; key < count; ++key) {
#pragma GCC unroll 2
    for (int i = 0; i < kVectors; i += 2) {
      __builtin_prefetch(values.next[key] + column + i * kLanes, 0, 2);
      const Pair pair = load_pair(values.now[key] + column + i * kLanes);
#pragma GCC unroll 4
      for (int row = 0; row < kRows; ++row) {
        const Floats weight = splat(weights[row * kTileKeys + key]);
        Floats* sum = sums + row * kVectors + i;
        sum[0] = multiply_add(weight, pair[0], sum[0]);
        sum[1] = multiply_add(weight, pair[1], sum[1]);
      }
    }
  }
#pragma GCC unroll 16
  for (int i = 0; i < kRows * kVectors; ++i) store(place(i), sums[i]);
}

// Queries and results have their channels in the order that load_pair() gives for T.
template <class T>
struct FewRows {
  const PagedAttention& attention;
  const PagedJob& job;
  const PagedWorkspace& space;
  float* results;

  void run() const {
    const int64_t rows = job.heads * job.rows;
    std::fill_n(results, rows * space.width.result, 0.0F);
    for (int64_t i = 0; i < rows; ++i) {
      float* query = space.queries.at(i * space.width.key);
      Row(attention, job, job.first_head + i / job.rows, i % job.rows)
          .load_query(query, space.width.key);
      reorder(query, space.width.key, [&](const Pair& pair) { return unzip(pair); });
      results[i * space.width.result + space.width.value] = kHidden;
    }
    for (KeyPlaces places(attention, job, job.first_key, kTileKeys); places.count > 0;) {
      const KeyPlaces next(attention, job, places.first + kTileKeys, kTileKeys);
      add(places, next.count > 0 ? next : places);
      places = next;
    }
    for (int64_t i = 0; i < rows; ++i) {
      reorder(results + i * space.width.result, space.width.value,
              [&](const Pair& pair) { return zip(pair); });
    }
  }

  template <class Order>
  static void reorder(float* line, int64_t width, const Order& order) {
    for (int64_t i = 0; std::is_same_v<T, BFloat16> && i < width; i += 2 * kLanes)
      store_pair(line + i, order(load_pair(line + i)));
  }

  void add(const KeyPlaces& places, const KeyPlaces& next) const {
    const bool masked = needs_masks(attention, job, places);
    Lines<T> keys, values;
    for (int64_t head = 0; head < job.heads; ++head) {
      if constexpr (std::is_same_v<T, float>) {
        const Widener widener(attention, job, space, places, job.first_head + head);
        point(keys, {widener.keys(), space.width.key});
        point(values, widener.values());
      } else {
        point(keys, attention.key, places, next, head);
        point(values, attention.value, places, next, head);
      }
      int64_t row = 0;
      for (; row + 4 <= job.rows; row += 4) add<4>(keys, values, places, masked, head, row);
      for (; row + 2 <= job.rows; row += 2) add<2>(keys, values, places, masked, head, row);
      if (row < job.rows) add<1>(keys, values, places, masked, head, row);
    }
  }

  static void point(Lines<T>& lines, std::pair<const T*, int64_t> widened) {
    for (int64_t i = 0; i < kTileKeys; ++i)
      lines.now[i] = lines.next[i] = widened.first + i * widened.second;
  }

  // At a head after the first, `lines` are those of the one before.
  void point(Lines<T>& lines, const PagedAttention::Cache& cache, const KeyPlaces& places,
             const KeyPlaces& next, int64_t head) const {
    const auto line = [&](const KeyPlaces& some, int64_t i) {
      return static_cast<const T*>(cache.data) +
             some.offset(cache, job.first_head, i < some.count ? i : 0);
    };
    for (int64_t i = 0; head == 0 && i < kTileKeys; ++i) {
      lines.now[i] = line(places, i);
      lines.next[i] = line(next, i);
    }
    const int64_t step = cache.head_stride;
    for (int64_t i = 0; head > 0 && i < kTileKeys; ++i) {
      lines.now[i] += step;
      lines.next[i] += step;
    }
  }

  template <int kRows>
  void add(const Lines<T>& keys, const Lines<T>& values, const KeyPlaces& places, bool masked,
           int64_t head, int64_t row) const {
    const auto [key_width, value_width, result_width] = space.width;
    const int64_t first = head * job.rows + row;
    float* const outputs = results + first * result_width;
    float* const scores = space.scores.at(0);
    score_tile<kRows>(keys, space.queries.at(first * key_width), key_width, scores);
    Floats factors[kRows];
    for (int i = 0; i < kRows; ++i) {
      float *own = scores + i * kTileKeys, *statistics = outputs + i * result_width + value_width;
      std::fill(own + places.count, own + kTileKeys, kHidden);
      if (masked) {
        Row(attention, job, job.first_head + head, row + i)
            .mask(places.first, places.count, own, 1);
      }
      factors[i] = softmax_of_tile(own, statistics[0], statistics[1]);
    }
    int64_t column = 0;
    for (; column + kAtOnce * kLanes <= value_width; column += kAtOnce * kLanes) {
      weigh_tile<kRows, kAtOnce / 2>(values, places.count, column, scores, factors, outputs,
                                     result_width);
    }
    if (column < value_width)
      weigh_tile<kRows, 1>(values, places.count, column, scores, factors, outputs, result_width);
  }
};

inline bool reads_without_copy(const PagedAttention& attention, const PagedJob& job) {
  const auto is_plain = [&](const PagedAttention::Cache& cache) {
    return cache.dtype == attention.dtype && cache.run == 0 && padded(cache.size) == cache.size;
  };
  return job.all_blocks_exist && attention.key_rope.data == nullptr && is_plain(attention.key) &&
         is_plain(attention.value);
}

// Leaves a result for each row of each head.
inline void attend(const PagedAttention& attention, const PagedJob& job,
                   const PagedWorkspace& space, float* results) {
  if (!job.has_few_rows()) return attend_many(attention, job, space, results);
  if (size_of(attention.dtype) != 2 || !reads_without_copy(attention, job))
    return FewRows<float>{attention, job, space, results}.run();
  dispatch_float(attention.dtype, [&]<class T> { FewRows<T>{attention, job, space, results}.run(); });
}

// Joins the results of all parts in the first, and writes the outputs.
inline void finish(const PagedAttention& attention, const PagedJob& job, float* results) {
  constexpr float kLargest = std::numeric_limits<float>::max();
  const attention::PagedWidths width(attention);
  const int64_t rows = job.heads * job.rows;
  for (int64_t i = 0; i < rows; ++i, results += width.result) {
    float max = results[width.value], sum = results[width.value + 1];
    for (int64_t part = 1; part < job.parts; ++part) {
      const float* other = results + part * rows * width.result;
      const float most = std::max(max, other[width.value]), base = most == kHidden ? 0 : most;
      const float kept = std::exp(max - base), added = std::exp(other[width.value] - base);
      for (int64_t c = 0; c < width.value; c += kLanes)
        store(results + c, load(results + c) * kept + load(other + c) * added);
      sum = sum * kept + other[width.value + 1] * added;
      max = most;
    }
    const Row row(attention, job, job.first_head + i / job.rows, i % job.rows);
    if (attention.max != nullptr) {
      attention.max[row.offset_in_statistics()] = sum == 0 ? -kLargest : std::isnan(sum) ? sum : max;
      attention.sum[row.offset_in_statistics()] = sum == 0 ? kLargest : sum;
    }
    dispatch_float(attention.dtype, [&]<class T> {
      T* out = static_cast<T*>(attention.out.data) + row.offset_in(attention.out);
      for_each_vector(attention.out.size, [&](int64_t column, int64_t count) {
        store(out + column, sum == 0 ? Floats{} : load(results + column) / sum, count);
      });
    });
  }
}

}  // namespace pages
