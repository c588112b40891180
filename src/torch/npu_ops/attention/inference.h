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
  // The output, and the logsumexp if it is wanted, in their layouts' order of elements. The output
  // may be `target`, which is optional.
  std::array<Tensor, 2> run(const Tensor& target) const;

 private:
  // A key or a value, or their parts for rope.
  struct Operand {
    Arg tensor;
    Shape heads;  // [B, Nkv, S, D]; if it is paged, with the longest sequence.
    // For 8 bits: (tensor + offset) * scale.
    Arg scale, offset;
    std::optional<int64_t> half;  // Its index, if the parameters serve both key and value.
    bool per_token = false;
  };

  std::string check_layouts() const;
  Lengths check_lengths(std::string_view name, Size count, Size full) const;
  Lengths check_tokens(std::string_view name, Size tokens) const;
  DType check_query() const;
  Shape check_heads(In tensor) const;
  Operand check_operand(std::string_view name, int64_t half) const;
  void check_channels(In values, const Shape& shape, const Shape& heads) const;
  void check_ropes();
  void check_query_scale() const;
  void check_padding() const;
  bool covers_scores(const Shape& shape) const;
  void check_masks();

  // What the manuals rule out, and we compute.
  void check_limits() const;
  bool decodes() const { return !layout_.packed() && queries_[2] == 1; }
  void limit_sizes() const;
  void limit_packed_heads() const;
  void limit_options() const;
  void limit_pages() const;
  void limit_ropes() const;
  void limit_cache_scales() const;
  void limit_output_scale() const;
  void limit_old_chips() const;

  Tensor query_heads() const;
  Tensor parameter_of(const Operand& operand, In given) const;
  Tensor heads_of(const Operand& operand) const;
  Pages::Cache cache_of(const Operand& operand) const;
  void add_sequences(Problem& problem) const;
  Result attend_unpaged(Problem problem) const;
  Statistics attend_paged(Problem problem, const Tensor& out) const;

  Op& op_;
  Named named_;
  Variant variant_;
  std::string layouts_;  // The input's and, after an underscore, the output's if it differs.
  Layout layout_;
  Arg query_, query_rope_, query_scale_, table_, bias_, sink_, out_scale_, out_offset_;
  DType dtype_;  // That of the computation.
  Operand key_, value_, key_rope_;
  Shape queries_, outputs_, scores_, mask_shape_;
  Size kv_heads_;
  Lengths rows_, keys_;
  Masking masking_;
  bool wants_logsumexp_;
};

}  // namespace anynpu::backend::attention
