#pragma once

#include <string_view>
#include <vector>

#include "ops/core/limits.h"
#include "ops/sparse/places.h"
#include "runtime/rule_table.h"
#include "torch/npu_ops/attention/core.h"
#include "torch/npu_ops/core/op.h"

// DeepSeek's sparse attention: an indexer picks keys for each query, and attention reads just
// those. Lengths and block tables stay on the device, so nothing waits and graphs capture it all.
namespace anynpu::backend::sparse {

using attention::Range;

// The keys that some queries select.
class Selection {
 public:
  explicit Selection(const Tensor& slots) : hidden_(slots.lt(0)), slots_(slots.clamp_min(0)) {}

  // [queries, keys], set where there is no key.
  const Tensor& hidden() const { return hidden_; }
  // [queries, keys, D] from a tensor laid out as the key is, with zeros where there is no key.
  Tensor of(const Tensor& cache) const;
  // The inverse, into [slots, D].
  void add_to(const Tensor& sums, const Tensor& values) const;

 private:
  Tensor hidden_, slots_;
};

// The sequences of a call: queries in the layout BSND or TND, and keys of one head in the same
// layout or paged. The constructor is a plan, and the members after place() need a real call.
class Batch {
 public:
  struct Given {
    Arg query, key;
    std::string_view query_layout, key_layout;
    Arg row_lengths, key_lengths;  // int32, and cumulative in the layout TND.
  };

  // It reads block_table, sparse_mode, pre_tokens and next_tokens by name.
  Batch(Op& op, const Given& given);

  bool paged() const { return table_.present(); }
  Size heads() const { return given_.query.shape[-2]; }
  Size block_size() const { return given_.key.rank() == 4 ? given_.key.shape[1] : Size(1); }
  // The most keys that a sequence has room for.
  Size capacity() const;
  // The query's axes of tokens, or the key's, then these.
  Shape for_queries(const Shape& rest) const { return given_.query.shape.before(-2) + rest; }
  Shape for_keys(const Shape& rest) const { return given_.key.shape.before(-2) + rest; }
  // That of softmax_max and softmax_sum, which have a value for each head of each query.
  Shape statistics_shape() const;
  // Returns how many each query has.
  Size check_indices(In indices) const;

  template <class... Parts>
  void limit(bool holds, const Parts&... parts) const {
    op_.limit(rules::kSparseAttentionForm, holds, parts...);
  }

  void place();
  // Runs of queries whose scratch memory, at `each` values a query, stays within a bound.
  std::vector<Range> chunks(int64_t each) const;
  // The rows of a contiguous tensor that has for_queries()'s axes: [queries, ...].
  Tensor part(const Tensor& tensor, Range queries) const;
  ops::KeySlots slots(TorchCall& call, Range queries) const;
  // Each index stands for `run` keys in a row.
  Selection select(const Tensor& indices, Range queries, int64_t run = 1) const;

 private:
  void check_layouts() const;
  void check_lengths();
  ops::PlaceQueries::Lengths report_lengths(In lengths, int64_t room, bool packed) const;

  Op& op_;
  Given given_;
  Arg table_;
  bool causal_ = false;
  Size items_;
  Tensor places_, dense_table_;
};

// Of a `str?` argument.
std::string_view layout_named(const Op& op, std::string_view argument);

// The dtype of 8-bit values. HiFloat8 comes as uint8, and `<name>_dtype` says so.
DType check_codes(const Op& op, In codes);
// Those values, given as any dtype of one byte, in float32.
Tensor decoded(Op& op, const Tensor& codes, DType dtype);

}  // namespace anynpu::backend::sparse
