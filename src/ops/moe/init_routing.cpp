#include "ops/moe/init_routing.h"

#include "ops/core/limits.h"
#include "ops/moe/checks.h"
#include "ops/moe/kernels/quantize.h"
#include "ops/moe/kernels/routing_indices.h"
#include "ops/moe/steps.h"

namespace anynpu::ops {

using namespace moe;

namespace {

constexpr int64_t kMaxExperts = 10240;
constexpr int64_t kMaxPairedExperts = 5120;

constexpr std::string_view kExpertRule =
    "expert_idx must be -1 or from 0 to below {bound}, got {value}";

enum CountType : int8_t { kRunningSum = 0, kCounts = 1, kPairs = 2 };
enum QuantMode : int8_t { kNoQuant = -1, kStatic = 0, kDynamic = 1 };

// What all versions share: the sizes, and how the expanded rows are laid out.
struct Expansion {
  Size tokens = 0;
  Size width = 0;
  Size topk = 0;
  Size rows = 0;
  int64_t capacity = 0;  // 0 for packed rows.

  Size slots() const { return tokens * topk; }
  Shape shape() const {
    return capacity > 0 ? Shape{rows / capacity, capacity, width} : Shape{rows, width};
  }
  Slots by(const int32_t* dst) const {
    return {.dst = dst, .tokens = tokens, .topk = topk, .rows = rows};
  }
};

Expansion check_inputs(const Call& call, const Tensor& x, const Tensor& expert_idx, DTypes dtypes) {
  const auto [tokens, width] = check_matrix(call, x, dtypes);
  const Size topk = check_matrix(call, expert_idx, {DType::kInt32}).width;
  call.check_shape(expert_idx, {tokens, topk});
  call.check_between("topk", topk, 1, kMaxSorted);
  call.check_between("the size of expert_idx", tokens * topk, 0, kMaxSorted);
  return {tokens, width, topk};
}

// Dropless, a positive `active_num` limits the rows. Otherwise each expert has `capacity` of them.
void lay_out(const Call& call, Expansion& expansion, int64_t drop_pad_mode, int64_t active_num,
             int64_t experts, int64_t capacity) {
  call.check_between("drop_pad_mode", drop_pad_mode, 0, 1);
  if (drop_pad_mode == 0) {
    expansion.rows = active_num > 0 ? min(active_num, expansion.slots()) : expansion.slots();
    return;
  }
  call.check_between("expert_num", experts, 1, kMaxExperts);
  call.check_between("expert_capacity", capacity, 1, expansion.tokens);
  call.check_between("expert_num * expert_capacity", experts * capacity, 1, kMaxIndexed);
  expansion.capacity = capacity;
  expansion.rows = experts * capacity;
}

// The experts [first, end) that this rank holds, out of `total`.
struct ExpertRange {
  int64_t first;
  int64_t end;
  int64_t total;

  int64_t size() const { return end - first; }
};

// If the number of experts is not given, nothing that depends on it may be asked for.
ExpertRange check_expert_range(const Call& call, std::span<const int64_t> range, int64_t expert_num,
                               bool counted, bool paired) {
  if (expert_num > 0 || paired || (counted && range.empty())) {
    call.check_between("expert_num", expert_num, 1, paired ? kMaxPairedExperts : kMaxExperts);
  }
  const int64_t total = expert_num > 0 ? expert_num : kMaxExperts;
  if (range.empty()) return {0, total, total};
  call.check(range.size() == 2, "active_expert_range must be (start, end), got ", range.size(),
             " values");
  call.check(range[0] >= 0 && range[0] < range[1] && range[1] <= total,
             "active_expert_range must have 0 <= start < end <= ", total, ", got (", range[0], ", ",
             range[1], ")");
  return {range[0], range[1], total};
}

void write_counts(Call& call, const int32_t* offsets, const ExpertRange& range, int64_t type,
                  const Tensor& out) {
  if (type != kPairs) {
    call.launch(ExpertCounts{.count = range.size(),
                             .offsets = offsets,
                             .running_sum = type == kRunningSum,
                             .out = ints(out)});
    return;
  }
  fill(call, out, 0);
  call.launch(ExpertPairs{.count = range.size(),
                          .offsets = offsets,
                          .first_expert = range.first,
                          .out = out.as<int64_t>()});
}

void check_quantization(const Call& call, int64_t mode, const Tensor& scale, const Tensor& offset,
                        const Expansion& expansion, const ExpertRange& range) {
  if (mode == kStatic) {
    call.check_tensor(scale, {DType::kFloat32}, {{1}});
    call.check_tensor(offset, {DType::kFloat32}, {{1}});
  } else if (mode == kNoQuant) {
    call.check_optional(optional(scale), {DType::kFloat32}, {{expansion.tokens}});
  } else {
    call.check_optional(optional(scale), {DType::kFloat32},
                        {{1, expansion.width}, {range.size(), expansion.width}});
  }
}

// With `scale` and `offset` alone filled in.
Quantize make_quantize(int64_t mode, const Tensor& scale, const Tensor& offset,
                       const int32_t* keys) {
  if (mode == kStatic) return {.scale = scale.as<float>(), .offset = offset.as<float>()};
  if (mode == kNoQuant || !optional(scale).present()) return {};
  return {.smooth = scale.as<float>(), .smooth_rows = scale.shape[0] == 1 ? nullptr : keys};
}

void quantize_rows(Call& call, Quantize quantize, const Slots& slots, const Tensor& x,
                   const Tensor& out) {
  const Tensor row_slots = scratch_tensor(call, DType::kInt32, slots.rows);
  fill(call, row_slots, -1);
  call.launch(InvertSlots{.count = slots.tokens * slots.topk,
                          .dst = slots.dst,
                          .rows = slots.rows,
                          .src = row_slots.as<int32_t>()});
  quantize.row_slots = row_slots.as<int32_t>();
  quantize.rows = slots.rows;
  quantize.topk = slots.topk;
  quantize.width = x.shape[1];
  quantize.tokens = floats(x);
  quantize.out = out.as<int8_t>();
  call.launch(quantize);
}

}  // namespace

void moe_init_routing(Call& call, const Tensor& x, const Tensor& row_idx, const Tensor& expert_idx,
                      int64_t active_num, Tensor& expanded_x, Tensor& expanded_row_idx,
                      Tensor& expanded_expert_idx) {
  Expansion expansion = check_inputs(call, x, expert_idx, kFloats);
  call.check_tensor(row_idx, {DType::kInt32}, {expert_idx.shape});
  call.check(active_num >= 0, "active_num must not be negative, got ", active_num);
  limit_empty(call, x);
  expansion.rows = min(active_num, expansion.tokens) * expansion.topk;
  const Size count = expansion.slots();

  call.output(expanded_x, x.dtype, expansion.shape());
  call.output(expanded_row_idx, DType::kInt32, {count});
  call.output(expanded_expert_idx, DType::kInt32, {count});
  if (call.traces()) return;

  auto* src = call.scratch<int32_t>(count);
  auto* dst = expanded_row_idx.as<int32_t>();
  call.launch(with_scratch(call, {.keys = ints(expert_idx),
                                  .count = count,
                                  .src = src,
                                  .sorted_keys = expanded_expert_idx.as<int32_t>()}));
  fill(call, expanded_row_idx, -1);
  call.launch(RenumberSlots{
      .count = count,
      .src = src,
      .numbers = row_idx.as<int32_t>(),
      .dst = dst,
      .report = call.reporter("row_idx must be from 0 to below {bound}, got {value}")});
  Slots slots = expansion.by(dst);
  slots.choice_major = true;
  call.launch(make_spread(slots, x, expanded_x));
}

void moe_init_routing_v2(Call& call, const Tensor& x, const Tensor& expert_idx, int64_t active_num,
                         int64_t expert_capacity, int64_t expert_num, int64_t drop_pad_mode,
                         int64_t count_or_cumsum_flag, bool before_capacity_flag,
                         Tensor& expanded_x, Tensor& expanded_row_idx, Tensor& count_or_cumsum,
                         Tensor& count_before_capacity) {
  Expansion expansion = check_inputs(call, x, expert_idx, kFloats);
  call.check(active_num >= 0, "active_num must not be negative, got ", active_num);
  call.check_between("count_or_cumsum_flag", count_or_cumsum_flag, 0, 2);
  lay_out(call, expansion, drop_pad_mode, active_num, expert_num, expert_capacity);
  const bool padded = drop_pad_mode == 1;
  const bool counted = padded ? before_capacity_flag : count_or_cumsum_flag != 0;
  if (counted) call.check_between("expert_num", expert_num, 1, kMaxExperts);
  limit_empty(call, x);
  const Size count = expansion.slots();

  Tensor& counts = padded ? count_before_capacity : count_or_cumsum;
  call.output(expanded_x, x.dtype, expansion.shape());
  call.output(expanded_row_idx, DType::kInt32, {count});
  if (counted) call.output(counts, DType::kInt32, {expert_num});
  if (call.traces()) return;

  if (counted || padded) check_range(call, expert_idx, -1, expert_num + 1, kExpertRule);
  auto* dst = expanded_row_idx.as<int32_t>();
  auto* sorted_keys = call.scratch<int32_t>(count);
  const Sort sort = with_scratch(
      call, {.keys = ints(expert_idx), .count = count, .dst = dst, .sorted_keys = sorted_keys});
  const Spread spread = make_spread(expansion.by(dst), x, expanded_x);
  if (padded) {
    call.launch(sort);
  } else {
    call.launch(Permute{sort, spread});
    if (!counted) return;
  }
  const int32_t* offsets = key_offsets(call, sort, expert_num);
  if (counted)
    write_counts(call, offsets, {0, expert_num},
                 !padded && count_or_cumsum_flag == 1 ? kRunningSum : kCounts, counts);
  if (!padded) return;
  call.launch(PlaceSlots{.count = count,
                         .keys = expert_idx.as<int32_t>(),
                         .active = expert_num,
                         .capacity = expert_capacity,
                         .offsets = offsets,
                         .dst = dst});
  call.launch(spread);
}

void moe_init_routing_v2_grad(Call& call, const Tensor& expanded_x_grad,
                              const Tensor& expanded_row_idx, int64_t top_k, int64_t drop_pad_mode,
                              int64_t active_num, Tensor& x_grad) {
  const Size count = check_index(call, expanded_row_idx);
  call.check_between("drop_pad_mode", drop_pad_mode, 0, 1);
  const auto [rows, width] = check_expanded(call, expanded_x_grad, drop_pad_mode == 1);
  const Size tokens = count_tokens(call, count, top_k);
  call.check(active_num >= 0, "active_num must not be negative, got ", active_num);
  if (drop_pad_mode == 0 && rows != active_num) {
    call.check_shape(expanded_x_grad, {active_num > 0 ? min(active_num, count) : count, width});
  }
  limit_empty(call, expanded_x_grad);

  call.output(x_grad, expanded_x_grad.dtype, {tokens, width});
  if (call.traces()) return;

  const Slots slots = checked(
      call, {.dst = expanded_row_idx.as<int32_t>(), .tokens = tokens, .topk = top_k, .rows = rows},
      drop_pad_mode == 1 ? rows : max(rows, count));
  call.launch(make_combine(slots, expanded_x_grad, {}, x_grad));
}

void moe_init_routing_v3(Call& call, const Tensor& x, const Tensor& expert_idx, const Tensor& scale,
                         const Tensor& offset, int64_t active_num, int64_t expert_capacity,
                         int64_t expert_num, int64_t drop_pad_mode, int64_t expert_tokens_num_type,
                         bool expert_tokens_num_flag, int64_t quant_mode,
                         std::span<const int64_t> active_expert_range, int64_t row_idx_type,
                         Tensor& expanded_x, Tensor& expanded_row_idx, Tensor& expert_tokens,
                         Tensor& expanded_scale) {
  call.check_between("quant_mode", quant_mode, kNoQuant, kDynamic);
  Expansion expansion =
      check_inputs(call, x, expert_idx, quant_mode == kNoQuant ? kFloatsAndInt8 : kFloats);
  lay_out(call, expansion, drop_pad_mode, active_num, expert_num, expert_capacity);
  call.check_between("expert_tokens_num_type", expert_tokens_num_type, kRunningSum, kPairs);
  call.check_between(drop_pad_mode == 0 ? "row_idx_type" : "with drop_pad_mode 1, row_idx_type",
                     row_idx_type, 0, 1 - drop_pad_mode);
  const bool paired = expert_tokens_num_flag && expert_tokens_num_type == kPairs;
  const ExpertRange range =
      check_expert_range(call, active_expert_range, expert_num, expert_tokens_num_flag, paired);
  const Size count = expansion.slots();
  check_quantization(call, quant_mode, scale, offset, expansion, range);
  call.limit(rules::kFusedForm, active_num >= -1, "active_num is ", active_num);
  call.limit(rules::kFusedForm,
             drop_pad_mode == 0 || call.traces() ||
                 (range.size() == expert_num && expert_capacity < expansion.tokens),
             "drop_pad_mode 1 should have all experts active, and expert_capacity below the ",
             expansion.tokens, " tokens");
  if (chip_is(k310P)) {
    call.no_effect("drop_pad_mode", drop_pad_mode != 0, "on the 310P");
    limit_to_dtypes(call, x, {DType::kFloat32, DType::kFloat16});
    call.limit(rules::kFusedForm, quant_mode == kNoQuant,
               "the 310P does not quantise, and quant_mode is ", quant_mode);
    call.limit(rules::kFusedForm, !expert_tokens_num_flag || expert_tokens_num_type == kRunningSum,
               "the 310P gives a running sum, and expert_tokens_num_type is ",
               expert_tokens_num_type);
  }
  const bool moves_scale = quant_mode == kNoQuant && optional(scale, count == 0, 1).present();

  const DType dtype =
      quant_mode != kNoQuant || expanded_x.dtype == DType::kInt8 ? DType::kInt8 : x.dtype;
  call.output(expanded_x, dtype, expansion.shape());
  call.output(expanded_row_idx, DType::kInt32, {count});
  if (expert_tokens_num_flag)
    call.output(expert_tokens, DType::kInt64, paired ? Shape{range.total, 2} : Shape{range.size()});
  if (moves_scale || quant_mode == kDynamic)
    call.output(expanded_scale, DType::kFloat32, {expansion.rows});
  if (call.traces()) return;

  auto* keys = call.scratch<int32_t>(count);
  // The slots of experts beyond the range are sorted too, and end the list of row_idx_type 1.
  auto* dst = row_idx_type == 0 ? expanded_row_idx.as<int32_t>() : call.scratch<int32_t>(count);
  auto* src = row_idx_type == 1 ? expanded_row_idx.as<int32_t>() : nullptr;
  auto* sorted_keys = call.scratch<int32_t>(count);
  const Sort sort = with_scratch(
      call, {.keys = {keys}, .count = count, .dst = dst, .src = src, .sorted_keys = sorted_keys});
  call.launch(LocalExperts{.count = count,
                           .experts = expert_idx.as<int32_t>(),
                           .first = range.first,
                           .end = range.total,
                           .keys = keys,
                           .report = call.reporter(kExpertRule)});
  call.launch(sort);
  const int32_t* offsets = expert_tokens_num_flag || drop_pad_mode == 1
                               ? key_offsets(call, sort, range.size())
                               : nullptr;
  if (expert_tokens_num_flag)
    write_counts(call, offsets, range, expert_tokens_num_type, expert_tokens);
  call.launch(PlaceSlots{.count = count,
                         .keys = keys,
                         .active = range.size(),
                         .capacity = expansion.capacity,
                         .first_expert = range.first,
                         .offsets = offsets,
                         .dst = dst});

  const Slots slots = expansion.by(dst);
  if (moves_scale) call.launch(make_spread(slots, scale, expanded_scale));
  Quantize quantize = make_quantize(quant_mode, scale, offset, keys);
  if (quant_mode == kDynamic) quantize.row_scales = expanded_scale.as<float>();
  if (dtype == x.dtype) {
    call.launch(make_spread(slots, x, expanded_x));
  } else {
    quantize_rows(call, quantize, slots, x, expanded_x);
  }
}

}  // namespace anynpu::ops
