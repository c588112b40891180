// Attention to compressed keys, whose weights rank the blocks of the original keys.

#include "torch/npu_ops/attention/page_table.h"
#include "torch/npu_ops/attention/training.h"
#include "torch/npu_ops/core/record.h"
#include "torch/npu_ops/sparse/native.h"

namespace anynpu::backend::sparse::native {
namespace {

using attention::kInfinity;
using attention::kLargest;

// Which windows overlap a block of keys, and by how much.
class Ranking {
 public:
  explicit Ranking(const Op& op)
      : window(op),
        block(check_count(op, "select_block_size")),
        count(check_count(op, "select_block_count")) {
    op.check(window.size % window.stride == 0 && block % window.stride == 0 && window.size <= block,
             "compress_stride must divide compress_block_size and select_block_size, of which the "
             "first is at most the second, got ",
             window.stride, ", ", window.size, " and ", block);
  }

  void check_blocks(const Op& op, Size blocks) const {
    op.check(count <= blocks, "select_block_count must be at most the ", blocks,
             " blocks of a sequence, got ", count);
  }

  void prepare(const Tensor& like) {
    const int64_t reach = window.size / window.stride, span = step() + reach - 1;
    std::vector<int64_t> overlaps;
    overlaps.reserve(span);
    for (int64_t i = 0; i < span; ++i) overlaps.push_back(std::min({i + 1, span - i, reach}));
    overlaps_ = attention::upload(overlaps, at::kLong, like).to(at::kFloat);
  }

  // Block j has the windows `step * (j + 1) - a - b`, for each a below `step`, and each b below the
  // strides of a window. [..., windows] gives [..., blocks].
  Tensor importance(const Tensor& weights, int64_t blocks) const {
    const int64_t span = overlaps_.numel(), before = span - step();
    at::DimVector sizes(weights.sizes());
    sizes.back() = blocks * step() + before + 1;
    const Tensor padded = weights.new_zeros(sizes);
    const int64_t used = std::min(weights.size(-1), sizes.back() - before);
    padded.narrow(-1, before, used).copy_(weights.narrow(-1, 0, used));
    return padded.slice(-1, 1).unfold(-1, span, step()).mul(overlaps_).sum(-1);
  }

  // [Nkv, rows, blocks] gives [rows, Nkv, count]. Of equals, the first comes first.
  Tensor best(const Tensor& importance) const {
    return importance.argsort(/*stable=*/true, 2, /*descending=*/true)
        .narrow(2, 0, count)
        .transpose(0, 1);
  }

  int64_t step() const { return block / window.stride; }

  Window window;
  int64_t block, count;

 private:
  Tensor overlaps_;
};

// Attention of some queries of one sequence, in float32.
struct Attended {
  // `query` is [rows, N, D], and `key` and `value` are [Nkv, keys, D].
  Attended(const Operands& in, const Tensor& query, const Tensor& key, const Tensor& value,
           const Tensor& hidden) {
    const int64_t rows = query.size(0), keys = key.size(1);
    const Tensor grouped =
        query.transpose(0, 1).to(at::kFloat).reshape({in.key_heads, -1, in.key_size});
    const Tensor scores = grouped.bmm(key.mT()).mul_(in.scale).view({in.heads, rows, keys});
    if (hidden.defined()) scores.masked_fill_(hidden, -kInfinity);
    max = scores.amax(2, /*keepdim=*/true).clamp_min_(-kLargest);
    sum = scores.sub_(max).exp_().sum(2, /*keepdim=*/true);
    scores.div_(sum.clamp_min(1));
    sum.masked_fill_(sum.eq(0), kLargest);
    out =
        scores.view({in.key_heads, -1, keys}).bmm(value).view({in.heads, rows, -1}).transpose(0, 1);
    weights = scores.view({in.key_heads, in.group(), rows, keys}).sum(1);
  }

  Tensor out;       // [rows, N, Dv]
  Tensor max, sum;  // [N, rows, 1]
  Tensor weights;   // [Nkv, rows, keys], summed over each group of heads.
};

void attend_and_rank(Op& op, Out out, Out indices, Out max, Out sum) {
  const Operands in(op, "actual_cmp_seq_kvlen");
  Ranking ranking(op);
  const Arg mask = op.tensor("atten_mask"), forced = op.tensor("topk_mask");
  const Lengths blocks = Lengths::from_ends(op, "actual_sel_seq_kvlen",
                                            op.sizes("actual_sel_seq_kvlen"), in.key.shape[0]);
  attention::check_scores(op, in.rows, blocks, in.heads);
  for (int64_t i = 0; i < blocks.count; ++i) {
    if (in.rows[i] == 0) continue;
    op.check(in.keys[i] > 0, "actual_cmp_seq_kvlen must give keys to each sequence with queries");
    ranking.check_blocks(op, blocks[i]);
  }
  op.check_optional(mask, {kBool, kUInt8}, {{in.rows.longest(), in.keys.longest()}});
  op.check_optional(forced, {kBool, kUInt8}, {{in.rows.longest(), blocks.longest()}});
  op.limit(rules::kSparseAttentionForm,
           ranking.window.size == 32 && ranking.window.stride == 16 && ranking.block == 64 &&
               ranking.count == 16,
           "it takes windows of 32 at a stride of 16, and selects 16 blocks of 64, got ",
           ranking.window.size, ", ", ranking.window.stride, ", ", ranking.count, " and ",
           ranking.block);
  const Size tokens = in.query.shape[0];
  Op::result(out, in.query.dtype, in.out);
  Op::result(indices, kInt32, {tokens, in.key_heads, ranking.count});
  for (Output* each : {&max, &sum}) Op::result(*each, kFloat32, {tokens, in.heads, 8});
  if (op.traces()) return;

  for (Output* each : {&out, &indices})
    *each = in.query->new_zeros(plain(each->shape), to_scalar_type(each->dtype));
  max = in.query->new_full(plain(max.shape), -kLargest, at::kFloat);
  sum = max->neg();
  ranking.prepare(*in.query);
  const std::vector<Range> all_keys = in.keys.ranges();
  for (int64_t i = -1; const Range rows : in.rows.ranges()) {
    const Range keys = all_keys[++i];
    const Tensor key = part_of(*in.key, 0, keys).transpose(0, 1).to(at::kFloat);
    const Tensor value = part_of(*in.value, 0, keys).transpose(0, 1).to(at::kFloat);
    const int64_t each = in.heads * keys.size + 2 * in.key_heads * blocks[i] * ranking.step();
    for (const Range chunk : attention::chunks(op, rows.size, each)) {
      const Range tokens_here{rows.begin + chunk.begin, chunk.size};
      const auto corner = [&](In flags, int64_t columns) {
        return flags.present() ? part_of(*flags, 0, chunk).narrow(1, 0, columns).ne(0) : Tensor();
      };
      // As in npu_fusion_attention, each sequence has one [N, S] block of statistics.
      const auto statistic = [&](In whole) {
        return part_of(part_of(*whole, 0, rows).view({in.heads, rows.size, 8}), 1, chunk);
      };
      const Attended found(in, part_of(*in.query, 0, tokens_here), key, value,
                           corner(mask, keys.size));
      part_of(*out, 0, tokens_here).copy_(found.out);
      statistic(max).copy_(found.max);
      statistic(sum).copy_(found.sum);
      const Tensor importance = ranking.importance(found.weights, blocks[i]);
      if (forced.present()) importance.masked_fill_(corner(forced, blocks[i]), kInfinity);
      part_of(*indices, 0, tokens_here).copy_(ranking.best(importance));
    }
  }
}

Tensors attend_and_rank_formula(const Saved& s) {
  const torch::jit::Stack grads =
      attention::kFusionAttentionGrad.by_name([&](std::string_view name) -> c10::IValue {
        if (name == "dy") return s.grad();
        if (name == "input_layout") return "TND";
        if (name == "attention_in") return s.result(0);
        if (name == "softmax_max") return s.result(2);
        if (name == "softmax_sum") return s.result(3);
        if (name == "sparse_mode") return 1;
        return s[name == "actual_seq_kvlen" ? "actual_cmp_seq_kvlen" : name];
      });
  return {grads[0].toTensor(), grads[1].toTensor(), grads[2].toTensor()};
}

void decode_and_rank(Op& op, Out out, Out indices) {
  const std::string_view layout = op.arguments()["layout"].toStringView();
  op.check_choice("layout", layout, {"TND", "BSND"});
  const Operands in(op, "actual_cmp_seq_kvlen", layout);
  Ranking ranking(op);
  std::vector<int64_t> blocks;
  for (const int64_t windows : in.keys.values) {
    op.check(windows > 0, "actual_cmp_seq_kvlen must give keys to each sequence, got ", windows);
    const int64_t tokens = (windows - 1) * ranking.window.stride + ranking.window.size;
    ranking.check_blocks(op, blocks.emplace_back((tokens + ranking.block - 1) / ranking.block));
  }
  Op::result(out, in.query.dtype, in.out);
  Op::result(indices, kInt32, in.out.before(-2) + Shape{in.key_heads, ranking.count});
  if (op.traces()) return;

  out = in.query->new_empty({in.rows.count, in.heads, in.value_size});
  indices = in.query->new_empty({in.rows.count, in.key_heads, ranking.count}, at::kInt);
  ranking.prepare(*in.query);
  const attention::PageTable pages(op, in.table, in.key, in.keys);
  const Tensor query = in.query->flatten(0, -3);
  for (int64_t i = 0; i < in.keys.count; ++i) {
    const Attended found(in, query.narrow(0, i, 1), pages.sequence(in.key, i, in.key_heads),
                         pages.sequence(in.value, i, in.key_heads), {});
    out->narrow(0, i, 1).copy_(found.out);
    const Tensor importance = ranking.importance(found.weights, blocks[i]);
    importance.slice(2, 0, 1).fill_(kInfinity);
    importance.slice(2, -2).fill_(kInfinity);
    indices->narrow(0, i, 1).copy_(ranking.best(importance));
  }
}

}  // namespace

const Operator kCompressAttention({
    .schema = "npu_nsa_compress_attention(Tensor query, Tensor key, Tensor value, float "
              "scale_value, int head_num, int compress_block_size, int compress_stride, int "
              "select_block_size, int select_block_count, *, Tensor? topk_mask=None, Tensor? "
              "atten_mask=None, int[]? actual_seq_qlen=None, int[]? actual_cmp_seq_kvlen=None, "
              "int[]? actual_sel_seq_kvlen=None) -> (Tensor, Tensor, Tensor, Tensor)",
    .summary = "Attention to compressed keys. Returns the output, the best blocks for each query "
               "and key head, `softmax_max` and `softmax_sum`. Blocks that `topk_mask` sets come "
               "first.",
    .examples = "half(n, 2, 8).to(torch.float16), half(8, 1, 8), half(8, 1, 8), 0.25, 2, 32, 16, "
                "32, 2, actual_seq_qlen=[n], actual_cmp_seq_kvlen=[8], actual_sel_seq_kvlen=[4]",
    .body = attend_and_rank,
    .chips = kFromA2,
    .gradient = {.inputs = "query key value",
                 .saves = "query key value atten_mask 0 2 3",
                 .formula = attend_and_rank_formula},
    .base_formats = kAllFamilies,
});

const Operator kCompressAttentionInfer({
    .schema = "npu_nsa_compress_attention_infer(Tensor query, Tensor key, Tensor value, float "
              "scale_value, int head_num, int key_value_head_num, int select_block_size, int "
              "select_block_count, int page_block_size, int compress_block_size, int "
              "compress_stride, *, str layout='TND', Tensor? atten_mask=None, Tensor? "
              "block_table=None, Tensor? topk_mask=None, int[]? actual_seq_qlen=None, int[]? "
              "actual_cmp_seq_kvlen=None, int[]? actual_sel_seq_kvlen=None) -> (Tensor, Tensor)",
    .summary = "`npu_nsa_compress_attention` for one query of each paged sequence. The first block "
               "and the last two always come first.",
    .examples = "half(n, 2, 8), half(4, 8, 8), half(4, 8, 8), 0.25, 2, 1, 32, 4, 8, 32, 16, "
                "block_table=ints(4, n, 2), actual_cmp_seq_kvlen=[12] * n",
    .body = decode_and_rank,
    .chips = kFromA2,
    .unsupported = "atten_mask topk_mask actual_seq_qlen actual_sel_seq_kvlen",
    .base_formats = kAllFamilies,
});

}  // namespace anynpu::backend::sparse::native
