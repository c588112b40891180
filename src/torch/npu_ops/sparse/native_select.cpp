// Attention to the blocks of keys that each query selects for each key head.

#include <ATen/ops/arange.h>

#include "torch/npu_ops/attention/page_table.h"
#include "torch/npu_ops/core/indices.h"
#include "torch/npu_ops/core/record.h"
#include "torch/npu_ops/sparse/native.h"
#include "torch/npu_ops/sparse/scores.h"

namespace anynpu::backend::sparse::native {
namespace {

// Each key head of each token counts as a query of its own, whose heads are that head's group.
class SelectedBlocks {
 public:
  SelectedBlocks(Op& op, const Operands& in)
      : op_(op),
        in_(in),
        given_(op.tensor("topk_indices")),
        size_(check_count(op, "select_block_size")),
        count_(check_count(op, "select_block_count")) {
    op.check_tensor(given_, {kInt32}, {{in.query.shape[0], in.key_heads, count_}});
    op.limit(rules::kSparseAttentionForm,
             op.traces() || (in.key_size == 192 && in.value_size == 128 &&
                             (in.table.present() ? size_ % 16 == 0 : size_ == 64 && count_ == 16)),
             "got ", in.key, ", ", in.value, " and ", count_, " blocks of ", size_);
  }

  // The members below need a real call, and this first.
  void place() {
    const int64_t tokens = in_.query.shape[0],
                  room = paged() ? in_.table->size(1) * in_.key->size(1) : 0;
    std::vector<int64_t> table(2 * tokens);
    const std::vector<Range> keys = paged() ? in_.keys.ranges(room) : in_.keys.ranges();
    for (size_t i = 0; const Range rows : in_.rows.ranges()) {
      std::fill_n(table.begin() + rows.begin, rows.size, keys[i].begin);
      std::fill_n(table.begin() + tokens + rows.begin, rows.size, keys[i++].size);
    }
    const Tensor both = attention::upload(table, at::kLong, *given_).view({2, tokens, 1, 1});
    first_ = both[0];
    length_ = both[1];
    const Tensor starts = given_->to(at::kLong).mul(size_);
    const Tensor inside = starts.ge(0).logical_and_(starts.le(length_));
    checked_indices(op_, given_->masked_fill(inside.logical_or(length_.eq(0)), -1), {.low = -1},
                    "topk_indices must be -1 or name a block of its sequence, got {value}");
    // The first -1 ends a list.
    starts_ = starts.where(inside.logical_not().cumsum(2).eq(0), length_);
    if (paged()) pages_.emplace(op_, in_.table, in_.key, in_.keys);
  }

  std::vector<Range> runs() const {
    const int64_t widest = in_.key_size + in_.value_size + in_.group();
    return attention::chunks(op_, in_.query.shape[0], in_.key_heads * count_ * size_ * widest);
  }

  // Of the rows that by_head() gives.
  Selection select(Range tokens) const {
    const Tensor position = part_of(starts_, 0, tokens)
                                .unsqueeze(3)
                                .add(at::arange(size_, starts_.options()))
                                .flatten(2);
    const Tensor hidden = position.ge(part_of(length_, 0, tokens));
    Tensor slot = position.add(part_of(first_, 0, tokens)).masked_fill_(hidden, 0);
    if (paged()) slot = pages_->slots(slot);
    const int64_t heads = in_.key_heads;
    return Selection(at::arange(heads, slot.options())
                         .unsqueeze(1)
                         .add(slot, heads)
                         .masked_fill_(hidden, -1)
                         .flatten(0, 1));
  }

  static Tensor by_head(In cache, Size size) { return cache->reshape({-1, 1, size}); }
  // Anything with the query's tokens and heads, as [T, Nkv, G, D].
  Tensor by_group(const Tensor& heads) const {
    return heads.reshape({in_.query.shape[0], in_.key_heads, in_.group(), -1});
  }
  // Some tokens of that, as [queries, G, D].
  static Tensor part(const Tensor& groups, Range tokens) {
    return part_of(groups, 0, tokens).flatten(0, 1);
  }

 private:
  bool paged() const { return in_.table.present(); }

  Op& op_;
  const Operands& in_;
  Arg given_;
  int64_t size_, count_;
  Tensor first_, length_;  // Of each token's sequence: [T, 1, 1].
  Tensor starts_;  // Of each block in its sequence. One that is not there starts at the end.
  std::optional<attention::PageTable> pages_;
};

// The statistics are written only if they are declared.
void attend_to_blocks(Op& op, const Operands& in, Out out, Out max, Out sum) {
  SelectedBlocks blocks(op, in);
  Op::result(out, in.query.dtype, in.out);
  if (op.traces()) return;

  blocks.place();
  for (Output* each : {&out, &max, &sum}) {
    if (each->present())
      *each = in.query->new_empty(plain(each->shape), to_scalar_type(each->dtype));
  }
  const Tensor query = blocks.by_group(*in.query);
  const Tensor key = SelectedBlocks::by_head(in.key, in.key_size);
  const Tensor value = SelectedBlocks::by_head(in.value, in.value_size);
  for (const Range tokens : blocks.runs()) {
    const auto write = [&](In result, const Tensor& values) {
      if (result.present()) SelectedBlocks::part(blocks.by_group(*result), tokens).copy_(values);
    };
    const Selection selection = blocks.select(tokens);
    const Tensor weights = selected_scores(SelectedBlocks::part(query, tokens).to(at::kFloat),
                                           selection.of(key).to(at::kFloat), in.scale, selection);
    const Tensor largest = weights.amax(2, /*keepdim=*/true).clamp_min_(-attention::kLargest);
    const Tensor total = weights.sub_(largest).exp_().sum(2, /*keepdim=*/true);
    total.masked_fill_(total.eq(0), attention::kLargest);
    // Ascend multiplies the values by weights of their own dtype.
    weights.copy_(weights.div_(total).to(value.dtype()));
    write(out, weights.bmm(selection.of(value).to(at::kFloat)));
    write(max, largest);
    write(sum, total);
  }
}

void select_attention(Op& op, Out out, Out max, Out sum) {
  const Operands in(op, "actual_seq_kvlen");
  for (Output* each : {&max, &sum}) Op::result(*each, kFloat32, in.out.with_size(2, 8));
  attend_to_blocks(op, in, out, max, sum);
}

void select_attention_infer(Op& op, Out out) {
  const std::string_view layout = op.arguments()["layout"].toStringView();
  op.check_choice("layout", layout, {"BSND", "BSH", "TND"});
  Output none;
  attend_to_blocks(op, Operands(op, "actual_seq_kvlen", layout), out, none, none);
}

void select_attention_grad(Op& op, Out dquery, Out dkey, Out dvalue) {
  const Operands in(op, "actual_seq_kvlen");
  SelectedBlocks blocks(op, in);
  const Arg grad = op.tensor("grad"), out = op.tensor("attention_out");
  const Arg max = op.tensor("softmax_max"), sum = op.tensor("softmax_sum");
  for (const Arg* each : {&grad, &out}) op.check_tensor(*each, {in.query.dtype}, {in.out});
  for (const Arg* each : {&max, &sum}) op.check_tensor(*each, {kFloat32}, {in.out.with_size(2, 8)});
  Op::result(dquery, in.query.dtype, in.query.shape);
  Op::result(dkey, in.query.dtype, in.key.shape);
  Op::result(dvalue, in.query.dtype, in.value.shape);
  if (op.traces()) return;

  blocks.place();
  const Tensor key = SelectedBlocks::by_head(in.key, in.key_size);
  const Tensor value = SelectedBlocks::by_head(in.value, in.value_size);
  dquery = in.query->new_empty(in.query->sizes());
  dkey = max->new_zeros({key.size(0), in.key_size});
  dvalue = max->new_zeros({key.size(0), in.value_size});
  for (const Range tokens : blocks.runs()) {
    const auto part = [&](In whole) {
      return SelectedBlocks::part(blocks.by_group(*whole), tokens);
    };
    const Selection selection = blocks.select(tokens);
    const Tensor queries = part(in.query).to(at::kFloat), dy = part(grad).to(at::kFloat);
    const Tensor keys = selection.of(key).to(at::kFloat);
    const Tensor weights = selected_scores(queries, keys, in.scale, selection)
                               .sub_(part(max).narrow(2, 0, 1))
                               .exp_()
                               .div_(part(sum).narrow(2, 0, 1));
    const Tensor score_grad = dy.bmm(selection.of(value).to(at::kFloat).mT())
                                  .sub_(dy.mul(part(out)).sum(2, /*keepdim=*/true))
                                  .mul_(weights)
                                  .mul_(in.scale);
    part(dquery).copy_(score_grad.bmm(keys));
    selection.add_to(*dkey, score_grad.mT().bmm(queries));
    selection.add_to(*dvalue, weights.mT().bmm(dy));
  }
}

constexpr const char* kSelectOptions =
    "Tensor topk_indices, float scale_value, int head_num, int select_block_size, int "
    "select_block_count, *, Tensor? atten_mask=None, int[]? actual_seq_qlen=None, int[]? "
    "actual_seq_kvlen=None) -> (Tensor, Tensor, Tensor)";

}  // namespace

const Operator kSelectAttentionGrad({
    .schema = {"npu_nsa_select_attention_grad(Tensor grad, Tensor query, Tensor key, Tensor value, "
               "Tensor attention_out, Tensor softmax_max, Tensor softmax_sum, ",
               kSelectOptions},
    .summary = "The gradients of `query`, `key` and `value`.",
    .examples = "half(n, 2, 8).to(torch.float16), half(n, 2, 8), half(16, 1, 8), half(16, 1, 8), "
                "half(n, 2, 8), full(n, 2, 8), full(n, 2, 8), ints(4, n, 1, 2), 0.1, 2, 4, 2, "
                "actual_seq_qlen=[n], actual_seq_kvlen=[16]",
    .body = select_attention_grad,
    .chips = kFromA2,
    .unsupported = "atten_mask",
    .base_formats = kAllFamilies,
});

const Operator kSelectAttention({
    .schema = {"npu_nsa_select_attention(Tensor query, Tensor key, Tensor value, ", kSelectOptions},
    .summary = "Attention to all keys of the blocks that `topk_indices` names, up to its first -1. "
               "Returns the output, and `softmax_max` and `softmax_sum` by token.",
    .examples = "half(n, 2, 8).to(torch.float16), half(16, 1, 8), half(16, 1, 8), ints(4, n, 1, "
                "2), 0.25, 2, 4, 2, actual_seq_qlen=[n], actual_seq_kvlen=[16]",
    .body = select_attention,
    .chips = kFromA2,
    .unsupported = "atten_mask",
    .gradient = {.inputs = "query key value",
                 .saves = "query key value topk_indices 0 1 2",
                 .formula = [](const Saved& s) -> Tensors {
                   return kSelectAttentionGrad(
                       {s.grad(), s["query"], s["key"], s["value"], s.result(0), s.result(1),
                        s.result(2), s["topk_indices"], s["scale_value"], s["head_num"],
                        s["select_block_size"], s["select_block_count"], s["atten_mask"],
                        s["actual_seq_qlen"], s["actual_seq_kvlen"]});
                 }},
    .base_formats = kAllFamilies,
});

const Operator kSelectAttentionInfer({
    .schema = "npu_nsa_select_attention_infer(Tensor query, Tensor key, Tensor value, Tensor "
              "topk_indices, float scale_value, int head_num, int key_value_head_num, int "
              "select_block_size, int select_block_count, int page_block_size, *, str "
              "layout='BSND', Tensor? atten_mask=None, Tensor? block_table=None, int[]? "
              "actual_seq_qlen=None, int[]? actual_seq_kvlen=None) -> Tensor",
    .summary = "`npu_nsa_select_attention` for one query of each paged sequence.",
    .examples = "half(n, 1, 2, 8), half(4, 8, 1, 8), half(4, 8, 1, 8), ints(3, n, 1, 2), 0.25, 2, "
                "1, 4, 2, 8, block_table=ints(4, n, 2), actual_seq_kvlen=[11] * n",
    .body = select_attention_infer,
    .chips = kFromA2,
    .unsupported = "atten_mask actual_seq_qlen",
    .base_formats = kAllFamilies,
});

}  // namespace anynpu::backend::sparse::native
