#include "torch/npu_ops/recurrent/chunks.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/linalg_solve_triangular.h>
#include <ATen/ops/searchsorted.h>

namespace anynpu::backend::recurrent {
namespace {

constexpr int64_t kChunk = ChunkedDeltaRule::kChunk;
// A gate this low forgets all, and keeps the differences of its running sum exact enough.
constexpr double kLowestGate = -100;

// Each sequence starts a new chunk. There are as many as the worst case needs, and the spare ones
// are all padding, which leaves a state as it is.
struct Chunks {
  static Chunks of(const Tensor& ends, int64_t tokens) {
    const Tensor sizes = ends.diff(1, 0, ends.new_zeros({1}));
    const Tensor counts = sizes.add(kChunk - 1).floor_divide_(kChunk), passed = counts.cumsum(0);
    const Tensor numbers = at::arange((tokens / kChunk) + ends.numel(), ends.options());
    const Tensor owners =
        at::searchsorted(passed, numbers, false, /*right=*/true).clamp_max_(ends.numel() - 1);
    const Tensor shifts = ends.sub(sizes).sub_(passed.sub(counts), kChunk).index_select(0, owners);
    const Tensor places =
        shifts.add(numbers, kChunk).unsqueeze(1).add(at::arange(kChunk, ends.options()));
    const Tensor padding = places.ge(ends.index_select(0, owners).unsqueeze(1));
    return {owners, places.masked_fill(padding, tokens), padding};
  }

  Chunks slice(int64_t begin, int64_t end) const {
    return {sequences.slice(0, begin, end), tokens.slice(0, begin, end),
            padding.slice(0, begin, end)};
  }

  // From [T, some heads, D] to float32 [chunks, heads, kChunk, D].
  Tensor gather(const Tensor& values, int64_t heads) const {
    const Tensor found = values.index_select(0, tokens.flatten().clamp_max(values.size(0) - 1))
                             .masked_fill_(padding.view({-1, 1, 1}), 0)
                             .unflatten(0, tokens.sizes())
                             .transpose(1, 2);
    return found.to(at::kFloat, false, true, c10::MemoryFormat::Contiguous)
        .repeat_interleave(heads / values.size(1), 1);
  }

  Tensor sequences;  // [chunks]
  Tensor tokens;     // [chunks, kChunk], with the number of tokens for padding.
  Tensor padding;
};

void advance(const ChunkedDeltaRule& rule, const Chunks& chunks, const Tensor& states,
             const Tensor& out) {
  const int64_t heads = rule.value.size(1);
  const Tensor query = chunks.gather(rule.query, heads).mul_(rule.scale),
               key = chunks.gather(rule.key, heads),
               beta = chunks.gather(rule.beta.unsqueeze(2), heads);
  const Tensor logs =
      rule.g.defined() ? chunks.gather(rule.g.unsqueeze(2), heads).clamp_min_(kLowestGate).cumsum(2)
                       : beta.new_zeros(beta.sizes());
  // How much of token j is left at token i, and of the state before the chunk.
  const Tensor between = logs.sub(logs.mT()).tril_().exp_().tril_(), kept = logs.exp();

  // What each token writes is `fresh - recall @ state.T`.
  const Tensor weighed = key.mul(beta), earlier = weighed.matmul(key.mT()).mul_(between);
  const auto solve = [&](const Tensor& right) {
    return at::linalg_solve_triangular(earlier, right, /*upper=*/false, /*left=*/true,
                                       /*unitriangular=*/true);
  };
  const Tensor fresh = solve(chunks.gather(rule.value, heads).mul_(beta)),
               recall = solve(weighed.mul(kept));
  const Tensor scores = query.matmul(key.mT()).mul_(between), asking = query.mul(kept),
               lasting = key.mul(between.select(2, -1).unsqueeze(3));

  const Tensor results = fresh.new_empty(fresh.sizes());
  for (int64_t i = 0; i < results.size(0); ++i) {
    const Tensor sequence = chunks.sequences.narrow(0, i, 1);
    const Tensor state = states.index_select(0, sequence)[0];
    const Tensor written = fresh[i].baddbmm(recall[i], state.mT(), 1, -1);
    results[i].copy_(scores[i].bmm(written).baddbmm_(asking[i], state.mT()));
    state.mul_(kept[i].slice(1, -1)).baddbmm_(written.mT(), lasting[i]);
    states.index_copy_(0, sequence, state.unsqueeze(0));
  }
  out.index_copy_(0, chunks.tokens.flatten(),
                  results.transpose(1, 2).flatten(0, 1).to(out.scalar_type()));
}

}  // namespace

Tensor ChunkedDeltaRule::run(const Tensor& states, bool on_host) const {
  const int64_t tokens = value.size(0), heads = value.size(1);
  const Chunks all = Chunks::of(ends, tokens);
  const Tensor out = value.new_zeros({tokens + 1, heads, value.size(2)});  // Padding has the last.
  const int64_t budget = on_host ? 1 << 19 : 1 << 25;
  const int64_t step =
      std::max<int64_t>(budget / (heads * kChunk * (kChunk + key.size(2) + value.size(2))), 1);
  for (int64_t begin = 0; begin < all.sequences.numel(); begin += step)
    advance(*this, all.slice(begin, begin + step), states, out);
  return out.narrow(0, 0, tokens);
}

}  // namespace anynpu::backend::recurrent
