// The lightning indexer's warm-up, in which it learns from attention to all earlier keys.

#include <ATen/ops/arange.h>

#include "runtime/rule_table.h"
#include "torch/npu_ops/attention/arguments.h"
#include "torch/npu_ops/attention/chunks.h"
#include "torch/npu_ops/core/record.h"

namespace anynpu::backend::sparse {
namespace {

using attention::Lengths;
using attention::part_of;
using attention::Range;

// Some queries of one sequence, and the keys that the last of them sees, among all tokens.
struct CausalBlock {
  Range rows, keys;

  // [rows, keys]
  Tensor hidden(const Tensor& like) const {
    const Tensor position = at::arange(keys.size, like.options().dtype(at::kLong));
    return position.gt(position.slice(0, keys.size - rows.size).unsqueeze(1));
  }
};

// The plan of both operators.
class DenseIndexer {
 public:
  explicit DenseIndexer(Op& op)
      : query(op.tensor("query_index")),
        key(op.tensor("key_index")),
        weights(op.tensor("weights")),
        op_(op) {
    const Arguments& given = op.arguments();
    const std::string_view layout =
        given["layout"].isNone() ? std::string_view("BSND") : given["layout"].toStringView();
    const bool packed = op.check_choice("layout", layout, {"BSND", "TND"}) == 1;
    op.check_tensor(query, kHalves);
    for (const Arg* each : {&query, &key}) {
      op.check_rank(*each, packed ? 3 : 4);
      op.check(!each->shape.empty(), each->name, " must not be empty, got shape ", each->shape);
    }
    op.check_tensor(key, {query.dtype}, {for_keys(1, query.shape[-1])});
    op.check_tensor(weights, {query.dtype, kFloat32}, {query.shape.before(-1)});
    rows_ = lengths_of("actual_seq_qlen", query);
    keys_ = lengths_of("actual_seq_klen", key);
    attention::check_scores(op, rows_, keys_, 1);
    for (int64_t i = 0; i < std::ssize(rows_.values); ++i) {
      op.check(rows_[i] <= keys_[i], "no sequence may have more queries than keys, got ", rows_[i],
               " and ", keys_[i]);
    }
    const int64_t mode = given["sparse_mode"].toOptional<int64_t>().value_or(3);
    op.check(mode == 3, "sparse_mode must be 3, got ", mode);
    for (const char* name : {"pre_tokens", "next_tokens"})
      op.unsupported(name, given[name].toOptional<int64_t>().value_or(INT64_MAX) < 65535,
                     "as a window");
    const Size heads = query.shape[-2];
    op.limit(rules::kSparseAttentionForm,
             op.traces() || (query.shape[-1] == 128 &&
                             (heads == 8 || heads == 16 || heads == 32 || heads == 64)),
             "got ", query);
  }

  Shape for_queries(Size heads, Size size) const {
    return query.shape.before(-2) + Shape{heads, size};
  }
  Shape for_keys(Size heads, Size size) const {
    return query.shape.before(-3) + Shape{key.shape[-3], heads, size};
  }
  // [B, heads, S] or [heads, T].
  Shape statistics_shape(Size heads) const {
    return query.shape.before(-3) + Shape{heads, query.shape[-3]};
  }

  // `heads` is how many scores a query has for each key.
  std::vector<CausalBlock> blocks(int64_t heads) const {
    std::vector<CausalBlock> all;
    const std::vector<Range> rows = rows_.ranges(), keys = keys_.ranges();
    for (size_t i = 0; i < rows.size(); ++i) {
      for (const Range chunk : attention::chunks(op_, rows[i].size, heads * keys[i].size)) {
        all.push_back({{rows[i].begin + chunk.begin, chunk.size},
                       {keys[i].begin, keys[i].size - rows[i].size + chunk.end()}});
      }
    }
    return all;
  }

  // In float32, with one axis of tokens.
  static Tensor by_token(In heads) { return heads->flatten(0, -3).to(at::kFloat); }

  Arg query, key, weights;

 private:
  Lengths lengths_of(std::string_view name, In tensor) const {
    const Sizes ends = op_.sizes(name);
    const Size length = tensor.shape[-3];
    if (tensor.rank() == 3) return Lengths::from_ends(op_, name, ends, length);
    for (int64_t i = 1; const Size end : ends) {
      op_.no_effect(name, end != length && end != length * i, "outside the layout TND");
      ++i;
    }
    return {{length}, tensor.shape[0]};
  }

  Op& op_;
  Lengths rows_, keys_;
};

// The indexer's inputs by token: [T, N, D], [T, D] and [T, 1, N].
struct IndexerScores {
  explicit IndexerScores(const DenseIndexer& in)
      : query(DenseIndexer::by_token(in.query)),
        key(DenseIndexer::by_token(in.key).squeeze(1)),
        weights(in.weights->flatten(0, -2).to(at::kFloat).unsqueeze(1)) {}

  // [rows, N, keys]
  Tensor active(const CausalBlock& block) const {
    return part_of(query, 0, block.rows).matmul(part_of(key, 0, block.keys).t()).relu_();
  }
  // [rows, keys]
  Tensor total(const CausalBlock& block, const Tensor& heads) const {
    return part_of(weights, 0, block.rows)
        .bmm(heads)
        .squeeze(1)
        .masked_fill_(block.hidden(key), -attention::kInfinity);
  }

  Tensor query, key, weights;
};

void dense_indexer_statistics(Op& op, Out max, Out sum) {
  const DenseIndexer in(op);
  for (Output* each : {&max, &sum}) Op::result(*each, kFloat32, in.statistics_shape(1));
  if (op.traces()) return;

  const IndexerScores scores(in);
  for (Output* each : {&max, &sum}) *each = scores.key.new_zeros({scores.query.size(0), 1});
  for (const CausalBlock& block : in.blocks(scores.query.size(1))) {
    const Tensor logits = scores.total(block, scores.active(block));
    const Tensor largest = part_of(*max, 0, block.rows).copy_(logits.amax(1, /*keepdim=*/true));
    part_of(*sum, 0, block.rows).copy_(logits.sub_(largest).exp_().sum(1, /*keepdim=*/true));
  }
}

// The mean over the heads of attention's weights.
class DenseTarget {
 public:
  DenseTarget(Op& op, const DenseIndexer& in)
      : query_(op.tensor("query")),
        key_(op.tensor("key")),
        query_rope_(op.tensor("query_rope")),
        key_rope_(op.tensor("key_rope")),
        max_(op.tensor("softmax_max")),
        sum_(op.tensor("softmax_sum")),
        scale_(op.arguments()["scale_value"].toDouble()) {
    for (const Arg* each : {&query_, &key_}) op.check_rank(*each, in.query.rank());
    const Size key_heads = key_.shape[-2];
    op.check(key_heads > 0 && heads() > 0 && heads() % key_heads == 0,
             "the query's heads must be a multiple of the key's, got ", query_, " and ", key_);
    const auto check_pair = [&](In rows, In keys) {
      op.check_rank(rows, in.query.rank());
      op.check_tensor(rows, {in.query.dtype}, {in.for_queries(heads(), rows.shape[-1])});
      op.check_tensor(keys, {in.query.dtype}, {in.for_keys(key_heads, rows.shape[-1])});
    };
    check_pair(query_, key_);
    if (query_rope_.present() || key_rope_.present()) check_pair(query_rope_, key_rope_);
    for (const Arg* each : {&max_, &sum_})
      op.check_tensor(*each, {kFloat32},
                      {in.statistics_shape(key_heads) + Shape{heads() / key_heads}});
  }

  Size heads() const { return query_.shape[-2]; }

  // Makes the queries [Nkv, T, G, D], the keys [Nkv, T, D] and the statistics [Nkv, T, G, 1].
  void prepare() {
    const auto whole = [](In part, In rope) {
      const Tensor heads = DenseIndexer::by_token(part).transpose(0, 1).unsqueeze(0);
      if (!rope.present()) return heads[0];
      return attention::with_rope(heads,
                                  DenseIndexer::by_token(rope).transpose(0, 1).unsqueeze(0))[0];
    };
    key_.value = whole(key_, key_rope_);
    const int64_t key_heads = key_->size(0);
    query_.value =
        whole(query_, query_rope_).unflatten(0, {key_heads, heads() / key_heads}).transpose(1, 2);
    for (Arg* each : {&max_, &sum_})
      each->value = each->value.movedim(-3, 0).flatten(1, -2).unsqueeze(3);
  }

  // [rows, keys]
  Tensor operator()(const CausalBlock& block) const {
    const Tensor rows = part_of(*query_, 1, block.rows);
    return rows.flatten(1, 2)
        .bmm(part_of(*key_, 1, block.keys).mT())
        .unflatten(1, {rows.size(1), rows.size(2)})
        .mul_(scale_)
        .sub_(part_of(*max_, 1, block.rows))
        .exp_()
        .div_(part_of(*sum_, 1, block.rows))
        .mean(at::IntArrayRef{0, 2})
        .masked_fill_(block.hidden(rows), 0);
  }

 private:
  Arg query_, key_, query_rope_, key_rope_, max_, sum_;
  double scale_;
};

void dense_indexer_kl_loss(Op& op, Out dquery, Out dkey, Out dweights, Out loss) {
  constexpr double kLeast = 1e-8;  // Of a probability whose logarithm is taken.
  const DenseIndexer in(op);
  DenseTarget target_of(op, in);
  const Arg max = op.tensor("softmax_max_index"), sum = op.tensor("softmax_sum_index");
  for (const Arg* each : {&max, &sum}) op.check_tensor(*each, {kFloat32}, {in.statistics_shape(1)});
  Op::result(dquery, in.query.dtype, in.query.shape);
  Op::result(dkey, in.key.dtype, in.key.shape);
  Op::result(dweights, in.weights.dtype, in.weights.shape);
  Op::result(loss, kFloat32, {1});
  if (op.traces()) return;

  target_of.prepare();
  const IndexerScores scores(in);
  const Tensor largest = max->reshape({-1, 1}), total = sum->reshape({-1, 1});
  dquery = in.query->new_zeros(scores.query.sizes());
  dkey = total.new_zeros(scores.key.sizes());
  dweights = total.new_zeros(scores.weights.mT().sizes());
  loss = total.new_zeros({1});
  for (const CausalBlock& block : in.blocks(scores.query.size(1) + target_of.heads())) {
    const Tensor target = target_of(block), active = scores.active(block);
    const Tensor guess = scores.total(block, active)
                             .sub_(part_of(largest, 0, block.rows))
                             .exp_()
                             .div_(part_of(total, 0, block.rows));
    loss->add_(target.clamp_min(kLeast).div_(guess.clamp_min(kLeast)).log_().mul_(target).sum());
    const Tensor grad = guess.sub_(target).unsqueeze(1);
    const Tensor products =
        part_of(scores.weights, 0, block.rows).mT().mul(grad).masked_fill_(active.eq(0), 0);
    part_of(*dweights, 0, block.rows).copy_(active.bmm(grad.mT()));
    part_of(*dquery, 0, block.rows).copy_(products.matmul(part_of(scores.key, 0, block.keys)));
    part_of(*dkey, 0, block.keys)
        .addmm_(products.flatten(0, 1).t(), part_of(scores.query, 0, block.rows).flatten(0, 1));
  }
}

constexpr const char* kDenseIndexerOptions =
    "SymInt[]? actual_seq_qlen=None, SymInt[]? actual_seq_klen=None, str? layout='BSND', int? "
    "sparse_mode=3, int? pre_tokens=9223372036854775807, int? next_tokens=9223372036854775807)";

}  // namespace

const Operator kDenseIndexerStatistics({
    .schema = {"npu_dense_lightning_indexer_softmax_lse(Tensor query_index, Tensor key_index, "
               "Tensor weights, *, ",
               kDenseIndexerOptions, " -> (Tensor, Tensor)"},
    .summary = "The maximum and the sum of the softmax of the indexer's scores, over all keys that "
               "each query sees.",
    .examples = "half(n, 3, 2, 8), half(n, 5, 1, 8), half(n, 3, 2)",
    .body = dense_indexer_statistics,
    .chips = kA2 | kA3,
});

const Operator kDenseIndexerKlLoss({
    .schema = {"npu_dense_lightning_indexer_grad_kl_loss(Tensor query, Tensor key, Tensor "
               "query_index, Tensor key_index, Tensor weights, Tensor softmax_max, Tensor "
               "softmax_sum, Tensor softmax_max_index, Tensor softmax_sum_index, float "
               "scale_value, *, Tensor? query_rope=None, Tensor? key_rope=None, ",
               kDenseIndexerOptions, " -> (Tensor, Tensor, Tensor, Tensor)"},
    .summary = "`npu_sparse_lightning_indexer_grad_kl_loss` over all keys that each query sees, "
               "with the statistics of `npu_dense_lightning_indexer_softmax_lse`.",
    .examples = "*(half(n, *shape, 4).to(torch.float16) for shape in [(3, 2), (5, 2), (3, 2), (5, "
                "1)]), half(n, 3, 2) / 4, full(n, 2, 3, 1), full(n, 2, 3, 1), full(n, 1, 3), "
                "full(n, 1, 3), 0.25",
    .body = dense_indexer_kl_loss,
    .chips = kA2 | kA3,
});

}  // namespace anynpu::backend::sparse
