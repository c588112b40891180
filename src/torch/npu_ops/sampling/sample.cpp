// Drawing the next token.

#include <ATen/core/Generator.h>
#include <ATen/ops/arange.h>

#include <cmath>

#include "ops/core/limits.h"
#include "torch/npu_ops/core/record.h"

namespace anynpu::backend::sampling {
namespace {

std::optional<at::Generator> generator_of(const Op& op) {
  return op.arguments()["generator"].toOptional<at::Generator>();
}

void exponential_noise(Op& op, Out y) {
  const Arg self = op.tensor("self");
  const double rate = op.arguments()["lambd"].toDouble();
  op.check_tensor(self, kFloats);
  op.check(rate > 0, "it expects lambd > 0.0, but found lambd=", rate);
  y = std::isinf(rate) ? self->zero_() : self->exponential_(rate, generator_of(op));
}

// What the filters leave of each row. All are [B, V].
struct Candidates {
  Tensor words;    // Those that are left come first.
  Tensor weights;  // Their probabilities, which are not normalised again.
  Tensor dropped;
};

// The filters are [B, 1], and `least` may be undefined.
Candidates filter_words(const Tensor& values, const Tensor& k, const Tensor& p, const Tensor& least,
                        int64_t largest_k, bool are_logits) {
  const auto [sorted, order] = values.sort(/*stable=*/std::optional(true), 1, /*descending=*/true);
  const Tensor rank = at::arange(values.size(1), order.options());
  const Tensor uses_k = k.ge(1).logical_and_(k.le(std::min(largest_k, values.size(1))));
  const Tensor dropped = rank.ge(k).logical_and_(uses_k);
  const Tensor weights = are_logits ? sorted.masked_fill_(dropped, -INFINITY).softmax(1) : sorted;
  dropped.logical_or_(weights.cumsum(1).sub_(weights).ge(p).logical_and_(p.lt(1)));
  const Tensor is_sorted = uses_k.logical_or(p.lt(1));
  if (least.defined()) {
    dropped.logical_or_(weights.lt(weights.narrow(1, 0, 1).mul(least)).logical_or_(least.ge(1)));
  }
  dropped.select(1, 0).zero_();

  // Where neither k nor p applies, Ascend leaves the words in their order, and `q` goes by that.
  const Tensor in_place = order.add(dropped, values.size(1));
  const Tensor moves =
      rank.where(is_sorted, in_place).argsort(/*stable=*/false, 1, /*descending=*/false);
  return {order.gather(1, moves), weights.masked_fill_(dropped, 0).gather(1, moves),
          dropped.gather(1, moves)};
}

void filter_and_sample(Op& op, Out choice, Out kept) {
  const Arguments& given = op.arguments();
  const Arg logits = op.tensor("logits"), k = op.tensor("top_k"), p = op.tensor("top_p");
  const Arg noise = op.tensor("q"), least = op.tensor("min_ps");
  op.check_tensor(logits, kFloats);
  op.check_rank(logits, 2);
  op.check(!logits.shape.empty(), "logits must not be empty, got shape ", logits.shape);
  const Size rows = logits.shape[0];
  op.check_tensor(k, {kInt32}, {{rows}, {rows, 1}});
  for (const Arg* each : {&p, &least}) {
    op.check_optional(*each, kFloats, {{rows}, {rows, 1}});
    ops::limit_to_dtype_of(op, *each, logits);
  }
  const std::string_view mode = given["post_sample"].isNone() ? std::string_view("qSample")
                                                              : given["post_sample"].toStringView();
  const bool draws = op.check_choice("post_sample", mode, {"qSample", "multiNomial", "None"}) == 1;
  op.unsupported("q", draws && noise.present(), "with multiNomial: pass a generator");
  // A compiler would take two such draws for one.
  op.unsupported("post_sample", draws && op.traces(), "as multiNomial in a compiled graph");
  op.check_optional(noise, {kFloat32}, {logits.shape});
  const int64_t largest_k = given["ks_max"].toOptional<int64_t>().value_or(1024);
  op.check(largest_k > 0, "ks_max must be positive, got ", largest_k);
  Op::result(choice, kInt64, {rows});
  Op::result(kept, kFloat32, logits.shape);
  if (op.traces()) return;

  const auto column = [&](In values) {
    return values.present() ? values->reshape({rows, 1}).to(at::kFloat) : Tensor();
  };
  const bool are_logits = !given.given("input_is_logits");
  const Tensor values = logits->to(at::kFloat);
  const auto [words, weights, dropped] =
      filter_words(values, k->reshape({rows, 1}), column(p), column(least),
                   (std::min<int64_t>(largest_k, 1024) + 7) / 8 * 8, are_logits);
  if (noise.present() && mode == "qSample")
    weights.div_(noise->abs().add_(given["eps"].toOptional<double>().value_or(1e-8)));
  choice =
      words.gather(1, draws ? weights.multinomial(1, /*replacement=*/true, generator_of(op))
                            : weights.masked_fill_(dropped, -INFINITY).argmax(1, /*keepdim=*/true));
  kept = values.new_zeros(values.sizes());
  if (!given.given("is_need_logits")) return;
  kept->scatter_(1, words,
                 values.gather(1, words).masked_fill_(dropped, are_logits ? -INFINITY : 0));
}

}  // namespace

const Operator kExponentialNoise({
    .schema = "npu_sim_exponential_(Tensor(a!) self, float lambd=1, *, Generator? generator=None) "
              "-> Tensor(a!)",
    .summary = "`self.exponential_(lambd)`.",
    .examples = "half(n, 8)",
    .body = exponential_noise,
    .form = Form::kComposite,
    .chips = kFromA2,
});

const Operator kFilterAndSample({
    .schema = "npu_top_k_top_p_sample(Tensor logits, Tensor top_k, Tensor top_p, Tensor? q=None, "
              "float? eps=1e-8, bool? is_need_logits=False, int? top_k_guess=32, Tensor? "
              "min_ps=None, int? ks_max=1024, bool? input_is_logits=True, str? "
              "post_sample='qSample', Generator? generator=None) -> (Tensor, Tensor)",
    .summary =
        "Filters each row by `top_k`, `top_p` and `min_ps`, and picks a word: the likeliest, "
        "the one with the largest probability over `q`, or a random one. Returns it, and if "
        "asked the filtered logits. A `top_k` out of range filters nothing.",
    .examples = "half(n, 32), data(ints(8, n) + 4), full(n).half() / 2, full(n, 32) - 0.5",
    .body = filter_and_sample,
    .chips = kFromA2,
    .hints = "top_k_guess",
    .base_formats = kAllFamilies,
});

}  // namespace anynpu::backend::sampling
