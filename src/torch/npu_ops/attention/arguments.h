#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "torch/npu_ops/attention/core.h"
#include "torch/npu_ops/core/op.h"

// What the plans of the attention operators share.
namespace anynpu::backend::attention {

// An operator's own name for an argument that its siblings have under the common name.
struct Rename {
  std::string_view common;
  std::string_view own;
};

// A call's arguments by their common names: these operators have up to forty, under several.
struct Named {
  Op& op;
  std::span<const Rename> renames;

  std::string_view name(std::string_view common) const;
  const c10::IValue& operator[](std::string_view common) const {
    return op.arguments()[name(common)];
  }
  bool given(std::string_view common) const { return op.arguments().given(name(common)); }
  Arg tensor(std::string_view common) const { return op.tensor(name(common)); }
  Sizes sizes(std::string_view common) const { return op.sizes(name(common)); }
  int64_t integer(std::string_view common) const {
    return (*this)[common].toOptional<int64_t>().value_or(0);
  }
};

// An order of axes, such as BSND. H is N and D in one, and T is the tokens of all sequences. Plans
// and the core see every tensor as [B, N, S, D], with B = 1 if the layout has none.
class Layout {
 public:
  explicit Layout(std::string letters) : letters_(std::move(letters)) {}

  bool packed() const { return has('T'); }

  // Checks the rank and the heads.
  Shape check(const Op& op, In tensor, Size heads) const;
  // The number of heads of a tensor, given their size.
  Size heads_of(const Op& op, In tensor, Size head_size) const;
  // The inverse of check().
  Shape shape_of(const Shape& heads) const;

  at::Tensor view(const at::Tensor& tensor, int64_t heads) const;
  // The inverse of view(), except that H stays split and B stays.
  at::Tensor restore(const at::Tensor& heads) const {
    return heads.movedim({0, 1, 2, 3}, places());
  }

 private:
  bool has(char letter) const { return letters_.find(letter) != std::string::npos; }
  // For each of B, N, S and D, its place once H is split and a missing B is put first.
  std::array<int64_t, 4> places() const;

  std::string letters_;
};

// input_layout in capitals, if it is one of these.
std::string check_layout(const Op& op, std::initializer_list<std::string_view> allowed);

// Checks that the query, the key and the value agree.
void check_operands(const Op& op, const Shape& query, const Shape& key, const Shape& value);

// MLA's rope parts are more channels for the scores. These take and give [B, N, S, D].
Shape check_rope(const Op& op, In rope, const Shape& part, const Shape& whole);
at::Tensor with_rope(const at::Tensor& heads, const at::Tensor& rope);

// The tokens of each sequence.
struct Lengths {
  std::vector<Size> values;  // One for each sequence, or one for them all.
  Size count = 0;

  // Of sequences that follow each other along `tokens`, from their cumulative ends.
  static Lengths from_ends(const Op& op, std::string_view argument, Sizes ends, Size tokens);
  // The same from their lengths.
  static Lengths within(const Op& op, std::string_view argument, Sizes lengths, Size tokens);

  Size operator[](int64_t sequence) const { return values[values.size() == 1 ? 0 : sequence]; }
  Size total() const;
  Size longest() const;
  // With a `step`, each starts that far after the one before, and else where that ends.
  std::vector<Range> ranges(std::optional<int64_t> step = {}) const;
};

// [sequences, heads, longest query, longest key].
Shape check_scores(const Op& op, const Lengths& rows, const Lengths& keys, Size heads);

// Sequences that lie along the tokens of one item.
std::vector<Sequence> packed_sequences(const std::vector<Range>& rows,
                                       const std::vector<Range>& keys);

// [B, N, S, D] as [1, N, B * S, D], and the result for such a query as that for the first.
at::Tensor as_one_item(const at::Tensor& heads);
Result from_one_item(Result result, int64_t items, int64_t rows);

// What sparse_mode, the token windows and atten_mask hide.
struct Masking {
  Masking() = default;
  Masking(const Named& named, int64_t sparse_mode, const Shape& scores);

  // Sets the band, and Problem::hidden from a mask for each score, viewed with this shape.
  void apply(Op& op, const Shape& scores, const Shape& shape, Problem& problem) const;

  Arg mask;
  bool compressed = false;
  Band band;
  bool band_ends_at_last_key = false;

  bool by_score() const { return mask.present() && !compressed; }
};

bool is_compressed(In mask);
// Reports, by the literal `rule`, a mask of bytes whose corner is not the upper triangle.
void check_triangle(Op& op, In mask, int64_t rows, int64_t columns, std::string_view rule);

// The body of the operators that size a workspace. Ours need none.
void token_workspace(Op& op, Out workspace);

}  // namespace anynpu::backend::attention
