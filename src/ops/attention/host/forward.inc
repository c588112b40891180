// Each lane is a row of queries. Keys and values are then only broadcast, in the order in which
// they lie in memory, and the softmax needs nothing from other lanes.

#include "ops/attention/host/softmax.inc"

using attention::HostJob;
using attention::kBlockKeys;
using attention::kGroup;
using attention::Workspace;

static_assert(attention::kJobRows % kStripRows == 0);

// Some rows of a job. Their matrices are transposed: a line holds one column of all of the rows.
template <int kVectors>
class Strip {
 public:
  static constexpr int64_t kWidth = kVectors * kLanes;

  Strip(const AttentionForward& attention, const HostJob& job, const Workspace& space,
        int64_t first)
      : attention_(attention),
        segment_(*job.segment),
        job_(job),
        space_(space),
        row_(job.row + first),
        rows_(std::min(kWidth, job.rows - first)),
        queries_(space.queries.at(first * attention.key.size)),
        outputs_(space.outputs.at(first * space.value_size)),
        max_(space.max.at(first)),
        sum_(space.sum.at(first)) {}

  template <class T>
  void start() const {
    const int64_t size = attention_.key.size;
    if (rows_ < kWidth) std::fill_n(queries_, size * kWidth, 0.0F);
    for (int64_t row = 0; row < rows_; ++row) {
      const T* query = row_of<T>(attention_.query, row);
      for_each_vector(size, [&](int64_t column, int64_t count) {
        const Floats values = load(query + column, count);
        for (int64_t i = 0; i < count; ++i) queries_[(column + i) * kWidth + row] = values[i];
      });
    }
    std::fill_n(outputs_, space_.value_size * kWidth, 0.0F);
    std::fill_n(max_, kWidth, kHidden);
    std::fill_n(sum_, kWidth, 0.0F);
  }

  // The workspace holds `count` keys and values, from the segment's key `block` on.
  void add(int64_t block, int64_t count) const {
    const int64_t skipped = std::max<int64_t>(row_ + segment_.low - block, 0) / kGroup * kGroup;
    const int64_t keys = std::min(count, row_ + rows_ + segment_.high - block) - skipped;
    if (keys <= 0) return;

    const int64_t size = attention_.key.size, value_size = space_.value_size;
    for (int64_t key = 0; key < keys; key += kGroup) {
      multiply_strip<kGroup, kVectors>(space_.keys.at((skipped + key) * size), size, 1, queries_, size, nullptr,
              space_.scores.at(key * kWidth));
    }
    hide(block + skipped, keys);
    Floats factors[kVectors];
    softmax_of_strip<kVectors>(space_.scores.at(0), keys, attention_.scale, max_, sum_, factors);
    for (int64_t column = 0; column < value_size; column += kGroup) {
      multiply_strip<kGroup, kVectors>(space_.values.at(skipped * value_size + column), 1, value_size, space_.scores.at(0),
              keys, factors, outputs_ + column * kWidth);
    }
  }

  template <class T>
  void finish() const {
    constexpr float kLargest = std::numeric_limits<float>::max();
    const int64_t copies = attention_.with_copies ? AttentionForward::kCopies : 1;
    const int64_t head = (segment_.first_item + job_.item) * attention_.query.heads + job_.head;
    const int64_t first = head * attention_.query.tokens + segment_.first_row + row_;
    for (int64_t row = 0; row < rows_; ++row) {
      const float sum = sum_[row], factor = sum == 0 ? 0 : 1 / sum;
      const float max = std::isnan(sum) ? sum : max_[row] * attention_.scale;
      std::fill_n(attention_.max + (first + row) * copies, copies, sum == 0 ? -kLargest : max);
      std::fill_n(attention_.sum + (first + row) * copies, copies, sum == 0 ? kLargest : sum);

      T* out = row_of<T>(attention_.out, row);
      for_each_vector(attention_.out.size, [&](int64_t column, int64_t count) {
        Floats values{};
        for (int64_t i = 0; i < count; ++i) values[i] = outputs_[(column + i) * kWidth + row];
        store(out + column, values * factor, count);
      });
    }
  }

 private:
  template <class T>
  T* row_of(const AttentionForward::Heads& heads, int64_t row) const {
    return heads.token<T>(segment_.first_item + job_.item, job_.head,
                          segment_.first_row + row_ + row);
  }

  void hide(int64_t first_key, int64_t keys) const {
    const auto [item_step, head_step, row_step, key_step] = attention_.hidden_strides;
    for (int64_t key = 0; key < keys; ++key) {
      float* line = space_.scores.at(key * kWidth);
      const int64_t distance = first_key + key - row_;
      const int64_t begin = std::clamp<int64_t>(distance - segment_.high, 0, rows_);
      const int64_t end = std::clamp<int64_t>(distance - segment_.low + 1, 0, rows_);
      std::fill(line, line + begin, kHidden);
      std::fill(line + end, line + rows_, kHidden);
      if (attention_.hidden == nullptr) continue;

      const uint8_t* hidden = attention_.hidden + job_.item * item_step + job_.head * head_step +
                              row_ * row_step + (first_key + key) * key_step;
      uint8_t flags[kWidth] = {};
      for (int64_t row = begin; row < end; ++row) flags[row] = hidden[row * row_step];
      for (int64_t row = 0; row < kWidth; ++row) line[row] = flags[row] != 0 ? kHidden : line[row];
    }
  }

  const AttentionForward& attention_;
  const AttentionForward::Segment& segment_;
  const HostJob& job_;
  const Workspace& space_;
  int64_t row_, rows_;
  float *queries_, *outputs_, *max_, *sum_;
};

// Converts `count` tokens to lines of `width`, and pads the lines and their number with zeros.
template <class T>
void widen(const AttentionForward::Heads& heads, const T* from, int64_t count, int64_t width,
           float* to) {
  for (int64_t token = 0; token < count; ++token, from += heads.token_stride, to += width) {
    for_each_vector(heads.size, [&](int64_t column, int64_t some) {
      store(to + column, load(from + column, some), some);
    });
    std::fill(to + heads.size, to + width, 0.0F);
  }
  std::fill_n(to, (kGroup - count % kGroup) % kGroup * width, 0.0F);
}

template <class T>
void attend(const AttentionForward& attention, const HostJob& job, const Workspace& space) {
  const auto for_each_strip = [&](const auto& step) {
    for (int64_t first = 0; first < job.rows; first += kStripRows) {
      if (job.rows - first <= kLanes) return step(Strip<1>(attention, job, space, first));
      step(Strip<kStripVectors>(attention, job, space, first));
    }
  };
  const AttentionForward::Segment& segment = *job.segment;
  const int64_t item = segment.first_item + job.item;
  const int64_t head = job.head / (attention.query.heads / attention.key.heads);
  const int64_t end = std::min<int64_t>(job.row + job.rows + segment.high, segment.keys);

  for_each_strip([&](const auto& strip) { strip.template start<T>(); });
  for (int64_t block = std::max<int64_t>(job.row + segment.low, 0); block < end;
       block += kBlockKeys) {
    const int64_t count = std::min(kBlockKeys, end - block), token = segment.first_key + block;
    widen(attention.key, attention.key.token<T>(item, head, token), count, attention.key.size,
          space.keys.at(0));
    widen(attention.value, attention.value.token<T>(item, head, token), count, space.value_size,
          space.values.at(0));
    for_each_strip([&](const auto& strip) { strip.add(block, count); });
  }
  for_each_strip([&](const auto& strip) { strip.template finish<T>(); });
}
