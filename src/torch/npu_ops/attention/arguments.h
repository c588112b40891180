#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "torch/npu_ops/attention/core.h"
#include "torch/npu_ops/composition.h"

// What the attention operators share in reading their arguments.
namespace anynpu::backend::attention {

// An operator's own name for an argument that its siblings have under the common name.
struct Rename {
  std::string_view common;
  std::string_view own;
};

// The arguments of a boxed call, by name: these operators have up to forty, under several names.
// One that the operator lacks is None.
class Arguments {
 public:
  // Takes them off the stack.
  Arguments(const c10::OperatorHandle& op, torch::jit::Stack& stack,
            std::span<const Rename> renames = {});

  // The operator's name without its namespace, in static storage.
  std::string_view op() const;
  std::string_view name(std::string_view common) const;
  const c10::IValue& operator[](std::string_view common) const;

  at::Tensor tensor(std::string_view common) const;  // Undefined for None.
  int64_t integer(std::string_view common, int64_t otherwise = 0) const;
  std::vector<int64_t> integers(std::string_view common) const;  // Empty for None.

 private:
  const c10::FunctionSchema& schema_;
  std::span<const Rename> renames_;
  torch::jit::Stack values_;
};

// An order of axes, such as BSND. H is N and D in one, and T is the tokens of all sequences.
class Layout {
 public:
  explicit Layout(std::string letters) : letters_(std::move(letters)) {}

  bool packed() const { return has('T'); }

  // A [B, N, S, D] view, with B = 1 if the layout has none. Checks the rank and the heads.
  at::Tensor view(const Composition& call, std::string_view argument, const at::Tensor& tensor,
                  int64_t heads) const;
  // The number of heads of a tensor, given their size.
  int64_t heads_of(const Composition& call, std::string_view argument, const at::Tensor& tensor,
                   int64_t head_size) const;
  // The inverse of view(). The result is contiguous.
  at::Tensor restore(const at::Tensor& heads) const;

 private:
  bool has(char letter) const { return letters_.find(letter) != std::string::npos; }
  // For each of B, N, S and D, its place once H is split and a missing B is put first.
  std::array<int64_t, 4> places() const;

  std::string letters_;
};

// input_layout in capitals, if it is one of these.
std::string layout_name(const Composition& call, const Arguments& arguments,
                        std::initializer_list<std::string_view> allowed);

// Checks that the query, the key and the value agree, and the limits on their sizes.
void check_operands(const Composition& call, const Problem& problem);

// The tokens of each sequence, from their cumulative ends.
std::vector<Range> ranges_from_ends(const Composition& call, std::string_view argument,
                                    std::span<const int64_t> ends, int64_t tokens);
// Sequences that follow each other along the tokens of one item.
std::vector<Sequence> packed_sequences(const Composition& call, const std::vector<Range>& rows,
                                       const std::vector<Range>& keys);

// [sequences, heads, longest query, longest key].
std::array<int64_t, 4> score_shape(const Problem& problem);

// Gives the problem the band of `sparse_mode`, pre_tokens and next_tokens. Returns atten_mask as
// bool if it holds a value for each score, and not if it is absent or compressed.
at::Tensor apply_sparse_mode(const Composition& call, const Arguments& arguments,
                             int64_t sparse_mode, Problem& problem);
bool is_compressed(const at::Tensor& mask);

// What the operators that size a workspace return. Ours need none.
at::Tensor token_workspace(std::string_view op, const at::Tensor& query);

}  // namespace anynpu::backend::attention
