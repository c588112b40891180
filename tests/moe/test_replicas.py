"""Balancing tokens over replicas, and the gate's gradient as an operator of its own."""

import math

import pytest
import torch

import torch_npu
from operators.quantized import FLOATS, assert_close, on_npu, randn


@pytest.mark.parametrize(("mode", "rank"), [(0, 0), (0, 3), (0, 6), (1, -1)])
def test_update_expert(mode, rank):
    table = torch.cat([torch.randint(1, 5, (9, 1)), torch.randint(99, (9, 4))], 1).int()
    ids, scales, thresholds = torch.randint(9, (11, 3)), torch.rand(11, 3), torch.rand(3) / 2
    options = {"local_rank_id": rank, "world_size": 7, "balance_mode": mode}

    def replica(token, expert):
        count, *replicas = table[expert].tolist()
        return replicas[token % count if mode else rank // math.ceil(7 / count)]

    placed, kept = on_npu(torch_npu.npu_moe_update_expert, ids, table, **options)
    assert placed.tolist() == [[replica(t, e) for e in row] for t, row in enumerate(ids)]
    assert kept.all()

    active = torch.arange(11) < 8
    options |= {"expert_scales": scales, "pruning_threshold": thresholds, "active_mask": active}
    _, kept = on_npu(torch_npu.npu_moe_update_expert, ids, table, **options)
    shares = scales.double() / scales.double().sum(1, True)
    assert torch.equal(kept, (shares >= thresholds) & active[:, None])


@pytest.mark.parametrize("dtype", FLOATS)
def test_gating_top_k_backward(dtype):
    x, grad = randn(7, 16).double().requires_grad_(), randn(7, 3, dtype=dtype)
    picked, experts = x.sigmoid().topk(3)
    (2.5 * picked / (picked.sum(1, True) + 0.01)).backward(grad.double())
    dx = on_npu(
        torch_npu.npu_moe_gating_top_k_backward,
        *(x.sigmoid().float(), grad, experts.int()),
        norm_type=1,
        routed_scaling_factor=2.5,
        eps=0.01,
    )
    assert_close(dx, x.grad, dtype)
