// Weighted sums of windows of keys or values.

#include "torch/npu_ops/attention/pages.h"
#include "torch/npu_ops/cache/rows.h"
#include "torch/npu_ops/core/indices.h"
#include "torch/npu_ops/core/record.h"
#include "torch/npu_ops/sparse/native.h"

namespace anynpu::backend::sparse::native {
namespace {

// The plan of both passes of training.
struct Compression {
  explicit Compression(Op& op)
      : input(op.tensor("input")), weight(op.tensor("weight")), window(op) {
    op.check_tensor(input, kHalves);
    op.check_rank(input, 3);
    op.check_tensor(weight, {input.dtype}, {{window.size, input.shape[1]}});
    const Lengths lengths =
        Lengths::from_ends(op, "actual_seq_len", op.sizes("actual_seq_len"), input.shape[0]);
    for (const Range tokens : lengths.ranges()) {
      for (int64_t start = tokens.begin; start + window.size <= tokens.end();
           start += window.stride)
        starts.push_back(start);
    }
  }

  Shape out_shape() const { return input.shape.with_size(0, std::ssize(starts)); }

  Arg input, weight;
  Window window;
  std::vector<int64_t> starts;
};

void compress_windows(Op& op, Out out) {
  const Compression in(op);
  Op::result(out, in.input.dtype, in.out_shape());
  if (op.traces() || out.shape.empty()) return;

  const Tensor starts = attention::upload(in.starts, at::kLong, *in.input);
  const Tensor weights = in.weight->to(at::kFloat).unsqueeze(2);
  out = weights.new_zeros(plain(out.shape));
  for (int64_t i = 0; i < in.window.size; ++i)
    out->addcmul_(in.input->slice(0, i).index_select(0, starts), weights[i]);
}

void compress_windows_grad(Op& op, Out dinput, Out dweight) {
  const Compression in(op);
  const Arg grad = op.tensor("grad");
  op.check_tensor(grad, {in.input.dtype}, {in.out_shape()});
  Op::result(dinput, in.input.dtype, in.input.shape);
  Op::result(dweight, in.input.dtype, in.weight.shape);
  if (op.traces()) return;

  const Tensor dy = grad->to(at::kFloat);
  dinput = dy.new_zeros(in.input->sizes());
  dweight = dy.new_zeros(in.weight->sizes());
  if (grad.shape.empty()) return;
  const Tensor starts = attention::upload(in.starts, at::kLong, dy);
  for (int64_t i = 0; i < in.window.size; ++i) {
    dinput->slice(0, i).index_add_(0, starts, dy.mul(in.weight->select(0, i).unsqueeze(1)));
    dweight->select(0, i).copy_(
        dy.mul(in.input->slice(0, i).index_select(0, starts)).sum(at::IntArrayRef{0, 2}));
  }
}

void compress_last_windows(Op& op, Out result) {
  const Arg input = op.tensor("input"), weight = op.tensor("weight"), cache = op.tensor("cache");
  const Arg slots = op.tensor("slot_mapping"), table = op.tensor("block_table");
  const Window window(op);
  const int64_t page = check_count(op, "page_block_size");
  const Sizes given = op.sizes("actual_seq_len");
  const Lengths lengths{{given.begin(), given.end()}, std::ssize(given)};
  op.check_rank(input, 4);
  op.check_tensor(input, kHalves, {input.shape.with_size(1, page)});
  op.check(!input.shape.empty(), "input must not be empty, got shape ", input.shape);
  op.check_tensor(weight, {input.dtype}, {{window.size, input.shape[2]}});
  op.check_rank(cache, 3);
  op.check_tensor(cache, {input.dtype}, {cache.shape.before(1) + input.shape.from(2)});
  op.check_tensor(slots, {kInt32}, {{lengths.count}});
  attention::check_block_table(op, table, page, lengths);
  result = *cache;
  if (op.traces()) return;

  // Only a sequence whose last token completes a window has one to compress.
  std::vector<int64_t> items, places;
  for (int64_t item = 0; item < lengths.count; ++item) {
    const int64_t start = lengths[item] - window.size;
    if (start < 0 || start % window.stride != 0) continue;
    items.push_back(item);
    for (int64_t i = 0; i < window.size; ++i)
      places.push_back(item * table->size(1) * page + start + i);
  }
  if (items.empty()) return;
  const Tensor place = attention::upload(places, at::kLong, *input).view({-1, window.size});
  const Tensor block =
      checked_indices(op, table->take(place.floor_divide(page)), {.bound = input.shape[0]},
                      "block_table must name one of the cache's {bound} blocks, got {value}");
  const Tensor rows =
      input->index({block, place.remainder(page)}).mul(weight->to(at::kFloat).unsqueeze(2)).sum(1);
  cache::copy_rows(op, slots->take(attention::upload(items, at::kLong, *input)),
                   {{op.describe("the rows", rows.to(input->dtype())), cache}});
}

}  // namespace

const Operator kCompressGrad({
    .schema =
        "npu_nsa_compress_grad(Tensor grad, Tensor input, Tensor weight, int "
        "compress_block_size, int compress_stride, *, int[]? actual_seq_len=None) -> (Tensor, "
        "Tensor)",
    .summary = "The gradients of `input` and `weight`.",
    .examples = "half(n // 2, 2, 4), half(n + 2, 2, 4), half(4, 2), 4, 2, actual_seq_len=[n + 2]",
    .body = compress_windows_grad,
    .chips = kFromA2,
    .base_formats = kAllFamilies,
});

const Operator kCompress({
    .schema = "npu_nsa_compress(Tensor input, Tensor weight, int compress_block_size, int "
              "compress_stride, *, int[]? actual_seq_len=None) -> Tensor",
    .summary =
        "The weighted sum of each whole window of each sequence. The lengths are cumulative.",
    .examples = "half(n + 2, 2, 4).to(torch.float16), half(4, 2), 4, 2, actual_seq_len=[n + 2]",
    .body = compress_windows,
    .chips = kFromA2,
    .gradient = {.inputs = "input weight",
                 .saves = "input weight",
                 .formula = [](const Saved& s) -> Tensors {
                   return kCompressGrad({s.grad(), s["input"], s["weight"],
                                         s["compress_block_size"], s["compress_stride"],
                                         s["actual_seq_len"]});
                 }},
    .base_formats = kAllFamilies,
});

const Operator kCompressInfer({
    .schema = "npu_nsa_compress_infer.cache(Tensor input, Tensor weight, Tensor slot_mapping, int "
              "compress_block_size, int compress_stride, int page_block_size, *, Tensor? "
              "block_table=None, int[]? actual_seq_len=None, Tensor(a!) cache) -> Tensor(a!)",
    .summary = "For each paged sequence whose last token completes a window, writes that window's "
               "weighted sum to its slot of `cache`.",
    .examples = "half(4, 8, 2, 4), half(4, 2), order(n), 4, 2, 8, block_table=ints(4, n, 2), "
                "actual_seq_len=[10] * n, cache=half(16, 2, 4)",
    .body = compress_last_windows,
    .chips = kFromA2,
    .base_formats = kAllFamilies,
});

}  // namespace anynpu::backend::sparse::native
