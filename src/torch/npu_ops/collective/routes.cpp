#include "torch/npu_ops/collective/routes.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/searchsorted.h>

#include "runtime/rule_table.h"
#include "runtime/settings.h"
#include "torch/npu_ops/core/indices.h"

namespace anynpu::backend::collective {
namespace {

constexpr int64_t kMostExperts = 1 << 20;
constexpr int64_t kMegabyte = 1 << 20;

int64_t checked_number(const Op& op, std::string_view argument, int64_t low, int64_t high) {
  const int64_t value = op.arguments()[argument].toOptional<int64_t>().value_or(0);
  op.check_between(argument, value, low, high);
  return value;
}

std::string_view algorithm_of(const Op& op) {
  const c10::IValue& name = op.arguments()["comm_alg"];
  return name.isNone() ? "" : name.toStringView();
}

bool is_chip(Families families) { return (settings().chip.family & families) != 0; }

void limit_dispatch_form(const Op& op, const Placement& p, Size width) {
  const bool on_a2 = is_chip(kA2), is_layered = algorithm_of(op) == "hierarchy";
  const int64_t most_tokens = on_a2 == is_layered ? 512 : 256;
  const bool width_fits = on_a2 ? width % 32 == 0 && width <= (is_layered ? 10240 : 7168)
                                : width >= 1024 && width <= 8192;
  op.limit(rules::kMoeDispatchForm,
           width_fits && p.tokens > 0 && p.most_tokens <= most_tokens && p.topk <= 16, "got ",
           p.tokens, " of up to ", p.most_tokens, " tokens of size ", width, ", with ", p.topk,
           " experts each");
  op.limit(rules::kMoeDispatchForm, !on_a2 || (p.shared_ranks == 0 && p.constant == 0),
           "got shared or constant experts");
}

void limit_buffer(const Op& op, const Placement& p, int64_t width, int64_t megabytes) {
  if (algorithm_of(op) == "hierarchy") return;
  const auto aligned = [](int64_t bytes, int64_t step) { return (bytes + step - 1) / step * step; };
  const int64_t tokens = p.most_tokens, row = 2 * width;
  const int64_t half = is_chip(kA2)
                           ? (int64_t{p.capacity()} * row) + (2 * kMegabyte)
                           : (p.per_rank * tokens * p.ranks * aligned(aligned(row, 32) + 64, 512)) +
                                 ((int64_t{p.topk} + p.shared) * tokens * aligned(row, 512));
  op.limit(is_chip(kA2) ? rules::kMoeDispatchForm : rules::kHcclBufferSize,
           2 * half <= megabytes * kMegabyte, "HCCL_BUFFSIZE is too SMALL: maxBs = ", tokens,
           ", h = ", width, " and k = ", p.topk, " need ", (2 * half / kMegabyte) + 1,
           "MB, HCCL_BUFFSIZE=", megabytes, "MB");
}

// The choices of this rank's tokens, as rank * per_rank + the expert on that rank.
Tensor with_shared_experts(const Tensor& slots, const Placement& p) {
  if (p.shared == 0) return slots;
  const int64_t copies = p.ranks_per_shared();
  Tensor shared = at::arange(p.shared, slots.options()).mul_(copies).add_(p.rank % copies);
  shared = shared.mul_(p.per_rank).repeat({slots.size(0), 1});
  if (p.mask.present()) {
    const Tensor active = p.mask.rank() == 1 ? *p.mask : p.mask->any(1);
    shared.masked_fill_(active.logical_not().unsqueeze(1), -1);
  }
  return at::cat({slots, shared}, 1);
}

Tensor idle_choices(const Placement& p) {
  return (p.mask.rank() == 1 ? p.mask->unsqueeze(1) : *p.mask).logical_not();
}

Tensor padded_rows(const Tensor& rows, int64_t count, int64_t value) {
  if (rows.size(0) == count) return rows;
  return at::constant_pad_nd(rows, {0, 0, 0, count - rows.size(0)}, value);
}

}  // namespace

Placement::Placement(Op& op, Size width)
    : ids(op.tensor("expert_ids")),
      mask(op.tensor("x_active_mask")),
      ranks(checked_number(op, "ep_world_size", 1, kMostExperts)),
      rank(checked_number(op, "ep_rank_id", 0, ranks - 1)),
      routed(checked_number(op, "moe_expert_num", 1, kMostExperts)),
      shared_ranks(checked_number(op, "shared_expert_rank_num", 0, ranks - 1)),
      zero(checked_number(op, "zero_expert_num", 0, INT32_MAX - routed)),
      copy(checked_number(op, "copy_expert_num", 0, INT32_MAX - routed - zero)),
      constant(checked_number(op, "const_expert_num", 0, INT32_MAX - routed - zero - copy)) {
  op.check_tensor(ids, {kInt32});
  op.check_rank(ids, 2);
  tokens = ids.shape[0];
  topk = ids.shape[1];
  op.check_between("the experts of a token", topk, 1, all_experts());
  op.check_optional(mask, {kBool}, {{tokens}, ids.shape});

  op.check(routed % (ranks - shared_ranks) == 0, "moe_expert_num must divide among the ",
           ranks - shared_ranks, " ranks without a shared expert, got ", routed);
  per_rank = routed / (ranks - shared_ranks);
  const int64_t wanted = op.arguments()["shared_expert_num"].toInt();
  op.check(
      shared_ranks == 0 ? wanted == 0 || wanted == 1 : wanted > 0 && shared_ranks % wanted == 0,
      "shared_expert_num must divide shared_expert_rank_num, or be 0 or 1 if that is 0, got ",
      wanted, " and ", shared_ranks);
  shared = shared_ranks == 0 ? 0 : wanted;

  const int64_t all_tokens = checked_number(op, "global_bs", 0, INT32_MAX);
  most_tokens = all_tokens == 0 ? tokens : Size(all_tokens / ranks);
  op.check(all_tokens % ranks == 0 && tokens <= most_tokens,
           "global_bs must be 0, or ep_world_size times the most tokens of a rank, got ",
           all_tokens, " for ", tokens, " tokens and ", ranks, " ranks");
  op.unsupported("tp_world_size", checked_number(op, "tp_world_size", 0, INT32_MAX) > 1, "above 1");
  if (!is_chip(k950)) {
    op.check_choice("comm_alg", algorithm_of(op),
                    {"", "fullmesh", "fullmesh_v1", "fullmesh_v2", "hierarchy"});
  }
  limit_dispatch_form(op, *this, width);
}

Size Placement::capacity() const {
  if (!has_shared_expert()) return most_tokens * ranks * min(topk, per_rank);
  return most_tokens * ((ranks + ranks_per_shared() - 1) / ranks_per_shared());
}

Routes::Routes(Op& op, const Placement& placement, Size width)
    : group(find_group(op, "group_ep", "ep_world_size")), most_tokens(placement.most_tokens) {
  const Placement& p = placement;
  op.check(p.rank == group->rank(), "ep_rank_id must be this rank's in the group, ", group->rank(),
           ", got ", p.rank);
  limit_buffer(op, p, width, group->buffer_megabytes());

  ids = p.ids->to(at::kLong);
  ids.masked_fill_(ids.ge(p.all_experts()).logical_or_(ids.lt(0)), -1);
  if (p.mask.present()) ids.masked_fill_(idle_choices(p), -1);
  slots = ids.add(p.shared_ranks * p.per_rank)
              .masked_fill_(ids.lt(0).logical_or_(ids.ge(p.routed)), -1);

  const std::string terms =
      concat(p.routed, " experts, ", p.shared, " shared on ", p.shared_ranks, " ranks, top ",
             p.topk, ", width ", width, ", ", most_tokens, " tokens (see global_bs)");
  const Tensor experts =
      gather_rows(*group, padded_rows(with_shared_experts(slots, p), most_tokens, -1), terms)
          .sub_(p.rank * p.per_rank);
  arrives = experts.ge(0).logical_and_(experts.lt(p.own_experts()));
  const int64_t key_count = p.own_experts() * p.ranks;
  const Tensor unsorted = experts.mul(p.ranks);
  unsorted.view({p.ranks, experts.numel() / p.ranks})
      .add_(at::arange(p.ranks, experts.options()).unsqueeze(1));
  std::tie(keys, order) = unsorted.masked_fill_(arrives.logical_not(), key_count)
                              .flatten()
                              .sort(/*stable=*/true, /*dim=*/0, /*descending=*/false);
  ends = at::searchsorted(keys, at::arange(1, key_count + 1, keys.options()))
             .clamp_max_(int64_t{p.capacity()});
}

void Routes::check_data(Op& op, const Placement& p) const {
  checked_indices(op, p.mask.present() ? p.ids->masked_fill(idle_choices(p), 0) : *p.ids,
                  {.bound = p.all_experts()},
                  "expert_ids must be from 0 to below {bound}, got {value}");
  if (p.mask.rank() == 1) {
    checked_indices(op, p.mask->slice(0, 1).gt(p.mask->slice(0, 0, -1)).to(at::kInt), {.bound = 1},
                    "an x_active_mask with one axis must have no True after a False");
  }
  checked_indices(op, arrives.sum().view({1}), {.bound = p.capacity() + 1},
                  "expert_ids must not name an expert twice for one token: {value} rows arrive");
}

Tensor Routes::gather(const Tensor& rows) const {
  return gather_rows(*group, padded_rows(rows, most_tokens, 0));
}

Tensor Routes::gather_weights(const Tensor& weights) const {
  const int64_t shared = arrives.size(1) - weights.size(1);
  return gather(at::cat({weights, weights.new_ones({weights.size(0), shared})}, 1));
}

Tensor Routes::places_in_experts() const {
  const auto [sorted, from] =
      slots.flatten().sort(/*stable=*/true, /*dim=*/0, /*descending=*/false);
  const Tensor places =
      at::arange(sorted.numel(), sorted.options()).sub_(at::searchsorted(sorted, sorted));
  return places.scatter(0, from, places).masked_fill_(slots.flatten().lt(0), 0);
}

}  // namespace anynpu::backend::collective
