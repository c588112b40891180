import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torch_npu
from moe import reference
from moe.harness import check, check_gradients, floats, random_experts, seeds, widths, with_drops

permute = torch_npu.npu_moe_token_permute_with_routing_map
unpermute = torch_npu.npu_moe_token_unpermute_with_routing_map
token_counts = st.sampled_from([1, 5, 40, 600])


@given(seeds, token_counts, st.integers(1, 5), widths, floats)
def test_dropless(seed, tokens, topk, width, dtype):
    torch.manual_seed(seed)
    experts = random_experts(tokens, topk, 7).sort(1).values.long()
    routing_map = torch.zeros(tokens, 7, dtype=torch.bool).scatter(1, experts, True)
    dst, rows = reference.places(experts), tokens * topk
    x, y = torch.randn(tokens, width).to(dtype), torch.randn(rows, width).to(dtype)
    probs = torch.rand(tokens, 7).to(dtype)

    permuted = reference.spread(x, dst, topk, rows)
    check(permute, (x, routing_map), (permuted, None, dst), {"num_out_tokens": rows + tokens - 1})
    check_gradients(
        lambda x, probs: permute(x, routing_map.npu(), probs=probs, num_out_tokens=rows)[:2],
        lambda x, probs: (reference.spread(x, dst, topk, rows), probs.T[routing_map.T]),
        x,
        probs,
    )
    dst = with_drops(dst)
    check_gradients(
        lambda y, probs: (
            unpermute(y, dst.npu(), x.shape, probs=probs, routing_map=routing_map.npu()),
        ),
        lambda y, probs: (reference.combine(y, dst, topk, probs.gather(1, experts)),),
        y,
        probs,
    )
    check(unpermute, (y, dst, x.shape), reference.combine(y, dst, topk))


@given(
    seeds, token_counts, st.floats(0, 1), widths, floats, st.sampled_from([torch.bool, torch.int8])
)
def test_padded(seed, tokens, share, width, dtype, map_dtype):
    torch.manual_seed(seed)
    capacity = max(round(share * tokens), 1)
    routing_map = torch.rand(tokens, 5) < 0.4
    row_tokens = reference.padded_tokens(routing_map, capacity)
    row_experts = torch.arange(5).repeat_interleave(capacity)
    routing_map = (routing_map * -3).to(map_dtype)
    x, y = torch.randn(tokens, width).to(dtype), torch.randn(5 * capacity, width).to(dtype)
    probs = torch.rand(tokens, 5).to(dtype)

    options = {"num_out_tokens": 5 * capacity, "drop_and_pad": True}
    check(permute, (x, routing_map), (x[row_tokens], None, row_tokens.int()), options)
    check_gradients(
        lambda x, probs: permute(x, routing_map.npu(), probs=probs, **options)[:2],
        lambda x, probs: (x[row_tokens], probs[row_tokens, row_experts]),
        x,
        probs,
    )

    indices = with_drops(row_tokens.int())
    valid = indices == row_tokens

    def formula(y, probs=None):
        terms = y if probs is None else y * probs[row_tokens, row_experts, None]
        return (torch.zeros(tokens, width).index_add(0, row_tokens[valid], terms[valid]),)

    for inputs in ([y, probs], [y]):
        check_gradients(
            lambda y, probs=None: (
                unpermute(y, indices.npu(), x.shape, probs=probs, drop_and_pad=True),
            ),
            formula,
            *inputs,
        )


def test_the_padded_gradient_takes_its_pairs_in_any_order():
    grad, rows, tokens = (
        torch.randn(4, 3),
        torch.randperm(6).int(),
        torch.tensor([3, 0, 3, 1, 0, 2]).int(),
    )
    expected = torch.empty(6, 3).index_copy(0, rows.long(), grad[tokens])
    args = grad, rows, tokens, None, None, None, True, [4, 3]
    check(torch_npu.npu_moe_token_unpermute_with_routing_map_grad, args, (expected, None))


def test_a_token_with_too_many_experts_is_reported():
    routing_map = torch.tensor([[1, 1, 1], [0, 0, 1]]).bool().npu()
    with pytest.raises(RuntimeError, match="routing_map"):
        permute(torch.ones(2, 1).npu(), routing_map, num_out_tokens=4)
        torch.npu.synchronize()


def test_a_token_with_too_few_experts_gets_unused_slots():
    routing_map = torch.tensor([[1, 1, 0], [0, 0, 1]], dtype=torch.bool)
    x, probs = torch.tensor([[1.0], [2.0]]), torch.tensor([[1.0, 2, 3], [4, 5, 6]])
    expected = (
        torch.tensor([[1.0], [1], [2], [0]]),
        torch.tensor([1.0, 2, 6, 0]),
        torch.tensor([0, 1, 2, -1]).int(),
    )
    check(permute, (x, routing_map), expected, {"probs": probs, "num_out_tokens": 4})


def test_no_rows():
    for tokens in (0, 3):
        routing_map = torch.zeros(tokens, 2, dtype=torch.bool).npu()
        for padded in (False, True):
            x, probs = (torch.ones(tokens, size).npu().requires_grad_() for size in (4, 2))
            rows, weights, dst = permute(
                x, routing_map, probs=probs, num_out_tokens=0, drop_and_pad=padded
            )
            out = unpermute(
                rows * weights[:, None],
                dst,
                x.shape,
                probs=probs,
                routing_map=routing_map,
                drop_and_pad=padded,
            )
            out.sum().backward()
            assert rows.shape == (0, 4)
            assert torch.equal(
                torch.cat([out, x.grad, probs.grad], 1).cpu(), torch.zeros(tokens, 10)
            )
