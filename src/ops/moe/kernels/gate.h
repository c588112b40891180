#pragma once

#include <cmath>
#include <cstdint>
#include <string_view>

#include "ops/core/dispatch.h"

namespace anynpu::ops::moe {

// An unsigned number that sorts as `score` does, with NaN on top. It is never 0.
ANYNPU_HOST_DEVICE inline uint32_t rank_of(float score) {
  if (std::isnan(score)) return UINT32_MAX;
  const auto bits = bit_cast<uint32_t>(score + 0.0F);  // The sum turns -0 into 0.
  return bits >> 31 != 0 ? ~bits : bits | 0x80000000;
}

ANYNPU_HOST_DEVICE inline float score_of(uint32_t rank) {
  return bit_cast<float>(rank >> 31 != 0 ? rank & 0x7FFFFFFF : ~rank);
}

// Scores each token's experts, and picks the best k in descending order; on a tie, the lower first.
struct Gate {
  static constexpr std::string_view kName = "moe::Gate";
  // With more experts, the GPU keeps a token's ranks in `scratch` instead of shared memory.
  static constexpr int64_t kMaxSharedExperts = 2048;

  // The first three are numbered as norm_type is.
  enum class Score : uint8_t { kSoftmax, kSigmoid, kSqrtSoftplus, kLogit };
  // What becomes of the k scores that were picked, before `scale` multiplies them.
  enum class Weight : uint8_t { kScore, kShare, kSoftmax };

  FloatArray logits;
  int64_t tokens = 0;
  int64_t experts = 0;
  int64_t k = 0;
  Score score = Score::kSoftmax;
  Weight weight = Weight::kScore;
  FloatArray bias;                    // Counts for the choice, but not for the weights.
  const uint8_t* finished = nullptr;  // Such a token's experts are all given as `experts`.

  // Experts come only from the best `kept_groups`, judged by their best score or their best two.
  int64_t groups = 1;
  int64_t kept_groups = 1;
  bool judge_by_two = false;

  float eps = 0;
  float scale = 1;

  FloatArray weights;
  int32_t* chosen = nullptr;
  int32_t* slot_numbers = nullptr;  // Optional: choice * tokens + token.
  float* scores = nullptr;          // Optional.
  uint32_t* scratch = nullptr;

  ANYNPU_HOST_DEVICE int64_t ranks_per_token() const { return experts + groups; }

  // `team` is the threads that share the token; see team.h.
  template <class Team>
  ANYNPU_HOST_DEVICE void run(int64_t token, uint32_t* ranks, const Team& team) const {
    const auto logit = [&](int64_t expert) { return logits[token * experts + expert]; };
    float top = 0;
    float total = 1;
    if (score == Score::kSoftmax) {
      top = team.max(experts, -INFINITY, logit);
      total = team.sum(experts, [&](int64_t expert) { return expf(logit(expert) - top); });
    }
    const auto score_at = [&](int64_t expert) { return activate(logit(expert), top, total); };

    team.for_each(experts, [&](int64_t expert) {
      const float value = score_at(expert);
      if (scores != nullptr) scores[token * experts + expert] = value;
      ranks[expert] = rank_of(bias ? value + bias[expert] : value);
    });
    if (kept_groups < groups) drop_groups(ranks, team);

    int32_t* picks = chosen + token * k;
    for (int64_t choice = 0; choice < k; ++choice) {
      const int32_t expert = take_best(ranks, experts, team);
      team.once([&] { picks[choice] = expert; });
    }

    const float best = weight == Weight::kSoftmax && k > 0 ? score_at(picks[0]) : 0;
    const auto picked = [&](int64_t choice) {
      const float value = score_at(picks[choice]);
      return weight == Weight::kSoftmax ? expf(value - best) : value;
    };
    const float divisor = weight == Weight::kScore ? 1 : team.sum(k, picked) + eps;
    team.for_each(k, [&](int64_t choice) {
      const int64_t slot = token * k + choice;
      weights.set(slot, picked(choice) / divisor * scale);
      if (finished != nullptr && finished[token] != 0)
        picks[choice] = static_cast<int32_t>(experts);
      if (slot_numbers != nullptr)
        slot_numbers[slot] = static_cast<int32_t>(choice * tokens + token);
    });
  }

  ANYNPU_HOST_DEVICE float activate(float logit, float top, float total) const {
    switch (score) {
      case Score::kSoftmax: return expf(logit - top) / total;
      case Score::kSigmoid: return 1 / (1 + expf(-logit));
      case Score::kSqrtSoftplus: return sqrtf(logit > 20 ? logit : log1pf(expf(logit)));
      default: return logit;
    }
  }

  // Returns the index of the highest rank, and sets that rank to 0.
  template <class Team>
  ANYNPU_HOST_DEVICE static int32_t take_best(uint32_t* ranks, int64_t count, const Team& team) {
    const uint64_t best = team.max(count, uint64_t{0}, [&](int64_t i) {
      return uint64_t{ranks[i]} << 32 | ~static_cast<uint32_t>(i);
    });
    const auto index = static_cast<int32_t>(~best);
    team.once([&] { ranks[index] = 0; });
    return index;
  }

  template <class Team>
  ANYNPU_HOST_DEVICE void drop_groups(uint32_t* ranks, const Team& team) const {
    const auto size = static_cast<int32_t>(experts / groups);
    uint32_t* group_ranks = ranks + experts;
    team.for_each(groups, [&](int64_t group) {
      uint32_t first = 0;
      uint32_t second = 0;
      for (int64_t expert = group * size; expert < (group + 1) * size; ++expert) {
        const uint32_t rank = ranks[expert];
        if (rank > second) second = rank < first ? rank : first;
        if (rank > first) first = rank;
      }
      group_ranks[group] = judge_by_two ? rank_of(score_of(first) + score_of(second)) : first;
    });
    for (int64_t kept = 0; kept < kept_groups; ++kept) take_best(group_ranks, groups, team);
    team.for_each(experts, [&](int64_t expert) {
      if (group_ranks[static_cast<int32_t>(expert) / size] != 0) ranks[expert] = 0;
    });
  }
};

void run_on_host(const Gate& gate);

}  // namespace anynpu::ops::moe
