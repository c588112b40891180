#pragma once

#include <memory>

#include "torch/npu_ops/collective/group.h"

// How dispatch and combine find where tokens go. Every rank gathers all ranks' choices, and picks
// its own from them, so no size depends on data.
namespace anynpu::backend::collective {

// Where the experts are. The first `shared_ranks` ranks have a shared expert each, and the others
// `per_rank` routed ones. Ids from `routed` on are zero, copy and constant experts, on no rank.
struct Placement {
  // Checks the arguments that dispatch and combine share, for tokens of `width` values.
  Placement(Op& op, Size width);

  int64_t all_experts() const { return routed + zero + copy + constant; }
  bool has_shared_expert() const { return rank < shared_ranks; }
  int64_t own_experts() const { return has_shared_expert() ? 1 : per_rank; }
  int64_t ranks_per_shared() const { return shared_ranks / shared; }
  // The most rows that can arrive.
  Size capacity() const;

  Arg ids, mask;
  int64_t ranks, rank, routed, shared_ranks, zero, copy, constant;
  int64_t shared = 0, per_rank = 0;
  Size tokens, topk;
  Size most_tokens;  // Of any rank.
};

// A *choice* is one of a token's experts: its top k, and then the shared ones.
struct Routes {
  // A collective.
  Routes(Op& op, const Placement& placement, Size width);

  // Call it after the last collective: a rank that raised before one would leave the others
  // waiting.
  void check_data(Op& op, const Placement& p) const;

  // The rows of all ranks, each padded to `most_tokens`.
  Tensor gather(const Tensor& rows) const;
  // The same for the weights of the top k, with 1 for each shared expert.
  Tensor gather_weights(const Tensor& weights) const;
  // For each of this rank's top-k choices, how many earlier ones have its expert.
  Tensor places_in_experts() const;

  std::shared_ptr<hccl::Communicator> group;
  int64_t most_tokens;
  Tensor ids;    // [tokens, topk]. -1 where the mask is false, or the id out of range.
  Tensor slots;  // Likewise, but only routed experts.
  // Of all ranks, [ranks * most_tokens, choices]: which choices arrive here.
  Tensor arrives;
  // Those choices in the order of their rows, and then the others. A row's key is its expert on
  // this rank * ranks + the rank that it is from.
  Tensor order, keys;
  Tensor ends;  // Of each key's rows.
};

}  // namespace anynpu::backend::collective
