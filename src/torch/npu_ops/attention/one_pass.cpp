// Hands a problem to our own forward kernel, which gives the true maximum with the output.

#include <ATen/ops/empty_permuted.h>

#include <array>
#include <cmath>
#include <functional>

#include "ops/attention/forward.h"
#include "ops/core/kernel.h"
#include "runtime/trace.h"
#include "torch/device/storage.h"
#include "torch/device/streams.h"
#include "torch/forward/twins.h"
#include "torch/npu_ops/attention/tile.h"
#include "torch/npu_ops/core/describe.h"
#include "torch/trace/accesses.h"

namespace anynpu::backend::attention::one_pass {
namespace {

using ops::AttentionForward;

constexpr std::string_view kOperator = "attention";
constexpr int64_t kMaxGpuHeadSize = 256;

Stream& stream_of(const Problem& problem) { return current_stream(problem.query.device().index()); }

int32_t narrowed(int64_t value) { return static_cast<int32_t>(value); }

AttentionForward::Heads heads_of(const at::Tensor& tensor) {
  check_readable(kOperator, tensor);
  // An axis of one element may have any stride, but the GPU wants an aligned one.
  const auto stride = [&](int axis) {
    return tensor.size(axis) == 1 ? tensor.size(3) : tensor.stride(axis);
  };
  return {.data = const_cast<void*>(tensor.const_data_ptr()),
          .item_stride = stride(0),
          .head_stride = stride(1),
          .token_stride = stride(2),
          .heads = narrowed(tensor.size(1)),
          .tokens = narrowed(tensor.size(2)),
          .size = narrowed(tensor.size(3))};
}

AttentionForward::Segment segment_of(const Tile& tile) {
  return {.first_item = narrowed(tile.items.begin),
          .items = narrowed(tile.items.size),
          .first_row = narrowed(tile.rows.begin),
          .rows = narrowed(tile.rows.size),
          .first_key = narrowed(tile.keys.begin),
          .keys = narrowed(tile.keys.size),
          .low = narrowed(std::max(tile.band.low, -tile.rows.size)),
          .high = narrowed(std::min(tile.band.high, tile.keys.size))};
}

// The output's axes are in the query's order, so that giving it the caller's layout copies nothing.
Result allocate(const Problem& problem, std::span<const Tile> tiles, int64_t value_size) {
  const at::Tensor& query = problem.query;
  std::array<int64_t, 4> order{0, 1, 2, 3};
  std::ranges::stable_sort(std::span(order).first(3), std::greater(),
                           [&](int64_t axis) { return query.stride(axis); });
  at::DimVector sizes{query.size(0), query.size(1), query.size(2), value_size};
  const at::Tensor out = at::empty_permuted(sizes, order, query.options());

  sizes.pop_back();
  if (problem.wants_copies) sizes.push_back(AttentionForward::kCopies);
  const Statistics statistics{query.new_empty(sizes, at::kFloat),
                              query.new_empty(sizes, at::kFloat)};

  int64_t rows = 0;
  for (const Tile& tile : tiles) rows += tile.items.size * tile.rows.size;
  if (rows < query.size(0) * query.size(2)) {
    out.zero_();
    statistics.max.fill_(-kLargest);
    statistics.sum.fill_(kLargest);
  }
  if (!problem.wants_copies) return {out, statistics};
  return {out, {statistics.max.select(3, 0), statistics.sum.select(3, 0)}, statistics};
}

void launch_masked(AttentionForward& kernel, const Problem& problem, std::span<const Tile> tiles,
                   Stream& stream) {
  check_readable(kOperator, problem.hidden);
  kernel.segment_count = 1;
  for (const Tile& tile : tiles) {
    const at::Tensor hidden = tile.scores_of(problem.hidden);
    kernel.hidden = static_cast<const uint8_t*>(hidden.const_data_ptr());
    for (int axis = 0; axis < 4; ++axis) {
      kernel.hidden_strides[axis] = hidden.size(axis) == 1 ? 0 : hidden.stride(axis);
    }
    kernel.segments[0] = segment_of(tile);
    ops::launch_kernel(kernel, kOperator, stream);
  }
}

void launch_banded(AttentionForward& kernel, std::span<const Tile> tiles, Stream& stream) {
  std::vector<AttentionForward::Segment> segments(tiles.size());
  std::ranges::transform(tiles, segments.begin(), segment_of);
  std::ranges::sort(segments, std::greater(), &AttentionForward::Segment::keys);
  for (std::span rest(segments); !rest.empty(); rest = rest.subspan(kernel.segment_count)) {
    kernel.segment_count = narrowed(std::min(std::ssize(rest), std::ssize(kernel.segments)));
    std::copy_n(rest.begin(), kernel.segment_count, kernel.segments.begin());
    ops::launch_kernel(kernel, kOperator, stream);
  }
}

}  // namespace

bool takes(const Problem& problem, std::span<const Tile> tiles) {
  const at::Tensor &query = problem.query, &value = problem.value;
  const auto scale = static_cast<float>(problem.scale);
  const int64_t size = std::max(query.size(3), value.size(3));
  if (tiles.empty() || problem.bias.defined() || problem.dropout_mask.defined() ||
      !(scale > 0 && std::isfinite(2 * scale)) || query.numel() == 0 || value.numel() == 0 ||
      std::max({query.numel() / query.size(3), value.size(2), size}) >
          AttentionForward::kMaxExtent) {
    return false;
  }
  Stream& stream = stream_of(problem);
  return stream.as_host() != nullptr ||
         (query.element_size() == 2 && size <= kMaxGpuHeadSize && !problem.hidden.defined() &&
          ops::instructions_of(stream) >= ops::Instructions::kHopper);
}

Result forward(const Problem& problem, std::span<const Tile> tiles) {
  Stream& stream = stream_of(problem);
  const bool on_host = stream.as_host() != nullptr;
  const auto aligned = [](const at::Tensor& heads) {
    return prepared(heads, aligned_head_size(heads.size(3)));
  };
  const at::Tensor query = aligned(problem.query), key = aligned(problem.key),
                   value = aligned(problem.value);
  Result result = allocate(problem, tiles, value.size(3));
  const at::Tensor counter = on_host ? at::Tensor() : query.new_empty({1}, at::kInt);

  AttentionForward kernel{.dtype = to_dtype(query.scalar_type()),
                          .items = narrowed(query.size(0)),
                          .query = heads_of(query),
                          .key = heads_of(key),
                          .value = heads_of(value),
                          .out = heads_of(result.out),
                          .scale = static_cast<float>(problem.scale),
                          .max = result.statistics.max.mutable_data_ptr<float>(),
                          .sum = result.statistics.sum.mutable_data_ptr<float>(),
                          .with_copies = problem.wants_copies,
                          .counter = on_host ? nullptr : counter.mutable_data_ptr<int32_t>()};
  if (trace::active()) {
    trace_launch(kOperator, stream, {query, key, value, problem.hidden},
                 {result.out, result.statistics.max, result.statistics.sum});
  }
  if (problem.hidden.defined()) {
    launch_masked(kernel, problem, tiles, stream);
  } else {
    launch_banded(kernel, tiles, stream);
  }

  if (on_host) {
    // The kernel holds bare pointers, so the queue must hold the memory.
    for (const at::Tensor& tensor : {query, key, value, problem.hidden, result.out,
                                     result.statistics.max, result.statistics.sum}) {
      if (tensor.defined()) retain_for_stream(twin_of(tensor.storage()), stream);
    }
  }
  if (value.size(3) != problem.value.size(3)) {
    result.out = result.out.narrow(3, 0, problem.value.size(3));
  }
  return result;
}

}  // namespace anynpu::backend::attention::one_pass
