// How a job reads its queries, masks and caches.

inline void load_floats(DType dtype, const void* from, int64_t first, int64_t size, float* to) {
  dispatch_float(dtype, [&]<class T> {
    for_each_vector(size, [&](int64_t column, int64_t count) {
      store(to + column, load(static_cast<const T*>(from) + first + column, count), count);
    });
  });
}

// One row of a job.
class Row {
 public:
  Row(const PagedAttention& attention, const PagedJob& job, int64_t key_head, int64_t row)
      : attention_(attention), job_(job), sequence_(attention.sequences[job.sequence]) {
    const int64_t group = attention.query.heads / attention.kv_heads;
    token_ = (job.first_row + row) / group;
    head_ = key_head * group + (job.first_row + row) % group;
  }

  int64_t offset_in(const AttentionForward::Heads& heads) const {
    return sequence_.item * heads.item_stride + head_ * heads.head_stride +
           (sequence_.first_row + token_) * heads.token_stride;
  }
  int64_t offset_in_statistics() const {
    const AttentionForward::Heads& query = attention_.query;
    return (int64_t{sequence_.item} * query.heads + head_) * query.tokens + sequence_.first_row +
           token_;
  }

  int64_t first_key() const { return token_ + job_.shift + attention_.low; }
  int64_t end_key() const { return token_ + job_.shift + attention_.high + 1; }

  // Scaled, and padded with zeros.
  void load_query(float* to, int64_t width) const {
    const AttentionForward::Heads& query = attention_.query;
    load_floats(attention_.dtype, query.data, offset_in(query), query.size, to);
    for (int64_t i = 0; i < query.size; ++i) to[i] *= attention_.scale;
    std::fill(to + query.size, to + width, 0.0F);
  }

  // Applies the bias, the mask and the band to the scores of `count` keys from `first` on.
  void mask(int64_t first, int64_t count, float* scores, int64_t step) const {
    if (const PagedAttention::Scores& bias = attention_.bias; bias.data != nullptr) {
      dispatch_float(attention_.dtype, [&]<class T> {
        const T* values = static_cast<const T*>(bias.data) + offset_in(bias, first);
        for (int64_t i = 0; i < count; ++i)
          scores[i * step] += static_cast<float>(values[i * bias.strides[3]]);
      });
    }
    if (const PagedAttention::Scores& hidden = attention_.hidden; hidden.data != nullptr) {
      const uint8_t* flags = static_cast<const uint8_t*>(hidden.data) + offset_in(hidden, first);
      for (int64_t i = 0; i < count; ++i)
        scores[i * step] = flags[i * hidden.strides[3]] != 0 ? kHidden : scores[i * step];
    }
    for (int64_t i = 0; i < std::min(first_key() - first, count); ++i) scores[i * step] = kHidden;
    for (int64_t i = std::max<int64_t>(end_key() - first, 0); i < count; ++i)
      scores[i * step] = kHidden;
  }

 private:
  int64_t offset_in(const PagedAttention::Scores& scores, int64_t key) const {
    return (attention_.first_sequence + job_.sequence) * scores.strides[0] +
           head_ * scores.strides[1] + token_ * scores.strides[2] + key * scores.strides[3];
  }

  const PagedAttention& attention_;
  const PagedJob& job_;
  const PagedAttention::Sequence& sequence_;
  int64_t token_, head_;
};

// Whether Row::mask() may change a score of these keys.
inline bool needs_masks(const PagedAttention& attention, const PagedJob& job,
                        const KeyPlaces& places) {
  return attention.bias.data != nullptr || attention.hidden.data != nullptr ||
         Row(attention, job, 0, job.rows - 1).first_key() > places.first ||
         Row(attention, job, 0, 0).end_key() < places.first + places.count;
}

// Converts one head of some keys to lines of floats in the workspace.
class Widener {
 public:
  Widener(const PagedAttention& attention, const PagedJob& job, const PagedWorkspace& space,
          const KeyPlaces& places, int64_t head)
      : attention_(attention),
        space_(space),
        places_(places),
        sequence_(attention.first_sequence + job.sequence),
        head_(head) {}

  const float* keys() const {
    widen(attention_.key, space_.keys.at(0), space_.width.key);
    if (attention_.key_rope.data != nullptr)
      widen(attention_.key_rope, space_.keys.at(attention_.key.size), space_.width.key);
    return space_.keys.at(0);
  }

  // After keys(). Returns the lines and their width.
  std::pair<const float*, int64_t> values() const {
    if (values_are_in_keys()) return {space_.keys.at(0), space_.width.key};
    widen(attention_.value, space_.values.at(0), space_.width.value);
    return {space_.values.at(0), space_.width.value};
  }

 private:
  bool values_are_in_keys() const {
    const PagedAttention::Cache &key = attention_.key, &value = attention_.value;
    return key.data == value.data && !value.scale.values && value.size <= key.size &&
           key.run == value.run && key.run_stride == value.run_stride &&
           key.block_stride == value.block_stride && key.head_stride == value.head_stride &&
           key.token_stride == value.token_stride;
  }

  void widen(const PagedAttention::Cache& cache, float* lines, int64_t width) const {
    if (cache.dtype == DType::kInt8) return widen<int8_t>(cache, lines, width);
    if (cache.dtype == DType::kFloat8E4M3) return widen<uint8_t>(cache, lines, width);
    dispatch_float(cache.dtype, [&]<class T> { widen<T>(cache, lines, width); });
  }

  template <class T>
  void widen(const PagedAttention::Cache& cache, float* line, int64_t width) const {
    const int64_t size = cache.size, run = cache.run == 0 ? size : cache.run;
    // The next keys are most often in the same block.
    const uintptr_t ahead = places_.count * cache.token_stride * sizeof(T);
    for (int64_t i = 0; i < places_.count; ++i, line += width) {
      const float *scales = space_.scales.at(0), *offsets = space_.offsets.at(0);
      if constexpr (sizeof(T) == 1) {
        load_parameter(cache.scale, i, size, space_.scales.at(0));
        load_parameter(cache.offset, i, size, space_.offsets.at(0));
      }
      if (places_.blocks[i] < 0) {
        std::fill_n(line, size, 0.0F);
        continue;
      }
      const T* from = static_cast<const T*>(cache.data) + places_.offset(cache, head_, i);
      for (int64_t done = 0; done < size; done += run, from += cache.run_stride) {
        for_each_vector(std::min(run, size - done), [=](int64_t column, int64_t count) {
          __builtin_prefetch(reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(from + column) + ahead), 0, 2);
          const int64_t at = done + column;
          if constexpr (sizeof(T) == 1) {
            const Floats codes = load_codes(from + column, count) + load(offsets + at, count);
            store(line + at, codes * load(scales + at, count), count);
          } else {
            store(line + at, load(from + column, count), count);
          }
        });
      }
    }
  }

  static Floats load_codes(const int8_t* from, int64_t count) { return load_int8(from, count); }

  // float8_e4m3. With its fields where float16 has them, it is 256 times too small.
  static Floats load_codes(const uint8_t* from, int64_t count) {
    Float16 halves[kLanes] = {};
    for (int64_t i = 0; i < count; ++i) {
      const int size = from[i] & 0x7F;
      halves[i].bits = static_cast<uint16_t>((from[i] & 0x80) << 8 | (size == 0x7F ? 0x7E00 : size << 7));
    }
    return load(halves) * 256;
  }

  // The values for key i, in place of those of the key before.
  void load_parameter(const PagedAttention::Parameter& given, int64_t i, int64_t size,
                         float* line) const {
    if (i > 0 && given.token_stride == 0) return;
    const int64_t first = sequence_ * given.sequence_stride + head_ * given.head_stride +
                          (places_.first + i) * given.token_stride;
    if (given.channel_stride == 0) {
      const Floats value = splat(given.values ? given.values[first] : 0.0F);
      for (int64_t c = 0; c < size; c += kLanes) store(line + c, value);
    } else if (given.channel_stride == 1) {
      load_floats(given.values.dtype, given.values.data, first, size, line);
    } else {
      for (int64_t c = 0; c < size; ++c) line[c] = given.values[first + c * given.channel_stride];
    }
  }

  const PagedAttention& attention_;
  const PagedWorkspace& space_;
  const KeyPlaces& places_;
  int64_t sequence_, head_;
};
