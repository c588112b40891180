"""Schemas, fake kernels and traced gradients."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import torch_npu
from moe.calls import LABELS, sample_calls
from moe.harness import random_experts, to_npu
from support import full_opcheck

DIFFERENTIABLE = {
    "permute",
    "unpermute",
    "unpermute_plain",
    "permute_ep",
    "unpermute_ep",
    "map_permute",
    "map_permute_padded",
    "map_unpermute",
    "map_unpermute_padded",
    "gating",
}


@pytest.mark.parametrize("label", LABELS)
def test_opcheck(label):
    op, arguments = sample_calls()[label]
    arguments = to_npu(arguments)
    for value in arguments.values():
        if label in DIFFERENTIABLE and torch.is_tensor(value) and value.is_floating_point():
            value.requires_grad_()
    keywords = {one.name for one in op._schema.arguments if one.kwarg_only}
    args = [
        arguments.get(one.name, one.default_value)
        for one in op._schema.arguments
        if not one.kwarg_only
    ]
    kwargs = {name: value for name, value in arguments.items() if name in keywords}
    full_opcheck(op, args, kwargs)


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
