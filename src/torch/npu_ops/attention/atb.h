#pragma once

#include "torch/npu_ops/attention/arguments.h"

// What the attention operators of the ATB library share. They take packed sequences, with lengths
// in CPU tensors, and write to `out`.
namespace anynpu::backend::attention::atb {

bool is_on_cpu(const Op& op, In tensor);
// An int32 tensor on the CPU, flattened. A trace cannot read it, and gets a single zero.
std::vector<Size> read_lengths(const Op& op, In lengths);
// Of sequences that follow each other along `tokens`.
Lengths packed_lengths(const Op& op, In lengths, Size tokens);

// For [T, N, D] or [T, N * D], in the query's dtype. Both give [1, N, T, D].
Shape check_heads(const Op& op, In tensor, int64_t heads, In query);
Tensor heads_in(In tensor, int64_t heads);

void check_out(const Op& op, In out, In query, const Shape& queries, const Shape& keys,
               const Shape& values);

// For the operators whose `mask_type` has one value, that of a compressed mask of this size.
inline constexpr int64_t kCompressedMaskSize = 2048;
void check_mask_type(const Op& op, int64_t compressed);

// [rows, columns] or, on a 310P, tiles of [1, columns / 16, rows, 16].
class Mask {
 public:
  Mask(const Op& op, In mask, DTypes dtypes);

  const Shape& shape() const { return shape_; }
  // [1, 1, rows, columns].
  Tensor part(Range rows, int64_t columns) const;
  // A float16 mask is added to the scores, and a bfloat16 one hides where it is not zero.
  void apply(Range rows, int64_t columns, Problem& problem) const;

  // A compressed mask stands for a triangle of any size, and the manual gives it this one.
  void check_compressed(const Op& op, std::optional<int64_t> size) const;
  void apply_compressed(Op& op, int64_t longest, Problem& problem) const;

 private:
  Arg mask_;
  Shape shape_;
};

}  // namespace anynpu::backend::attention::atb
