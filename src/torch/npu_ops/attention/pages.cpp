#include "torch/npu_ops/attention/pages.h"

#include <ATen/ops/constant_pad_nd.h>

#include <bit>

#include "ops/attention/paged.h"
#include "torch/npu_ops/attention/kernel_heads.h"
#include "torch/npu_ops/attention/tile.h"
#include "torch/npu_ops/core/indices.h"
#include "torch/npu_ops/quant/arithmetic.h"

namespace anynpu::backend::attention {
namespace paged {
namespace {

using Kernel = ops::PagedAttention;

constexpr int64_t kMaxExtent = ops::AttentionForward::kMaxExtent;
constexpr int64_t kGpuAlignment = 8;  // In elements.
constexpr int64_t kLongRows = 128;
constexpr std::string_view kBlockRule =
    "block_table must name one of the cache's {bound} blocks, got {value}";
constexpr std::string_view kLengthRule =
    "a sequence must have between 0 and the {bound} tokens that there is room for, got {value}";

int64_t step_of(const Tensor& tensor, int64_t axis) {
  return tensor.size(axis) == 1 ? 0 : tensor.stride(axis);
}

int64_t channels_of(const Tensor& blocks) {
  return blocks.size(-1) * (blocks.dim() == 5 ? blocks.size(2) : 1);
}

// Whether the engine's kernel can take the last axis as it lies.
bool is_in_reach(const Op& op, const Tensor& tensor) {
  if (step_of(tensor, -1) > 1 || (tensor.size(-1) > 1 && tensor.stride(-1) == 0)) return false;
  if (op.on_host()) return true;
  int64_t all =
      tensor.size(-1) | static_cast<int64_t>(reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) /
                                             tensor.element_size());
  for (int64_t axis = 0; axis < tensor.dim() - 1; ++axis) all |= step_of(tensor, axis);
  return all % kGpuAlignment == 0;
}

bool fits_gpu(const Op& op, const Problem& problem, const Pages& pages) {
  for (const Pages::Cache* cache : {&pages.key, &pages.key_rope, &pages.value}) {
    const Tensor& blocks = cache->blocks;
    if (!blocks.defined()) continue;
    if (!is_in_reach(op, blocks)) return false;
    if (blocks.dim() == 5 && !std::has_single_bit<uint64_t>(blocks.size(4))) return false;
  }
  return problem.query.size(3) <= Kernel::kMaxGpuKeySize &&
         channels_of(pages.value.blocks) <= Kernel::kMaxGpuValueSize;
}

Kernel::Parameter describe_parameter(Op& op, const Tensor& values) {
  if (!values.defined()) return {};
  return {{op.address_of(values), to_dtype(values.scalar_type())},
          step_of(values, 0),
          step_of(values, 2),
          step_of(values, 1),
          step_of(values, 3)};
}

Kernel::Cache describe_cache(Op& op, const Pages::Cache& given) {
  if (!given.blocks.defined()) return {};
  Tensor blocks = given.blocks;
  const bool spaced = blocks.size(-1) > 1 && blocks.stride(-1) != 1;
  if (spaced) {
    // Each channel is a tile.
    if (blocks.dim() == 5) blocks = blocks.transpose(2, 3).flatten(3);
    blocks = blocks.transpose(2, 3).unsqueeze(4);
  }
  const bool tiled = blocks.dim() == 5;
  return {.data = op.address_of(blocks),
          .dtype = to_dtype(blocks.scalar_type()),
          .size = bounded(channels_of(blocks)),
          .run = tiled ? bounded(blocks.size(4)) : 0,
          .block_stride = step_of(blocks, 0),
          .head_stride = step_of(blocks, 1),
          .token_stride = step_of(blocks, -2),
          .run_stride = tiled ? step_of(blocks, 2) : 0,
          .scale = describe_parameter(op, given.scale),
          .offset = describe_parameter(op, given.offset)};
}

Kernel::Scores describe_scores(Op& op, const Tensor& scores) {
  if (!scores.defined()) return {};
  return {op.address_of(scores),
          {step_of(scores, 0), step_of(scores, 1), step_of(scores, 2), scores.stride(3)}};
}

void launch(Op& op, const Problem& problem, const Pages& pages, const Result& result) {
  const Tensor query = is_in_reach(op, problem.query)
                           ? problem.query
                           : problem.query.clone(at::MemoryFormat::Contiguous);
  const auto written = [&](const Tensor& tensor) {
    return tensor.defined() ? op.in_place(op.describe("out", tensor), 0).tensor.data : nullptr;
  };
  const ops::Strided table = op.strided(op.describe("block_table", pages.table), 1);
  const Tensor& blocks = pages.key.blocks;
  Kernel kernel{.dtype = to_dtype(query.scalar_type()),
                .query = describe_heads(query, op.address_of(query)),
                .out = describe_heads(result.out, written(result.out)),
                .kv_heads = bounded(blocks.size(1)),
                .key = describe_cache(op, pages.key),
                .key_rope = describe_cache(op, pages.key_rope),
                .value = describe_cache(op, pages.value),
                .scale = static_cast<float>(problem.scale),
                .table = table.tensor.as<int32_t>(),
                .table_stride = table.strides[0],
                .blocks = static_cast<int32_t>(std::min<int64_t>(blocks.size(0), INT32_MAX)),
                .block_size = static_cast<int32_t>(blocks.size(-2)),
                .lengths = op.dense("the lengths", pages.lengths).as<int32_t>(),
                .low = bounded(problem.band.low),
                .high = bounded(problem.band.high),
                .band_ends_at_last_key = problem.band_ends_at_last_key,
                .bias = describe_scores(op, problem.bias),
                .hidden = describe_scores(op, problem.hidden),
                .max = static_cast<float*>(written(result.statistics.max)),
                .sum = static_cast<float*>(written(result.statistics.sum))};

  for (std::span rest(problem.sequences); !rest.empty();
       rest = rest.subspan(kernel.sequence_count)) {
    kernel.first_sequence += kernel.sequence_count;
    kernel.sequence_count = bounded(std::min<int64_t>(std::ssize(rest), Kernel::kMaxSequences));
    bool has_rows = false;
    for (int32_t i = 0; i < kernel.sequence_count; ++i) {
      const auto& [items, rows, keys] = rest[i];
      kernel.sequences[i] = {bounded(items.begin), bounded(rows.begin), bounded(rows.size),
                             bounded(keys.size)};
      has_rows |= rows.size > 0;
    }
    if (!has_rows) continue;
    if (!op.on_host()) {
      const int64_t floats = ops::plan_parts(kernel);
      kernel.parts = floats > 0 ? op.scratch<float>(floats) : nullptr;
    }
    kernel.report_block = op.reporter(kBlockRule);
    if (pages.lengths.defined()) kernel.report_length = op.reporter(kLengthRule);
    op.launch(kernel);
  }
}

// Hopper's kernel for training is the faster one for such sequences, if the cache is a plain one.
bool is_long(const Sequence& sequence) { return sequence.rows.size >= kLongRows; }

bool suits_training_kernel(const Op& op, const Problem& problem, const Pages& pages) {
  const Tensor& blocks = pages.key.blocks;
  return !op.on_host() && std::ranges::any_of(problem.sequences, is_long) && blocks.dim() == 4 &&
         pages.value.blocks.dim() == 4 && blocks.size(2) % kLongRows == 0 &&
         !pages.key.scale.defined() && !pages.value.scale.defined() &&
         !pages.key_rope.blocks.defined() && !pages.lengths.defined() && !problem.bias.defined() &&
         !problem.hidden.defined() && pages.table.is_contiguous() &&
         pages.table.numel() * blocks.size(2) <= kMaxExtent;
}

// Returns the problem without the rows that it has computed.
Problem attend_with_long_sequences(Op& op, Problem problem, const Pages& pages,
                                   const Result& result) {
  problem.key = pages.key.blocks;
  problem.value = pages.value.blocks;
  const int64_t room = pages.table.size(1) * problem.key.size(2);
  for (int64_t i = 0; Sequence& sequence : problem.sequences) sequence.keys.begin = i++ * room;
  std::vector<Tile> tiles = tiles_of(problem);
  std::erase_if(tiles,
                [](const Tile& tile) { return !is_long(tile) || tile.rows != tile.whole.rows; });
  if (!one_pass::takes(problem, tiles)) return problem;
  one_pass::forward_by_table(problem, tiles, op.dense("block_table", pages.table).as<int32_t>(),
                             op.reporter(kBlockRule), result);
  for (const Tile& tile : tiles) problem.sequences[tile.first_sequence].rows.size = 0;
  return problem;
}

// For what the CUDA kernel does not take: copies the blocks out, sequence after sequence.
Result attend_to_copies(Op& op, Problem problem, const Pages& pages) {
  const int64_t block_size = pages.key.blocks.size(-2), columns = pages.table.size(1);
  const int64_t items = problem.query.size(0), tokens = problem.query.size(2);
  const auto lengths = pages.lengths.defined() ? op.read(pages.lengths) : std::vector<int64_t>();
  std::vector<int64_t> cells;
  for (int64_t i = 0; i < std::ssize(problem.sequences); ++i) {
    auto& [item, rows, keys] = problem.sequences[i];
    const int64_t length = lengths.empty() ? keys.size : lengths[i];
    if (length < 0 || length > keys.size)
      throw reported_error(op.name(), kLengthRule, length, keys.size);
    keys = {std::ssize(cells) * block_size, length};
    rows.begin += std::exchange(item.begin, 0) * tokens;
    for (int64_t at = 0; at * block_size < length; ++at) cells.push_back(i * columns + at);
  }
  const Tensor places = upload(cells, at::kLong, pages.table);
  const Tensor named = checked_indices(op, pages.table.flatten().index_select(0, places),
                                       {.bound = pages.key.blocks.size(0)}, kBlockRule);
  const auto for_copies = [&](const Tensor& values) {
    if (!values.defined() || (values.size(0) == 1 && values.size(2) == 1)) return values;
    return at::constant_pad_nd(values.flatten(1), {0, columns * block_size - values.size(2)})
        .reshape({-1, block_size})
        .index_select(0, places)
        .view({1, 1, std::ssize(cells) * block_size, 1});
  };
  const auto copied = [&](const Pages::Cache& cache) {
    const Tensor all = cache.blocks.movedim(-2, 1);
    // As bytes, since PyTorch does not index 8-bit floats everywhere.
    Tensor heads = all.element_size() == 1
                       ? all.view(at::kByte).index_select(0, named).view(all.scalar_type())
                       : all.index_select(0, named);
    heads = heads.flatten(3).flatten(0, 1).transpose(0, 1).unsqueeze(0);
    if (!cache.scale.defined()) return heads;
    return dequantize(heads.to(at::kFloat), for_copies(cache.scale), for_copies(cache.offset),
                      at::kFloat)
        .to(problem.query.scalar_type());
  };
  problem.query = as_one_item(problem.query);
  problem.key = copied(pages.key);
  problem.value = copied(pages.value);
  if (pages.key_rope.blocks.defined()) problem.key = with_rope(problem.key, copied(pages.key_rope));
  return from_one_item(forward(problem), items, tokens);
}

}  // namespace
}  // namespace paged

void check_block_table(const Op& op, In table, Size block_size, const Lengths& lengths) {
  op.check_tensor(table, {kInt32});
  op.check_rank(table, 2);
  op.check(table.shape[0] >= lengths.count, "block_table must have a row for each of the ",
           lengths.count, " sequences, got shape ", table.shape);
  op.check_between("the block size", block_size, 1, INT32_MAX);
  const Size room = table.shape[1] * block_size;
  for (const Size length : lengths.values) {
    op.check(length >= 0 && length <= room, "a sequence must have between 0 and the ", room,
             " tokens that block_table has room for, got ", length);
  }
}

Statistics attend_to_pages(Op& op, const Problem& problem, const Pages& pages, const Tensor& out,
                           bool wants_statistics) {
  const Tensor& query = problem.query;
  int64_t rows = 0, extent = std::ranges::max(query.sizes());
  for (const Sequence& sequence : problem.sequences) {
    rows += sequence.rows.size;
    if (!pages.lengths.defined()) extent = std::max(extent, sequence.keys.size);
  }
  op.check_between("the longest sequence or axis", std::max(extent, out.size(3)), 0,
                   paged::kMaxExtent);
  if (!op.on_host() && !paged::fits_gpu(op, problem, pages)) {
    const Result result = paged::attend_to_copies(op, problem, pages);
    out.copy_(result.out);
    return result.statistics;
  }

  Result result{paged::is_in_reach(op, out) ? out : out.new_empty(out.sizes())};
  Statistics& statistics = result.statistics;
  const bool has_long = paged::suits_training_kernel(op, problem, pages);
  if (wants_statistics || problem.sink.defined() || has_long) {
    statistics = {query.new_empty(query.sizes().slice(0, 3), at::kFloat),
                  query.new_empty(query.sizes().slice(0, 3), at::kFloat)};
  }
  if (rows < query.size(0) * query.size(2)) {
    result.out.zero_();
    if (statistics.max.defined())
      statistics = {statistics.max.fill_(-kLargest), statistics.sum.fill_(kLargest)};
  }
  if (has_long) {
    paged::launch(op, paged::attend_with_long_sequences(op, problem, pages, result), pages, result);
  } else {
    paged::launch(op, problem, pages, result);
  }
  if (problem.sink.defined()) add_sink(problem, result);
  if (!result.out.is_same(out)) out.copy_(result.out);
  return statistics;
}

}  // namespace anynpu::backend::attention
