// The inner loops of rows.cpp, each for the tokens from `begin` up to `end`.

// Columns are taken a block at a time, which stays in registers.
inline constexpr int64_t kPairSize = 2 * kLanes;
inline constexpr int64_t kBlock = 2 * kPairSize;
using Block = std::array<Pair, 2>;

// Calls `step(column, count)` for each block of the columns [begin, end). All but the last have a
// constant count, and so compile to straight code.
template <class Step>
[[gnu::flatten]] inline void for_each_block(int64_t begin, int64_t end, const Step& step) {
  for (; begin + kBlock <= end; begin += kBlock)
    step(begin, std::integral_constant<int64_t, kBlock>());
  if (begin < end) step(begin, end - begin);
}

template <class T>
inline Block load_block(const T* from, int64_t count) {
  return {load_pair(from, count),
          count > kPairSize ? load_pair(from + kPairSize, count - kPairSize) : Pair{}};
}

// `uncached` needs blocks that start from the beginning of a cache line.
template <class T>
inline void store_block(T* to, const Block& block, int64_t count, bool uncached) {
  if (uncached && count == kBlock) {
    store_pair_uncached(to, block[0]);
    store_pair_uncached(to + kPairSize, block[1]);
    return;
  }
  store_pair(to, block[0], count);
  if (count > kPairSize) store_pair(to + kPairSize, block[1], count - kPairSize);
}

// The block of `operation` applied to the vectors of the others.
template <class Operation, class... Blocks>
inline Block map(const Operation& operation, const Blocks&... blocks) {
  return {Pair{operation(blocks[0][0]...), operation(blocks[0][1]...)},
          Pair{operation(blocks[1][0]...), operation(blocks[1][1]...)}};
}

// Rows lie scattered, and each ends before the hardware has learnt to prefetch it.
template <class T>
inline void prefetch_block(const T* block) {
  for (size_t i = 0; i < kBlock; i += kCacheLine / sizeof(T)) __builtin_prefetch(block + i);
}

// Whether an output is too large to be found in the cache by its reader, and has rows long enough
// that few of its cache lines are shared between them.
inline bool bypass_cache(int64_t rows, int64_t row_bytes) {
  return row_bytes >= 512 && rows * row_bytes >= (int64_t{8} << 20);
}

inline bool starts_cache_line(const void* row) {
  return reinterpret_cast<uintptr_t>(row) % kCacheLine == 0;
}

// The partial cache lines at a row's ends take ordinary stores, and a miss there holds up all the
// uncached ones behind it.
inline void prefetch_shared_lines(const void* row, int64_t bytes) {
  const char* end = static_cast<const char*>(row) + bytes;
  if (!starts_cache_line(row)) __builtin_prefetch(row, 1);
  if (!starts_cache_line(end)) __builtin_prefetch(end - 1, 1);
}

// A live slot.
template <class T>
struct Term {
  const T* row;
  const T* bias;
  float weight;

  Block load_at(int64_t column, int64_t count) const {
    const Block values = load_block(row + column, count);
    if (bias == nullptr) return values;
    return map([&](Floats a, Floats b) { return a + b; }, values, load_block(bias + column, count));
  }
};

template <class T, class Kernel>
inline Term<T> make_term(const Kernel& kernel, int64_t slot, int64_t row) {
  const int64_t expert = kernel.bias.row(slot);
  return {static_cast<const T*>(kernel.rows) + row * kernel.width,
          expert < 0 ? nullptr : static_cast<const T*>(kernel.bias.values) + expert * kernel.width,
          kernel.weights ? kernel.weights[slot] : 1};
}

// `owners` may be empty if no two slots name one row.
inline void spread_tokens(const moe::Spread& spread, std::span<const int32_t> owners, int64_t begin,
                          int64_t end) {
  const moe::Slots& slots = spread.slots;
  const int64_t bytes = spread.row_bytes;
  const bool uncached = bypass_cache(slots.rows, bytes);
  const auto* tokens = static_cast<const char*>(spread.tokens);

  // A row is copied once the next one's source is known, which it prefetches.
  char* to = nullptr;
  const char* from = nullptr;
  const auto copy_pending = [&](const char* next) {
    if (to == nullptr) return;
    if (uncached) {
      copy_uncached(to, from, bytes, next);
    } else {
      std::memcpy(to, from, bytes);
    }
  };
  for (int64_t token = begin; token < end; ++token) {
    for (int64_t slot = slots.first(token); slot < slots.first(token + 1); ++slot) {
      const int64_t row = slots.row(token, slot);
      if (row < 0 || (!owners.empty() && owners[row] != slot)) continue;
      char* next_to = static_cast<char*>(spread.out) + row * bytes;
      if (uncached) prefetch_shared_lines(next_to, bytes);
      copy_pending(tokens + token * bytes);
      from = tokens + token * bytes;
      to = next_to;
    }
  }
  copy_pending(from);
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

// How far ahead the sums prefetch. Wider vectors use up a row sooner.
inline constexpr int64_t kLeadBytes = std::max<int64_t>(512, 64 * kLanes);

// Meanwhile it prefetches the blocks that are `lead` columns further on.
template <class T>
inline Block sum_block(std::span<const Term<T>> terms, int64_t column, int64_t count,
                       int64_t lead = 0) {
  Block sums{};
  for (const Term<T>& term : terms) {
    if (lead > 0) prefetch_block(term.row + column + lead);
    sums = map([&](Floats sum, Floats values) { return sum + term.weight * values; }, sums,
               term.load_at(column, count));
  }
  return sums;
}

// Loading part of a block is slow, so this sums whole ones and keeps the columns [begin, end).
template <class T>
[[gnu::flatten]] void sum_edge(std::span<const Term<T>> terms, int64_t begin, int64_t end,
                               int64_t width, T* out) {
  for (; begin < end; begin += kBlock) {
    const int64_t start = std::clamp<int64_t>(width - kBlock, 0, begin);
    T sums[kBlock];
    store_block(sums, sum_block(terms, start, std::min(width, kBlock)), kBlock, false);
    std::copy_n(sums + (begin - start), std::min(end - begin, kBlock), out + begin);
  }
}

template <class T>
[[gnu::flatten]] void sum_terms(std::span<const Term<T>> terms, std::span<const Term<T>> next,
                                int64_t width, T* out, bool large) {
  const int64_t head = large ? -reinterpret_cast<uintptr_t>(out) % kCacheLine / sizeof(T) : 0;
  const bool uncached = large && starts_cache_line(out + head);
  const int64_t lead = std::min<int64_t>(kLeadBytes / sizeof(T), width);
  sum_edge(terms, 0, head, width, out);
  int64_t column = head;
  for (; column + kBlock <= width; column += kBlock) {
    const int64_t past_end = column + lead - width;
    if (past_end >= 0) {
      for (const Term<T>& term : next) prefetch_block(term.row + past_end);
    }
    const Block sums = sum_block(terms, column, kBlock, past_end < 0 ? lead : 0);
    store_block(out + column, sums, kBlock, uncached);
  }
  sum_edge(terms, column, width, width, out);
}

template <class T>
void combine_tokens(const moe::Combine& combine, int64_t begin, int64_t end) {
  const bool large = bypass_cache(combine.slots.tokens, combine.width * size_of(combine.dtype));
  std::vector<Term<T>> terms;
  std::vector<Term<T>> next;
  if (begin < end) collect_terms(combine, begin, next);
  for (int64_t token = begin; token < end; ++token) {
    terms.swap(next);
    next.clear();
    if (token + 1 < end) collect_terms(combine, token + 1, next);
    T* out = static_cast<T*>(combine.out) + token * combine.width;
    sum_terms<T>(terms, next, combine.width, out, large);
  }
  finish_uncached();
}

// The work of one live slot in a SpreadDot.
template <class T>
struct Product {
  int64_t slot;
  int64_t row;
  const T* token;
  Term<T> term;
  T* out;  // Null if another slot owns the row.
};

template <class T>
float weigh_and_dot(const Product<T> own, const Product<T> next, int64_t begin, int64_t end,
                    bool uncached) {
  Block dots{};
  for_each_block(begin, end, [=, &dots](int64_t column, auto count) {
    prefetch_block(next.term.row + column);
    if (next.token != own.token) prefetch_block(next.token + column);
    const Block values = load_block(own.token + column, count);
    dots = map([&](Floats dot, Floats a, Floats b) { return dot + a * b; }, dots, values,
               own.term.load_at(column, count));
    if (own.out == nullptr) return;
    store_block(own.out + column, map([&](Floats a) { return own.term.weight * a; }, values), count,
                uncached);
  });
  return sum_lanes((dots[0][0] + dots[0][1]) + (dots[1][0] + dots[1][1]));
}

template <class T>
void spread_dot_tokens(const moe::SpreadDot& spread, std::span<const int32_t> owners, int64_t begin,
                       int64_t end) {
  const moe::Slots& slots = spread.slots;
  const int64_t width = spread.width;
  const bool large = bypass_cache(slots.rows, width * size_of(spread.dtype));
  const bool uncached = large && starts_cache_line(spread.out);

  // A product runs once the next is known, whose rows it prefetches.
  std::optional<Product<T>> pending;
  const auto run_pending = [&](const Product<T>& next) {
    // Up to the row's first whole cache line. No address counts, as it would change the sum's
    // order.
    constexpr int64_t kLine = kCacheLine / sizeof(T);
    const int64_t head = large ? (kLine - pending->row * width % kLine) % kLine : 0;
    const float dot = head > 0 ? weigh_and_dot(*pending, next, 0, head, false) : 0;
    spread.dots.set(pending->slot, dot + weigh_and_dot(*pending, next, head, width, uncached));
  };
  for (int64_t token = begin; token < end; ++token) {
    for (int64_t slot = slots.first(token); slot < slots.first(token + 1); ++slot) {
      const int64_t row = slots.row(token, slot);
      if (row < 0 || width == 0) {
        spread.dots.set(slot, 0);
        continue;
      }
      const Product<T> product{
          slot, row, static_cast<const T*>(spread.tokens) + token * width,
          make_term<T>(spread, slot, row),
          owners[row] == slot ? static_cast<T*>(spread.out) + row * width : nullptr};
      if (uncached && product.out != nullptr) prefetch_shared_lines(product.out, width * sizeof(T));
      if (pending) run_pending(product);
      pending = product;
    }
  }
  if (pending) run_pending(*pending);
  finish_uncached();
}
