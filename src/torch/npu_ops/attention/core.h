#pragma once

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <cstdint>
#include <limits>
#include <vector>

// The one computation behind every attention operator. Nothing here checks its arguments.
namespace anynpu::backend::attention {

inline constexpr double kLargest = std::numeric_limits<float>::max();
inline constexpr double kInfinity = std::numeric_limits<double>::infinity();

struct Range {
  int64_t begin = 0;
  int64_t size = 0;

  int64_t end() const { return begin + size; }
  bool operator==(const Range&) const = default;
};

// Query i sees key j if `low <= j - i <= high`.
struct Band {
  static constexpr int64_t kUnbounded = int64_t{1} << 40;

  int64_t low = -kUnbounded;
  int64_t high = kUnbounded;

  Band shifted(int64_t by) const { return {low + by, high + by}; }
};

// Some queries and the keys that they attend to. Each item of the range is a sequence of its own.
struct Sequence {
  Range items;
  Range rows;
  Range keys;
};

// It has a bit for each score of each sequence, in turn.
struct Dropout {
  double keep_prob = 1;
  at::Tensor mask;  // Without one, the bits are drawn where they are used.
  int64_t seed = 0;
  int64_t offset = 0;
  at::Tensor state;  // In a graph, those two as int64 on the device.

  explicit operator bool() const { return keep_prob < 1; }
};

// softmax(scale * query @ key^T + bias_scale * bias) @ value.
struct Problem {
  at::Tensor query;  // [B, N, Sq, D]
  at::Tensor key;    // [B, Nkv, Skv, D]
  at::Tensor value;  // [B, Nkv, Skv, Dv]
  double scale = 1;
  // In ascending order, without overlap. Queries that are in none of them see no keys.
  std::vector<Sequence> sequences;

  Band band;
  bool band_ends_at_last_key = false;  // It is aligned to the bottom right, not the top left.

  // Optional, with the axes [sequence, head, query, key], counted from the sequence's start. The
  // first three may be broadcast.
  at::Tensor hidden;
  at::Tensor bias;
  double bias_scale = 1;

  at::Tensor sink;  // Optional, [N]: one more logit for the denominator.

  Dropout dropout;

  // Otherwise Statistics::max may be any value that gives the right logsumexp, which can cost less.
  bool needs_true_max = false;
  bool wants_copies = false;  // See Result::copies.
  bool wants_bias_grad = true;
};

// The softmax of a row is exp(score - max) / sum. Both are float32 [B, N, Sq]. A row without keys
// has -kLargest and kLargest.
struct Statistics {
  at::Tensor max;
  at::Tensor sum;

  at::Tensor logsumexp() const { return max.add(sum.log()); }
};

struct Result {
  at::Tensor out;  // [B, N, Sq, Dv], with any strides.
  Statistics statistics;
  // If they are wanted and come for free: the same as contiguous [B, N, Sq, 8], 8 times each value.
  Statistics copies;
};

struct Gradients {
  at::Tensor query, key, value, bias, sink;
};

Result forward(const Problem& problem);
// Gives the sink its share of each row's weight. forward() does this itself.
void add_sink(const Problem& problem, Result& result);

// The statistics and `out` may be those of a larger softmax, over more keys than the problem has.
Gradients backward(const Problem& problem, const at::Tensor& out, const Statistics& statistics,
                   const at::Tensor& grad);

// The values on the device of `like`, without waiting for its stream.
at::Tensor upload(c10::IntArrayRef values, c10::ScalarType dtype, const at::Tensor& like);

}  // namespace anynpu::backend::attention
