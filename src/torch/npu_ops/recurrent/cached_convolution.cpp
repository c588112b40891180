// A causal convolution of each channel for serving: each sequence goes on from the tokens that a
// line of the cache has kept. Indices stay on the device, so nothing waits and graphs capture it.

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>

#include "ops/index/checks.h"
#include "runtime/rule_table.h"
#include "torch/npu_ops/cache/rows.h"
#include "torch/npu_ops/core/indices.h"
#include "torch/npu_ops/core/record.h"

namespace anynpu::backend::recurrent {
namespace {

class CachedConvolution {
 public:
  // The plan.
  explicit CachedConvolution(Op& op) : op_(op) {
    op.check_tensor(x_, kHalves);
    op.check_rank(x_, 2, 3);
    op.check_rank(weight_, 2);
    op.check_rank(states_, 3);
    op.check_tensor(weight_, {x_.dtype}, {{weight_.shape[0], x_.shape[-1]}});
    op.check_tensor(states_, {x_.dtype}, {states_.shape.with_size(2, x_.shape[-1])});
    for (const Arg* each : {&x_, &weight_, &states_})
      op.check(!each->shape.empty(), each->name, " must not be empty, got shape ", each->shape);
    op.check(states_.shape[1] >= weight_.shape[0] - 1, "a line of ", states_,
             " must keep a token for each tap but one of ", weight_);
    check_sequences();
    for (const char* name : {"bias", "initial_state_mode"}) op.no_effect(name, "in this operator");
    op.no_effect("activation", "in this operator");
    op.check_between("residual_connection", number("residual_connection", 0), 0, 1);
    op.check_between("block_size", block_size_, 2, INT32_MAX);
    const Size width = x_.shape[-1];
    op.limit(rules::kFusedForm,
             op.traces() || (weight_.shape[0] == 3 && width % 16 == 0 && width >= 64 &&
                             width <= 16384 && items_ <= 256),
             "it takes 3 taps, up to 256 sequences, and a multiple of 16 channels from 64 to "
             "16,384, got ",
             weight_, " and ", items_, " sequences");
  }

  // Returns the float32 result, which is `otherwise` for the tokens of no sequence or of a pad.
  Tensor run(const Tensor& otherwise) {
    const int64_t taps = weight_.shape[0], tokens = x_.shape.before(-1).numel();
    const Tensor x = x_->flatten(0, -2);
    place_sequences(tokens);
    const Tensor token = at::arange(tokens, begin_.options());
    const Tensor item = group_of_rows(begin_.add(length_), tokens).to(at::kLong);
    const Tensor position = token.sub(begin_.take(item));
    const Tensor idle = position.lt(0)
                            .logical_or_(position.ge(length_.take(item)))
                            .logical_or_(skipped_.take(item));
    position.masked_fill_(idle, 0);
    const Tensor history = states_->index_select(0, read_).masked_fill_(fresh_.view({-1, 1, 1}), 0);
    rows_ = at::cat({history.flatten(0, 1), x});

    store_last_tokens();
    const Tensor weights = weight_->to(at::kFloat), sums = weights.new_zeros(x.sizes());
    const Tensor block_ends =
        lines_.rank() == 2 ? lines_of_block_ends(item, position, idle) : Tensor();
    for (int64_t tap = 0; tap < taps; ++tap) {
      const Tensor rows = rows_at(item, position.add(tap - (taps - 1)));
      sums.addcmul_(rows, weights[tap]);
      if (block_ends.defined() && tap > 0)
        store(rows, block_ends, token.new_full({}, kept() - taps + tap));
    }
    if (zeroes_start_)
      sums.masked_fill_(position.add(computed_->take(item)).lt(taps - 1).unsqueeze(1), 0);
    if (number("residual_connection", 0) == 1) sums.add_(x);
    return otherwise.where(idle.view(plain(x_.shape.with_size(-1, 1))), sums.view(x_->sizes()));
  }

 private:
  int64_t number(std::string_view name, int64_t usual) const {
    return op_.arguments()[name].toOptional<int64_t>().value_or(usual);
  }
  int64_t kept() const { return states_.shape[1]; }

  void check_sequences() {
    items_ = x_.shape[0];
    if (x_.rank() == 2 || starts_.present()) {
      op_.check_tensor(starts_, {kInt32}, {{starts_.numel()}});
      items_ = starts_.numel() - 1;
      op_.check(items_ > 0, "query_start_loc must have two or more entries, got ", starts_);
    }
    const bool by_block = lines_.rank() == 2;
    op_.check_optional(lines_, {kInt32},
                       {by_block ? Shape{items_, max(lines_.shape[1], 1)} : Shape{items_}});
    op_.check(lines_.present() || items_ <= states_.shape[0], states_,
              " must have a line for each of the ", items_, " sequences");
    const c10::IValue& mode = op_.arguments()["conv_mode"];
    zeroes_start_ = !mode.isNone() &&
                    op_.check_choice("conv_mode", mode.toStringView(), {"default", "pangu"}) == 1;
    op_.check_optional(accepted_, {kInt32}, {{items_}});
    if (by_block || zeroes_start_ || computed_.present())
      op_.check_tensor(computed_, {kInt32}, {{items_}});
    for (const Arg* each : {&first_block_, &last_block_, &initial_block_}) {
      op_.check(each->present() == by_block, each->name,
                " must be given if and only if cache_indices is 2-D");
      op_.check_optional(*each, {kInt32}, {{items_}});
    }
  }

  // [items, 1]
  Tensor checked_column(const Tensor& columns) const {
    return checked_indices(op_, columns.unsqueeze(1), {.bound = lines_.shape[1]},
                           "the indices of blocks must name one of the {bound} columns of "
                           "cache_indices, got {value}");
  }
  // -1 where `unused` is set.
  Tensor checked_lines(const Tensor& lines, const Tensor& unused) const {
    return checked_indices(op_, lines.masked_fill(unused, 0),
                           {.bound = states_.shape[0], .otherwise = -1},
                           "cache_indices must name one of the {bound} lines of conv_states, got "
                           "{value}")
        .masked_fill_(unused, -1);
  }

  void place_sequences(int64_t tokens) {
    const Tensor item = at::arange(int64_t{items_}, x_->options().dtype(at::kLong));
    if (starts_.present()) {
      op_.launch(ops::CheckAscending{
          .count = starts_.numel(),
          .values = {op_.dense(starts_).data, kInt32},
          .most = tokens,
          .report = op_.reporter("query_start_loc must stay in order, and within the {bound} "
                                 "tokens, got {value}")});
      const Tensor bounds = starts_->to(at::kLong).clamp_(0, tokens);
      begin_ = bounds.slice(0, 0, -1);
      length_ = bounds.diff().clamp_min_(0);
    } else {
      begin_ = item.mul(x_->size(1));
      length_ = item.new_full(item.sizes(), x_->size(1));
    }
    Tensor read = lines_.present() ? lines_->to(at::kLong) : item, write = read;
    if (lines_.rank() == 2) read = write.gather(1, checked_column(*initial_block_)).squeeze(1);
    skipped_ = read.eq(number("pad_slot_id", -1));
    if (lines_.rank() == 2) {
      last_ = checked_column(last_block_->masked_fill(skipped_, 0)).squeeze(1);
      write = write.gather(1, last_.unsqueeze(1)).squeeze(1);
    }
    read_ = checked_lines(read, skipped_).clamp_min_(0);
    write_ = checked_lines(write, skipped_);

    // A speculative step may have left tokens that were then rejected.
    fresh_ = computed_.present() ? computed_->eq(0).logical_or_(skipped_) : skipped_;
    const int64_t least = weight_.shape[0] - 1;
    valid_ = item.new_full(item.sizes(), kept());
    if (accepted_.present() && kept() > least) {
      valid_ = checked_indices(op_, accepted_->masked_fill(fresh_, 1),
                               {.low = 1, .bound = kept() - least + 2},
                               "num_accepted_tokens must be from 1 to below {bound}, got {value}")
                   .add_(least - 1);
    }
    valid_.masked_fill_(fresh_, least);
  }

  // The tokens at these positions of these sequences. Negative positions are in the cache.
  Tensor rows_at(const Tensor& item, const Tensor& position) const {
    const Tensor in_cache = valid_.take(item).add(item, kept());
    const Tensor origin =
        in_cache.where(position.lt(0), begin_.take(item).add_(length_.numel() * kept()));
    return rows_.index_select(0, origin.add(position).clamp_(0, rows_.size(0) - 1).flatten());
  }

  void store(const Tensor& rows, const Tensor& lines, const Tensor& places) const {
    cache::copy_rows(op_, cache::slots_in(lines, kept(), places),
                     {{op_.describe("x", rows), states_, kept()}});
    op_.write_back();
  }

  // They end with their line, whose start stays as it is if they are too few.
  void store_last_tokens() const {
    const Tensor place = at::arange(kept(), length_.options());
    const Tensor position = length_.unsqueeze(1).add(place.sub(kept()));
    const Tensor item = at::arange(length_.numel(), place.options()).unsqueeze(1);
    store(rows_at(item, position), write_.unsqueeze(1),
          place.expand(position.sizes()).masked_fill(position.add(valid_.unsqueeze(1)).lt(0), -1));
  }

  // For prefix caching: the line of each token that ends a block before its sequence's last, or -1.
  Tensor lines_of_block_ends(const Tensor& item, const Tensor& position, const Tensor& idle) const {
    const Tensor first = checked_column(first_block_->masked_fill(skipped_, 0)).squeeze(1);
    const Tensor done = computed_->to(at::kLong);
    const Tensor final_block = done.add(length_).sub_(1).floor_divide(block_size_);
    const Tensor spanned = final_block.sub(done.floor_divide(block_size_)).clamp_min_(0);
    checked_indices(op_, last_.sub(first).sub_(spanned).clamp_min_(0), {.bound = 1},
                    "the first and last scheduled blocks must stay within a sequence's tokens, got "
                    "{value} blocks more");
    const Tensor next = position.add(done.take(item)).add_(1);
    const Tensor column =
        last_.sub(final_block).take(item).add_(next.floor_divide(block_size_)).sub_(1);
    const Tensor unused = next.remainder(block_size_)
                              .ne(0)
                              .logical_or_(idle)
                              .logical_or_(column.lt(first.take(item)))
                              .logical_or_(column.ge(last_.take(item)));
    return checked_lines(lines_->take(column.masked_fill_(unused, 0).add_(item, lines_->size(1))),
                         unused);
  }

  Op& op_;
  Arg x_ = op_.tensor("x"), weight_ = op_.tensor("weight"), states_ = op_.tensor("conv_states");
  Arg starts_ = op_.tensor("query_start_loc"), lines_ = op_.tensor("cache_indices");
  Arg accepted_ = op_.tensor("num_accepted_tokens"), computed_ = op_.tensor("num_computed_tokens");
  Arg first_block_ = op_.tensor("block_idx_first_scheduled_token");
  Arg last_block_ = op_.tensor("block_idx_last_scheduled_token");
  Arg initial_block_ = op_.tensor("initial_state_idx");
  int64_t block_size_ = number("block_size", 128);
  bool zeroes_start_ = false;
  Size items_;

  // Of each sequence.
  Tensor begin_, length_;
  Tensor read_, write_;     // Its lines.
  Tensor last_;             // The column of cache_indices that names the second.
  Tensor skipped_, fresh_;  // Whether it is a pad, and whether it has no past.
  Tensor valid_;            // How many tokens at the start of its line precede it.
  Tensor rows_;             // The lines that are read, then x.
};

void cached_convolution(Op& op, Out y) {
  CachedConvolution convolution(op);
  const Arg x = op.tensor("x");
  Op::result(y, x.dtype, x.shape);
  if (!op.traces()) y = convolution.run(x->new_zeros({}));
}

void cached_convolution_in_place(Op& op) {
  CachedConvolution convolution(op);
  const Tensor x = op.arguments().tensor("x");
  if (!op.traces()) x.copy_(convolution.run(x));
}

constexpr const char* kCachedConvolutionOptions =
    ", *, Tensor? query_start_loc=None, Tensor? cache_indices=None, Tensor? "
    "initial_state_mode=None, Tensor? bias=None, Tensor? num_accepted_tokens=None, str? "
    "activation=\"None\", int? pad_slot_id=-1, int? run_mode=0, int? residual_connection=0, int? "
    "max_query_len=-1, Tensor? num_computed_tokens=None, Tensor? "
    "block_idx_first_scheduled_token=None, Tensor? block_idx_last_scheduled_token=None, Tensor? "
    "initial_state_idx=None, int? block_size=128, str? conv_mode=\"default\")";

}  // namespace

const Operator kCachedConvolution({
    .schema = {"npu_fused_causal_conv1d(Tensor x, Tensor weight, Tensor(a!) conv_states",
               kCachedConvolutionOptions, " -> Tensor"},
    .summary = "[A causal convolution](fused-ops.md#causal-convolutions) of sequences that go on "
               "from `conv_states`, which it updates.",
    .examples = "half(2 * n, 8), half(3, 8), half(16, 4, 8), query_start_loc=arange(n + 1).int() * "
                "2, cache_indices=order(n), num_accepted_tokens=ints(2, n) + 1",
    .body = cached_convolution,
    .chips = k950,
    .hints = "run_mode max_query_len",
});

const Operator kCachedConvolutionInPlace({
    .schema = {"npu_fused_causal_conv1d_v2(Tensor(a!) x, Tensor weight, Tensor(b!) conv_states",
               kCachedConvolutionOptions, " -> ()"},
    .summary = "`npu_fused_causal_conv1d`, with its result in `x`.",
    .examples = "half(n, 2, 8), half(3, 8), half(16, 2, 8), cache_indices=order(n)",
    .body = cached_convolution_in_place,
    .chips = k950,
    .hints = "run_mode max_query_len",
});

}  // namespace anynpu::backend::recurrent
