#include "torch/npu_ops/sparse/native.h"

#include "torch/npu_ops/attention/pages.h"

namespace anynpu::backend::sparse::native {
namespace {

void read_operands(Op& op, Operands& in) {
  in.query = op.tensor("query");
  in.key = op.tensor("key");
  in.value = op.tensor("value");
  in.heads = op.arguments()["head_num"].toInt();
  in.scale = op.arguments()["scale_value"].toDouble();
  op.check_tensor(in.query, kHalves);
  for (const Arg* each : {&in.query, &in.key, &in.value}) {
    op.check_tensor(*each, {in.query.dtype});
    op.check(!each->shape.empty(), each->name, " must not be empty, got shape ", each->shape);
  }
}

}  // namespace

Operands::Operands(Op& op, std::string_view key_ends) {
  read_operands(op, *this);
  const attention::Layout layout("TND");
  const Shape queries = layout.check(op, query, heads);
  key_heads = layout.heads_of(op, key, queries[3]);
  attention::check_operands(op, queries, layout.check(op, key, key_heads),
                            layout.check(op, value, key_heads));
  key_size = queries[3];
  value_size = value.shape[2];
  rows = Lengths::from_ends(op, "actual_seq_qlen", op.sizes("actual_seq_qlen"), query.shape[0]);
  keys = Lengths::from_ends(op, key_ends, op.sizes(key_ends), key.shape[0]);
  attention::check_scores(op, rows, keys, heads);
  out = query.shape.with_size(2, value_size);
}

Operands::Operands(Op& op, std::string_view key_lengths, std::string_view layout) {
  read_operands(op, *this);
  const attention::Layout letters{std::string(layout)};
  const Shape queries = letters.check(op, query, heads);
  op.unsupported("query", !letters.packed() && queries[2] != 1,
                 "with more than one token in a sequence");
  key_heads = op.arguments()["key_value_head_num"].toInt();
  op.check(key_heads > 0 && heads % key_heads == 0,
           "head_num must be a multiple of key_value_head_num, got ", heads, " and ", key_heads);
  const int64_t page = check_count(op, "page_block_size");
  op.check_rank(value, 3, 4);
  key_size = queries[3];
  value_size = value.shape.from(2).numel() / key_heads;
  const Size blocks = value.shape[0];
  for (const auto& [cache, size] : {std::pair{&key, key_size}, std::pair{&value, value_size}}) {
    op.check_tensor(*cache, {query.dtype},
                    {{blocks, page, key_heads * size}, {blocks, page, key_heads, size}});
  }
  const Sizes lengths = op.sizes(key_lengths);
  rows = {{1}, query.shape[0]};
  keys = {{lengths.begin(), lengths.end()}, std::ssize(lengths)};
  attention::check_scores(op, rows, keys, heads);
  table = op.tensor("block_table");
  attention::check_block_table(op, table, page, keys);
  out = letters.shape_of(queries.with_size(3, value_size));
}

}  // namespace anynpu::backend::sparse::native
