"""A whole layer, traced with its gradient."""

import torch
from torch.fx.experimental.proxy_tensor import make_fx

import torch_npu
from moe.harness import random_experts, to_npu


def test_one_traced_graph_serves_any_number_of_tokens():
    def step(x, probs, experts):
        rows, dst = torch_npu.npu_moe_token_permute(x, experts)
        out = torch_npu.npu_moe_token_unpermute(rows.sin(), dst, probs)
        slots = torch_npu.npu_moe_token_unpermute(rows, dst)
        return torch.autograd.grad(out.square().sum() + slots.square().sum(), (x, probs))

    def inputs(tokens):
        x, probs, experts = to_npu(
            (torch.randn(tokens, 8), torch.rand(tokens, 2), random_experts(tokens, 2, 4))
        )
        return x.requires_grad_(), probs.requires_grad_(), experts

    graph = make_fx(step, tracing_mode="symbolic")(*inputs(5))
    others = inputs(11)
    torch.testing.assert_close(graph(*others), step(*others))
