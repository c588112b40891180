#pragma once

#include <array>
#include <optional>

#include "torch/npu_ops/attention/pages.h"

namespace anynpu::backend::attention {

// npu_fused_infer_attention_score and its relatives are one computation, whose arguments go by the
// names that the first gives them. The constructor is its plan.
class Inference {
 public:
  enum class Variant : uint8_t { kScore, kScoreV2, kPrompt, kIncre };

  Inference(Op& op, Variant variant, std::span<const Rename> renames);

  void declare(Out out, Out logsumexp) const;
  // The output, and the logsumexp if it is wanted, in their layouts' order of elements.
  std::array<Tensor, 2> run() const;

 private:
  // A key or a value, or their parts for rope.
  struct Operand {
    Arg tensor;
    Shape heads;  // [B, Nkv, S, D]; if it is paged, with the longest sequence.
    // For int8: (tensor + offset) * scale.
    Arg scale, offset;
    std::optional<int64_t> half;  // Its index, if the parameters serve both key and value.
    bool per_token = false;
  };

  std::string check_layouts() const;
  Lengths check_lengths(std::string_view name, Size count, Size full) const;
  Lengths check_tokens(std::string_view name, Size tokens) const;
  Shape check_heads(In tensor) const;
  Operand check_operand(std::string_view name, int64_t half) const;
  void check_channels(In values, const Shape& shape, const Shape& heads) const;
  void check_rope();
  bool covers_scores(const Shape& shape) const;
  void check_masks();

  Tensor heads_of(const Operand& operand, const std::optional<Pages>& pages) const;
  void add_sequences(Problem& problem, const std::optional<Pages>& pages) const;

  Op& op_;
  Named named_;
  Variant variant_;
  std::string layouts_;  // The input's and, after an underscore, the output's if it differs.
  Layout layout_;
  Arg query_, query_rope_, table_, bias_, sink_, out_scale_, out_offset_;
  Operand key_, value_, key_rope_;
  Shape queries_, outputs_, scores_, mask_shape_;
  Size kv_heads_;
  Lengths rows_, keys_;
  Masking masking_;
  bool wants_logsumexp_;
};

}  // namespace anynpu::backend::attention
