"""Token permutation by expert id, with and without expert parallelism."""

import os
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torch_npu
from anynpu import ops
from moe import reference
from moe.harness import (
    FLOATS,
    assert_agree,
    check,
    check_gradients,
    floats,
    random_experts,
    seeds,
    to_npu,
    widths,
    with_drops,
)
from support import host_only, run_python

token_counts = st.sampled_from([0, 1, 2, 7, 33, 150])
topks = st.sampled_from([1, 2, 3, 8, 9, 32, 33])
fractions = st.tuples(st.floats(0, 1), st.floats(0, 1))


def window(slots, shares):
    start, end = sorted(round(share * slots) for share in shares)
    return start, end


def check_all_with_ep(tokens, topk, width, dtype, start, end, probs_dtype=None, drops=False):
    x = torch.randn(tokens, width).to(dtype)
    y = torch.randn(end - start, width).to(dtype)
    q = torch.randn(end - start).to(dtype)
    probs = torch.randn(tokens, topk).to(dtype)
    experts = torch.randint(40, (tokens, topk))
    dst = reference.places(experts)
    rows, span = end - start, (start, end)

    permuted = reference.spread(x, dst, topk, rows, start)
    permuted_probs = reference.spread(probs.flatten(), dst, 1, rows, start)
    check(ops.moe_token_permute_with_ep, (x, experts, probs, span), (permuted, dst, permuted_probs))

    dst = with_drops(dst) if drops else dst
    grads = (
        reference.combine(y, dst, topk, None, start),
        reference.gather(q, dst, start).view(tokens, topk),
    )
    check(ops.moe_token_permute_with_ep_grad, (y, dst, q, topk, span), grads)

    probs = probs.to(probs_dtype or dtype)
    for weights in (probs, None):
        summed = reference.combine(y, dst, topk, weights, start)
        check(ops.moe_token_unpermute_with_ep, (y, dst, weights, topk, span), summed)

    slot_grads = x.float().repeat_interleave(topk, 0)
    weighted = reference.spread(slot_grads * probs.float().view(-1, 1), dst, 1, rows, start)
    dots = (slot_grads.double() * reference.gather(y, dst, start)).sum(1).view(tokens, topk)
    grad = ops.moe_token_unpermute_with_ep_grad
    check(
        grad,
        (x, dst, y, probs, topk, span),
        (weighted.to(dtype), dots.to(probs.dtype)),
        inexact=[1],
    )
    check(
        grad, (x, dst, None, None, topk, span), (reference.spread(x, dst, topk, rows, start), None)
    )


@given(seeds, token_counts, topks, widths, floats, floats, fractions, st.booleans())
def test_with_ep(seed, tokens, topk, width, dtype, probs_dtype, shares, drops):
    torch.manual_seed(seed)
    check_all_with_ep(
        tokens, topk, width, dtype, *window(tokens * topk, shares), probs_dtype, drops
    )


@pytest.mark.parametrize(
    ("tokens", "topk", "width", "dtype", "shares"),
    [
        (3, 512, 40, torch.float16, (0, 1)),
        (5, 2, 0, torch.float32, (0.2, 0.8)),
        (700, 4, 256, torch.bfloat16, (0, 1)),  # Several tokens for each bulk copy.
        (600, 8, 1024, torch.float16, (0.4, 0.5)),
        (70, 16, 9000, torch.bfloat16, (0, 0.2)),  # Rows in several pieces.
        (1030, 1, 2051, torch.float32, (0, 1)),  # These three bypass the CPU's cache.
        (2100, 1, 2051, torch.float16, (0, 1)),
        (2100, 1, 2048, torch.bfloat16, (0, 1)),
        (30000, 3, 2, torch.bfloat16, (0.1, 0.9)),
    ],
)
def test_each_class_of_shape(tokens, topk, width, dtype, shares):
    check_all_with_ep(tokens, topk, width, dtype, *window(tokens * topk, shares), drops=True)


@given(
    seeds,
    token_counts,
    topks,
    widths,
    st.sampled_from([*FLOATS, torch.int8]),
    st.none() | st.integers(-50, 50),
)
def test_permute(seed, tokens, topk, width, dtype, wanted):
    torch.manual_seed(seed)
    x = (torch.randn(tokens, width) * 30).to(dtype)
    experts = torch.randint(4, (tokens, topk), dtype=torch.int32) * 3  # Most experts are idle.
    dst = reference.places(experts)
    rows = len(range(len(dst))[: wanted or None])
    expected = reference.spread(x, dst, topk, rows), dst
    check(torch_npu.npu_moe_token_permute, (x, experts.squeeze(1), wanted), expected)


@pytest.mark.parametrize("count", [1, 1000, 1025, 20001, 70001, 300000])
@pytest.mark.parametrize(
    ("low", "high", "dtype"),
    [
        (5, 6, torch.int32),
        (-3, 509, torch.int64),
        (0, 513, torch.int32),
        (-(2**31), 2**31, torch.int32),
        (-(2**63), 2**63 - 1, torch.int64),
    ],
)
def test_the_sort_is_exact_and_stable_for_any_keys(count, low, high, dtype):
    keys = torch.randint(low, high, (count,))[torch.randint(count, (count,))].to(dtype)
    _, dst = torch_npu.npu_moe_token_permute(torch.zeros(count, 4).npu(), keys.npu())
    assert_agree(dst, reference.places(keys), exact=True)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("wanted", [None, 11])
def test_gradients(dtype, wanted):
    experts = random_experts(9, 3, 5)
    dst = reference.places(experts)
    check_gradients(
        lambda x: torch_npu.npu_moe_token_permute(x, experts.npu(), wanted)[:1],
        lambda x: (reference.spread(x, dst, 3, wanted or 27),),
        torch.randn(9, 20).to(dtype),
    )
    rows = torch.randn(wanted or 27, 20).to(dtype)
    check_gradients(
        lambda y, probs: (torch_npu.npu_moe_token_unpermute(y, dst.npu(), probs),),
        lambda y, probs: (reference.combine(y, dst, 3, probs),),
        rows,
        torch.rand(9, 3),
    )
    check_gradients(
        lambda y: (torch_npu.npu_moe_token_unpermute(y, dst.npu()),),
        lambda y: (reference.combine(y, dst, 1),),
        rows,
    )


@pytest.mark.parametrize(("start", "end"), [(4, 19), (7, 7), (0, 0)])
@pytest.mark.parametrize("topk", [1, 3])
def test_gradients_with_ep(start, end, topk):
    experts = random_experts(20, topk, 5).squeeze(1)
    dst, rows, span = reference.places(experts), end - start, (start, end)
    check_gradients(
        lambda x, probs: ops.moe_token_permute_with_ep(x, experts.npu(), probs, span)[::2],
        lambda x, probs: (
            reference.spread(x, dst, topk, rows, start),
            reference.spread(probs.flatten(), dst, 1, rows, start),
        ),
        torch.randn(20, 6),
        torch.rand(experts.shape),
    )
    # The rows beyond the range are not read, and get a zero gradient.
    for inputs in ([torch.rand(20, topk)], []):
        check_gradients(
            lambda y, probs=None: (
                ops.moe_token_unpermute_with_ep(y, dst.npu(), probs, topk, span),
            ),
            lambda y, probs=None: (reference.combine(y[:rows], dst, topk, probs, start),),
            torch.randn(rows + 2, 6),
            *inputs,
        )


def test_the_gradient_operators():
    x, y, probs, experts = (
        torch.randn(6, 5),
        torch.randn(12, 5),
        torch.rand(6, 2),
        random_experts(6, 2, 4),
    )
    dst = reference.places(experts)
    summed = reference.combine(y, dst, 2)
    check(torch_npu.npu_moe_token_permute_grad, (x, y, experts, dst), summed)
    check(torch_npu.npu_moe_token_permute_grad_v2, (y, dst, 6, x.dtype, 2), summed)

    grads = torch.func.vjp(lambda y, probs: reference.combine(y, dst, 2, probs), y, probs)[1](x)
    check(torch_npu.npu_moe_token_unpermute_grad, (y, x, dst, probs), grads, inexact=[1])
    v2 = torch_npu.npu_moe_token_unpermute_grad_v2
    check(v2, (x, dst, 12, y.dtype, probs), grads, {"permuted_tokens": y}, inexact=[1])
    check(v2, (y, dst, 9, y.dtype), (reference.spread(y, dst, 1, 9), torch.zeros(())))
    check(
        torch_npu._npu_moe_token_unpermute,
        (y, dst, probs),
        (reference.combine(y, dst, 2, probs), y),
    )


def test_without_probs_the_rows_are_not_kept_for_backward():
    rows, dst = torch.randn(8, 4).npu().requires_grad_(), torch.randperm(8).int().npu()
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.dtype), id):
        torch_npu.npu_moe_token_unpermute(rows, dst)
    assert saved == [torch.int32]


@pytest.mark.parametrize("dtype", FLOATS)
def test_strided_and_misaligned_inputs(dtype):
    def views(tensor):
        shifted = torch.cat([tensor.flatten()[:1], tensor.flatten()]).npu()[1:].view(tensor.shape)
        return shifted, torch.stack([tensor, tensor], -1).npu()[..., 1]

    x, probs, experts = (
        torch.randn(200, 512).to(dtype),
        torch.rand(200, 6),
        random_experts(200, 6, 9),
    )
    dst = reference.places(experts)
    y = reference.spread(x, dst, 6, 1200)
    plain = torch_npu.npu_moe_token_unpermute_grad(*to_npu((y, x, dst, probs)))
    for x_view, y_view, experts_view, dst_view, probs_view in zip(
        *map(views, (x, y, experts, dst, probs)), strict=True
    ):
        assert_agree(torch_npu.npu_moe_token_permute(x_view, experts_view)[0], y, exact=True)
        summed = torch_npu.npu_moe_token_unpermute(y_view, dst_view, probs_view)
        assert_agree(summed, reference.combine(y, dst, 6, probs), exact=True)
        grads = torch_npu.npu_moe_token_unpermute_grad(y_view, x_view, dst_view, probs_view)
        assert_agree(grads[0], plain[0].cpu(), exact=True)
        assert_agree(grads[1], plain[1].cpu())


def test_a_repeated_index_writes_one_row_and_zeroes_the_others():
    dst = torch.full((3000,), 5, dtype=torch.int32)
    grad, rows, probs = torch.ones(1000, 64), torch.ones(3000, 64), torch.full((1000, 3), 2.0)
    expected = torch.zeros(3000, 64).index_fill(0, torch.tensor(5), 2), torch.full((1000, 3), 64.0)
    check(torch_npu.npu_moe_token_unpermute_grad, (rows, grad, dst, probs), expected)


@pytest.mark.parametrize("dtype", FLOATS[1:])
def test_every_16_bit_value_is_widened_and_rounded_exactly(dtype):
    rows = torch.arange(-(2**15), 2**15).short().view(dtype).view(-1, 64)
    dst = torch.arange(len(rows), dtype=torch.int32).repeat_interleave(2)
    probs = torch.tensor([0.75, 0.7509766]).repeat(len(rows), 1)
    check(
        torch_npu.npu_moe_token_unpermute,
        (rows, dst, probs),
        reference.combine(rows, dst, 2, probs),
    )


@host_only
@pytest.mark.parametrize("capability", ["default", "avx2"])
def test_each_narrower_simd_target(capability):
    code = """
        from moe import test_permute as tests
        for dtype in tests.FLOATS:
            tests.check_all_with_ep(30, 3, 203, dtype, 10, 80)
        for dtype in tests.FLOATS[1:]:
            tests.test_every_16_bit_value_is_widened_and_rounded_exactly(dtype)
        tests.check_all_with_ep(2100, 1, 2051, torch.float16, 0, 2100)
    """
    run_python(code, ATEN_CPU_CAPABILITY=capability, PYTHONPATH=os.pathsep.join(sys.path))


@pytest.mark.large
@pytest.mark.parametrize("width", [65536, 65537])
def test_more_than_2_to_the_31_elements(width):
    tokens, topk = 4100, 8
    x = torch.randint(-8, 9, (tokens, width), dtype=torch.bfloat16, device="npu")
    experts = random_experts(tokens, topk, 64)
    rows, dst = torch_npu.npu_moe_token_permute(x, experts.npu())
    assert rows.numel() > 2**31
    assert_agree(dst, reference.places(experts), exact=True)
    last = torch.argsort(dst)[-100:] // topk
    assert torch.equal(rows[-100:], x[last])

    probs = torch.full((tokens, topk), 0.125, device="npu")
    assert torch.equal(torch_npu.npu_moe_token_unpermute(rows, dst, probs), x)
    rows_grad, probs_grad = torch_npu.npu_moe_token_unpermute_grad(rows, x, dst, probs)
    assert torch.equal(rows_grad.mul_(8), rows)
    assert torch.equal(probs_grad[last, 0], x[last].float().square().sum(1))
