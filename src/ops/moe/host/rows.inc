// The inner loops of rows.cpp, each for the tokens from `begin` up to `end`.

// Columns are taken a block at a time, which stays in registers.
inline constexpr int kVectors = 4;
inline constexpr int64_t kBlock = kVectors * kLanes;

// Whether an output is too large to be found in the cache by its reader, and has rows long enough
// that few of its cache lines are shared between them.
inline bool bypass_cache(int64_t rows, int64_t row_bytes) {
  return row_bytes >= 512 && rows * row_bytes >= (int64_t{16} << 20);
}

// Rows lie scattered, and each ends before the hardware has learnt to prefetch it.
template <class T>
inline void prefetch_block(const T* block) {
  for (size_t i = 0; i < kBlock; i += 64 / sizeof(T)) __builtin_prefetch(block + i, 0, 2);
}

// Calls `step(column, count)` for each block of a row. Only the last has fewer than kBlock columns,
// so that the others compile to straight code.
template <class Step>
[[gnu::flatten]] inline void for_each_block(int64_t width, const Step& step) {
  int64_t column = 0;
  for (; column + kBlock <= width; column += kBlock) step(column, kBlock);
  if (column < width) step(column, width - column);
}

// A live slot.
template <class T>
struct Term {
  const T* row;
  const T* bias;
  float weight;

  Floats load_at(int64_t column, int64_t count) const {
    const Floats values = load(row + column, count);
    return bias == nullptr ? values : values + load(bias + column, count);
  }
};

template <class T, class Kernel>
inline Term<T> make_term(const Kernel& kernel, int64_t slot, int64_t row) {
  const int64_t expert = kernel.bias.row(slot);
  return {static_cast<const T*>(kernel.rows) + row * kernel.width,
          expert < 0 ? nullptr : static_cast<const T*>(kernel.bias.values) + expert * kernel.width,
          kernel.weights ? kernel.weights[slot] : 1};
}

inline void spread_tokens(const moe::Spread& spread, std::span<const int32_t> owners, int64_t begin,
                          int64_t end) {
  const moe::Slots& slots = spread.slots;
  const int64_t bytes = spread.row_bytes;
  const bool uncached = bypass_cache(slots.rows, bytes);
  for (int64_t token = begin; token < end; ++token) {
    const char* from = static_cast<const char*>(spread.tokens) + token * bytes;
    for (int64_t slot = slots.first(token); slot < slots.first(token + 1); ++slot) {
      const int64_t row = slots.row(token, slot);
      if (row < 0 || owners[row] != slot) continue;
      char* to = static_cast<char*>(spread.out) + row * bytes;
      if (uncached) {
        copy_uncached(to, from, bytes);
      } else {
        std::memcpy(to, from, bytes);
      }
    }
  }
  finish_uncached();
}

template <class T>
void collect_terms(const moe::Combine& combine, int64_t token, std::vector<Term<T>>& terms) {
  const moe::Slots& slots = combine.slots;
  for (const void* residual : combine.residuals) {
    if (residual == nullptr) continue;
    terms.push_back({static_cast<const T*>(residual) + token * combine.width, nullptr, 1});
  }
  for (int64_t slot = slots.first(token); slot < slots.first(token + 1); ++slot) {
    const int64_t row = slots.row(token, slot);
    if (combine.probs) combine.probs(slot, row);
    if (row < 0) continue;
    const Term<T> term = make_term<T>(combine, slot, row);
    if (term.weight != 0 || !combine.skip_zero_weights) terms.push_back(term);
  }
}

template <class T>
void combine_tokens(const moe::Combine& combine, int64_t begin, int64_t end) {
  const int64_t width = combine.width;
  std::vector<Term<T>> terms;
  std::vector<Term<T>> next;
  collect_terms(combine, begin, next);
  for (int64_t token = begin; token < end; ++token) {
    terms.swap(next);
    next.clear();
    if (token + 1 < end) collect_terms(combine, token + 1, next);

    T* out = static_cast<T*>(combine.out) + token * width;
    for_each_block(width, [&](int64_t column, int64_t count) {
      for (const Term<T>& term : next) prefetch_block(term.row + column);
      Floats sums[kVectors] = {};
      for (const Term<T>& term : terms) {
        for (int64_t i = 0; i < count; i += kLanes) {
          sums[i / kLanes] += term.weight * term.load_at(column + i, count - i);
        }
      }
      for (int64_t i = 0; i < count; i += kLanes)
        store(out + column + i, sums[i / kLanes], count - i);
    });
  }
}

template <class T>
void spread_dot_tokens(const moe::SpreadDot& spread, std::span<const int32_t> owners, int64_t begin,
                       int64_t end) {
  const moe::Slots& slots = spread.slots;
  const int64_t width = spread.width;
  const int64_t bytes = width * static_cast<int64_t>(sizeof(T));
  const bool uncached = bypass_cache(slots.rows, bytes);
  std::vector<T> staged(width);
  for (int64_t token = begin; token < end; ++token) {
    const T* from = static_cast<const T*>(spread.tokens) + token * width;
    for (int64_t slot = slots.first(token); slot < slots.first(token + 1); ++slot) {
      const int64_t row = slots.row(token, slot);
      if (row < 0 || width == 0) {
        spread.dots.set(slot, 0);
        continue;
      }
      const Term<T> term = make_term<T>(spread, slot, row);
      const bool owned = owners[row] == slot;
      T* out = static_cast<T*>(spread.out) + row * width;
      T* to = owned && !uncached ? out : staged.data();
      Floats dots[kVectors] = {};
      for_each_block(width, [&](int64_t column, int64_t count) {
        for (int64_t i = 0; i < count; i += kLanes) {
          const Floats values = load(from + column + i, count - i);
          store(to + column + i, term.weight * values, count - i);
          dots[i / kLanes] += values * term.load_at(column + i, count - i);
        }
      });
      spread.dots.set(slot, sum_lanes((dots[0] + dots[1]) + (dots[2] + dots[3])));
      if (owned && uncached) copy_uncached(out, to, bytes);
    }
  }
  finish_uncached();
}
