// The lightning indexers, which pick each query's keys.

#include <ATen/ops/arange.h>
#include <ATen/ops/constant_pad_nd.h>

#include "ops/sparse/ranks.h"
#include "torch/npu_ops/core/record.h"
#include "torch/npu_ops/sparse/batch.h"
#include "torch/npu_ops/sparse/indexer_training.h"

namespace anynpu::backend::sparse {
namespace {

class Indexer {
 public:
  // `codes` is the dtype of 8-bit queries and keys, which have scales.
  Indexer(Op& op, std::optional<DType> codes)
      : op_(op),
        codes_(codes),
        batch_(op, {query_, key_, layout_named(op, "layout_query"), layout_named(op, "layout_key"),
                    op.tensor("actual_seq_lengths_query"), op.tensor("actual_seq_lengths_key")}) {
    const Size heads = batch_.heads(), size = query_.shape[-1];
    op.check_tensor(key_, {query_.dtype}, {batch_.for_keys({1, size})});
    op.check_between("sparse_count", count_, 1, INT32_MAX);
    if (codes) {
      op.check_tensor(weights_, kHalves, {batch_.for_queries({heads})});
      op.check_tensor(query_scale_, {kFloat16, kFloat32}, {batch_.for_queries({heads})});
      op.check_tensor(key_scale_, {query_scale_.dtype}, {batch_.for_keys({1})});
    } else {
      op.check_tensor(weights_, {query_.dtype, kFloat32}, {batch_.for_queries({heads})});
    }
    if (!op.traces()) check_limits();
  }

  const Batch& batch() const { return batch_; }
  Shape shape() const { return batch_.for_queries({1, count_}); }

  // The ranks of the best keys, in descending order, go to take(queries, ranks).
  void run(c10::function_ref<void(Range, const Tensor&)> take) {
    batch_.place();
    const Tensor query = query_->contiguous(), weights = weights_->contiguous();
    const Tensor scale = codes_ ? query_scale_->contiguous() : Tensor();
    ops::RankKeys kernel{.width = batch_.capacity(), .size = query.size(-1), .keys = rows_of(key_)};
    if (codes_) {
      const Tensor bytes = at::arange(256, query.options().dtype(at::kInt)).to(at::kByte);
      kernel.codes = op_.dense("the codes", decoded(op_, bytes, *codes_)).as<float>();
      kernel.scales = rows_of(key_scale_);
    }
    const int64_t each = 2 * (kernel.width + batch_.heads() * kernel.size);
    for (const Range chunk : batch_.chunks(each)) {
      Tensor heads = batch_.part(query, chunk);
      if (codes_) heads = decoded(op_, heads, *codes_).mul_(batch_.part(scale, chunk).unsqueeze(2));
      const Tensor ranks = rank(kernel, chunk, heads, batch_.part(weights, chunk));
      take(chunk, std::get<0>(ranks.topk(std::min(count_, kernel.width))));
    }
  }

 private:
  void check_limits() const {
    const int64_t heads = batch_.heads();
    batch_.limit(query_.shape[-1] == 128 && heads <= 64 &&
                     (!ops::chip_is(k950) || heads == 64 || (heads <= 32 && heads % 8 == 0)),
                 "got ", query_);
    batch_.limit(count_ <= 2048 || (!codes_ && count_ <= 8192 && count_ % 1024 == 0),
                 "got sparse_count ", count_);
    batch_.limit(weights_.dtype != kFloat32 || !ops::chip_is(k950),
                 "the 950 takes no float32 weights");
    if (!codes_) return;
    const bool narrow = weights_.dtype == kFloat16 && query_scale_.dtype == kFloat16;
    const bool wide = weights_.dtype == kBFloat16 && query_scale_.dtype == kFloat32;
    batch_.limit((narrow && codes_ != kHiFloat8) || (wide && codes_ != kInt8), "got ", *codes_,
                 " with weights in ", weights_.dtype, " and scales in ", query_scale_.dtype);
  }

  ops::RankKeys::Rows rows_of(In tensor) const {
    const ops::Strided rows = op_.strided(tensor, tensor.rank() - 1);
    return {{rows.tensor.data, tensor.dtype}, rows.strides[0]};
  }

  Tensor rank(ops::RankKeys kernel, Range chunk, const Tensor& heads, const Tensor& weights) const {
    constexpr int64_t kGroup = ops::RankKeys::kHeads;
    const int64_t spare = (kGroup - heads.size(1) % kGroup) % kGroup;
    const auto grouped = [&](const Tensor& values) {
      return at::constant_pad_nd(values.to(at::kFloat), {0, 0, 0, spare})
          .unflatten(1, {-1, kGroup})
          .mT();
    };
    TorchCall call(op_.name(), heads);
    ops::Tensor ranks;
    call.output(ranks, kInt64, {chunk.size, kernel.width});
    kernel.count = ranks.numel();
    kernel.slot_of = batch_.slots(call, chunk);
    kernel.groups = (heads.size(1) + spare) / kGroup;
    kernel.queries = call.dense("query", grouped(heads)).as<float>();
    kernel.weights = call.dense("weights", grouped(weights.unsqueeze(2))).as<float>();
    kernel.ranks = ranks.as<int64_t>();
    call.launch(kernel);
    return call.made(ranks);
  }

  Op& op_;
  std::optional<DType> codes_;
  Arg query_ = op_.tensor("query"), key_ = op_.tensor("key"), weights_ = op_.tensor("weights");
  Arg query_scale_ = op_.tensor("query_dequant_scale");
  Arg key_scale_ = op_.tensor("key_dequant_scale");
  int64_t count_ = op_.arguments()["sparse_count"].toInt();
  Batch batch_;
};

// The low half of a hidden key's rank gives -1.
Tensor ranked_positions(const Tensor& ranks) { return ranks.to(at::kInt).bitwise_not_(); }

Tensor ranked_scores(const Tensor& ranks) {
  const Tensor bits = ranks.bitwise_right_shift(32).to(at::kInt);
  return bits.bitwise_xor_(bits.bitwise_right_shift(31).bitwise_and_(INT32_MAX))
      .view(at::kFloat)
      .masked_fill_(ranks.eq(ops::RankKeys::kHidden), -attention::kInfinity);
}

void pick(Op& op, std::optional<DType> codes, Out indices, Out scores) {
  Indexer indexer(op, codes);
  const Arg query = op.tensor("query");
  const bool wants_scores = op.arguments().given("return_value");
  indexer.batch().limit(!wants_scores || !indexer.batch().paged(),
                        "return_value is not for a paged cache");
  Op::result(indices, kInt32, indexer.shape());
  Op::result(scores, query.dtype, wants_scores ? indexer.shape() : Shape{0});
  if (op.traces()) return;

  indices = query->new_full(plain(indices.shape), -1, at::kInt);
  if (wants_scores) scores = query->new_full(plain(scores.shape), -attention::kInfinity);
  indexer.run([&](Range chunk, const Tensor& ranks) {
    const auto into = [&](In result) {
      return indexer.batch().part(*result, chunk).squeeze(1).narrow(1, 0, ranks.size(1));
    };
    into(indices).copy_(ranked_positions(ranks));
    if (wants_scores) into(scores).copy_(ranked_scores(ranks));
  });
}

void lightning_indexer(Op& op, Out indices, Out scores) {
  op.check_tensor(op.tensor("query"), kHalves);
  pick(op, std::nullopt, indices, scores);
}

void quant_lightning_indexer(Op& op, Out indices) {
  for (const char* name : {"query_quant_mode", "key_quant_mode"})
    op.check_between(name, op.arguments()[name].toInt(), 0, 0);
  const DType codes = check_codes(op, op.tensor("query"));
  op.check_dtype("key", check_codes(op, op.tensor("key")), {codes});
  Output unused;
  pick(op, codes, indices, unused);
}

Tensors indexer_formula(const Saved& s) {
  if (!s.given("return_value")) return {{}, {}, {}};  // There are no scores.
  if (s.given("block_table"))
    throw Error(ErrorDomain::kOps, ErrorCode::kNotSupported,
                "npu_lightning_indexer has no gradient with block_table");
  return kLightningIndexerGrad({s["query"], s["key"], s.grad(), s.result(0), s["weights"],
                                s["actual_seq_lengths_query"], s["actual_seq_lengths_key"],
                                s["layout_query"], s["sparse_mode"]});
}

}  // namespace

const Operator kLightningIndexer({
    .schema = "npu_lightning_indexer(Tensor query, Tensor key, Tensor weights, *, Tensor? "
              "actual_seq_lengths_query=None, Tensor? actual_seq_lengths_key=None, Tensor? "
              "block_table=None, str layout_query=\"BSND\", str layout_key=\"BSND\", int "
              "sparse_count=2048, int sparse_mode=3, int pre_tokens=9223372036854775807, int "
              "next_tokens=9223372036854775807, bool return_value=False) -> (Tensor, Tensor)",
    .summary = "For each query, the `sparse_count` keys with the highest sum over the heads of "
               "`weights * relu(query @ key)`, then -1. Returns their positions, and those sums "
               "if asked.",
    .examples = "half(n, 3, 2, 16), half(n, 8, 1, 16), half(n, 3, 2).to(torch.float16), "
                "sparse_count=4, return_value=True\n"
                "half(n, 2, 16), half(8, 16, 1, 16), half(n, 2).to(torch.float16), "
                "actual_seq_lengths_query=cpu([n]), actual_seq_lengths_key=cpu([20]), "
                "block_table=ints(8, 1, 2), layout_query='TND', layout_key='PA_BSND', "
                "sparse_count=4",
    .body = lightning_indexer,
    .chips = kFromA2,
    .gradient = {.inputs = "query key weights",
                 .results = "1",
                 .saves = "query key weights actual_seq_lengths_query actual_seq_lengths_key "
                          "block_table 0",
                 .formula = indexer_formula},
    .base_formats = kAllFamilies,
});

const Operator kQuantLightningIndexer({
    .schema =
        "npu_quant_lightning_indexer(Tensor query, Tensor key, Tensor weights, Tensor "
        "query_dequant_scale, Tensor key_dequant_scale, int query_quant_mode, int key_quant_mode, "
        "*, Tensor? actual_seq_lengths_query=None, Tensor? actual_seq_lengths_key=None, Tensor? "
        "block_table=None, str layout_query=\"BSND\", str layout_key=\"BSND\", int "
        "sparse_count=2048, int sparse_mode=3, int pre_tokens=9223372036854775807, int "
        "next_tokens=9223372036854775807, int? query_dtype=None, int? key_dtype=None) -> Tensor",
    .summary = "`npu_lightning_indexer` for 8-bit queries and keys, with a scale for each head of "
               "each token.",
    .examples = "int8(n, 3, 2, 16), int8(n, 8, 1, 16), half(n, 3, 2), half(n, 3, 2), half(n, 8, "
                "1), 0, 0, sparse_count=4",
    .body = quant_lightning_indexer,
    .chips = kFromA2,
    .base_formats = kAllFamilies,
});

}  // namespace anynpu::backend::sparse
