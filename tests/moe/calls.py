"""A valid call of each operator, for tests that apply to all of them."""

import torch

from moe import reference
from moe.harness import random_experts


def sample_calls():
    """By label: the operator and its arguments by name, on the CPU."""
    npu, ours = torch.ops.npu, torch.ops.anynpu
    x, y, probs, dense = torch.randn(6, 8), torch.randn(12, 8), torch.rand(6, 2), torch.rand(6, 4)
    experts = random_experts(6, 2, 4)
    dst = reference.places(experts)
    routing_map = torch.zeros(6, 4, dtype=torch.bool).scatter(1, experts.long(), True)
    row_tokens = reference.padded_tokens(routing_map, 3).int()
    span, local = [3, 10], torch.randn(7, 8)
    counted = {"expert_num": 4, "expert_tokens_num_flag": True}

    def call(op, *args, **kwargs):
        names = [argument.name for argument in op.default._schema.arguments]
        return op.default, dict(zip(names, args, strict=False)) | kwargs

    return {
        "permute": call(npu.npu_moe_token_permute, x, experts, -2),
        "permute_grad": call(npu.npu_moe_token_permute_grad, x, y, experts, dst),
        "permute_grad_v2": call(npu.npu_moe_token_permute_grad_v2, y, dst, 6, x.dtype, 2),
        "unpermute": call(npu.npu_moe_token_unpermute, y, dst, probs),
        "unpermute_plain": call(npu.npu_moe_token_unpermute, local, dst),
        "unpermute_grad": call(npu.npu_moe_token_unpermute_grad, y, x, dst, probs),
        "unpermute_grad_v2": call(npu.npu_moe_token_unpermute_grad_v2, y, dst, 7, y.dtype),
        "permute_ep": call(ours.moe_token_permute_with_ep, x, experts, probs, span),
        "permute_ep_grad": call(
            ours.moe_token_permute_with_ep_grad, local, dst, torch.randn(7), 2, span
        ),
        "unpermute_ep": call(ours.moe_token_unpermute_with_ep, local, dst, probs, 2, span),
        "unpermute_ep_grad": call(
            ours.moe_token_unpermute_with_ep_grad, x, dst, num_topk=2, range=[-9, 50]
        ),
        "map_permute": call(
            npu.npu_moe_token_permute_with_routing_map,
            x,
            routing_map,
            probs=dense,
            num_out_tokens=13,
        ),
        "map_permute_padded": call(
            npu.npu_moe_token_permute_with_routing_map, x, routing_map, drop_and_pad=True
        ),
        "map_permute_grad": call(
            npu.npu_moe_token_permute_with_routing_map_grad,
            y,
            torch.randn(12),
            dst,
            routing_map,
            4,
            6,
            False,
        ),
        "map_unpermute": call(
            npu.npu_moe_token_unpermute_with_routing_map,
            y,
            dst,
            [6, 8],
            probs=dense,
            routing_map=routing_map,
        ),
        "map_unpermute_padded": call(
            npu._npu_moe_token_unpermute_with_routing_map, y, row_tokens, [6, 8], drop_and_pad=True
        ),
        "map_unpermute_grad": call(
            npu.npu_moe_token_unpermute_with_routing_map_grad,
            x,
            dst,
            dst,
            routing_map,
            y,
            dense,
            False,
            [6, 8],
        ),
        "softmax": call(npu.npu_moe_gating_top_k_softmax, x, torch.rand(6) < 0.5, 3),
        "softmax_v2": call(npu.npu_moe_gating_top_k_softmax_v2, x, k=3, output_softmax=True),
        "gating": call(npu.npu_moe_gating_top_k, x, 3, group_count=2, norm_type=2),
        "init": call(npu.npu_moe_init_routing, x, dst.view(6, 2), experts, 4),
        "init_v2": call(
            npu.npu_moe_init_routing_v2,
            x,
            experts,
            scale=torch.rand(6),
            active_num=9,
            expert_tokens_num_type=2,
            **counted,
        ),
        "init_v2_padded": call(
            npu.npu_moe_init_routing_v2,
            x,
            experts,
            drop_pad_mode=1,
            expert_capacity=2,
            quant_mode=1,
            **counted,
        ),
        "finalize": call(
            npu.npu_moe_finalize_routing, y, x, x, torch.randn(4, 8), probs, dst, experts
        ),
        "count": call(npu.npu_moe_compute_expert_tokens, experts.flatten().sort().values, 4),
        "re_routing": call(npu.npu_moe_re_routing, x.half(), torch.tensor([[1, 2], [0, 3]])),
    }


LABELS = list(sample_calls())
