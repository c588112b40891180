"""Masks, biases and dropout in both passes, at sizes that cross the edges of the kernels' tiles."""

import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import torch_npu
from attention.reference import arranged, band, compressed, randn, reference, windows

SCALE = 0.125
HEADS = 4
KEEP = 0.75
ERROR = {torch.float16: 3e-3, torch.bfloat16: 2e-2}


def factors_of(count, seed, offset):
    mask = torch_npu._npu_dropout_gen_mask(torch.empty(0).npu(), [count], 1 - KEEP, seed, offset)
    bits = np.unpackbits(mask.cpu().numpy(), count=count, bitorder="little")
    return torch.from_numpy(bits).double() / KEEP


def assert_near(actual, exact):
    error = (actual.cpu().double() - exact).abs().max()
    assert error <= ERROR[actual.dtype] * max(exact.abs().max(), 2)


lengths = st.sampled_from([5, 17, 64, 72, 128, 131, 208])


@settings(max_examples=40)
@given(
    rows=lengths,
    keys=lengths,
    sizes=st.sampled_from([(64, 64), (128, 128), (128, 64), (72, 40), (21, 5)]),
    kv_heads=st.sampled_from([1, 2, 4]),
    dtype=st.sampled_from(list(ERROR)),
    layout=st.sampled_from(["BNSD", "BSH", "SBH"]),
    mode=st.sampled_from([None, 1, 2, 3, 4]),
    bias_shape=st.sampled_from([None, "whole", "one item", "one row"]),
    dropout=st.sampled_from([None, "drawn", "given"]),
)
def test_both_passes(rows, keys, sizes, kv_heads, dtype, layout, mode, bias_shape, dropout):
    scores = (2, HEADS, rows, keys)
    shapes = [(HEADS, rows, sizes[0]), (kv_heads, keys, sizes[0]), (kv_heads, keys, sizes[1])]
    tensors = [randn(2, *shape, dtype=dtype) for shape in shapes]
    options = {"scale": SCALE, "sparse_mode": mode or 0, **windows(mode, 45, 20)}
    hidden = bias = factors = None
    if mode == 1:
        hidden = torch.rand(2, 1, rows, keys) < 0.4
        options["atten_mask"] = hidden.npu()
    elif mode:
        hidden = band(rows, keys, mode, 45, 20)
        options["atten_mask"] = compressed()
    if bias_shape:
        items, height = (
            (1 if bias_shape == "one item" else 2),
            (1 if bias_shape == "one row" else rows),
        )
        bias = randn(items, HEADS, height, keys, dtype=dtype) * 8
        options["pse"] = bias.npu()
    if dropout:
        options["keep_prob"] = KEEP
    if dropout == "given":
        mask = torch_npu._npu_dropout_gen_mask(torch.empty(0).npu(), scores, 1 - KEEP, 3, 8)
        options |= {"dropout_mask": mask, "seed": 3, "offset": 8}

    inputs = [arranged(x, layout).npu().requires_grad_() for x in tensors]
    out, maxima, sums, _, seed, offset, _ = torch_npu.npu_fusion_attention(
        *inputs, HEADS, layout, **options
    )
    grad = randn(2, HEADS, rows, sizes[1], dtype=dtype)
    grads = torch.autograd.grad(out, inputs, arranged(grad, layout).npu())

    exact = [x.double().requires_grad_() for x in tensors]
    exact_bias = bias.double().requires_grad_() if bias_shape else None
    if dropout:
        factors = factors_of(math.prod(scores), seed, offset).view(scores)
    scaled_bias = exact_bias * SCALE if bias_shape else None
    expected, *statistics = reference(*exact, SCALE, hidden, scaled_bias, factors=factors)
    expected.backward(grad.double())
    assert_near(out, arranged(expected, layout))
    for actual, wanted in zip((maxima, sums), statistics, strict=True):
        torch.testing.assert_close(actual[..., :1].cpu().double(), wanted, rtol=2e-4, atol=2e-4)
    for actual, leaf in zip(grads, exact, strict=True):
        assert_near(actual, arranged(leaf.grad, layout))

    if bias_shape and dropout != "given":
        options["scale_value"] = options.pop("scale")
        saved = {"softmax_max": maxima, "softmax_sum": sums, "attention_in": out}
        with torch.no_grad():
            all_grads = torch_npu.npu_fusion_attention_grad(
                *inputs,
                arranged(grad, layout).npu(),
                HEADS,
                layout,
                seed=seed,
                offset=offset,
                **saved,
                **options,
            )
        assert_near(all_grads[3], exact_bias.grad)


@pytest.mark.parametrize("size", [64, 128])
def test_packed_sequences_drop_their_own_bits_beside_nans(size):
    sequences = [(130, 150), (9, 40), (70, 75), (5, 200), (64, 64)] + [(2, 3)] * 60
    rows, keys = zip(*sequences, strict=True)
    sides = (rows, keys, keys)
    tensors = [randn(1, HEADS, sum(side), size) for side in sides]
    pieces = list(
        zip(*(x.split(side, 2) for x, side in zip(tensors, sides, strict=True)), strict=True)
    )
    for piece in (*pieces[1], *pieces[3]):
        piece.fill_(math.nan)

    inputs = [arranged(x, "TND").npu().requires_grad_() for x in tensors]
    out, *_, seed, offset, count = torch_npu.npu_fusion_attention(
        *inputs,
        HEADS,
        "TND",
        atten_mask=compressed(),
        sparse_mode=3,
        scale=SCALE,
        keep_prob=KEEP,
        actual_seq_qlen=list(itertools.accumulate(rows)),
        actual_seq_kvlen=list(itertools.accumulate(keys)),
    )
    results = (out, *torch.autograd.grad(out, inputs, out))
    results = [
        x.detach().cpu().transpose(0, 1).split(side, 1)
        for x, side in zip(results, (rows, *sides), strict=True)
    ]
    factors = factors_of(count, seed, offset).split([HEADS * r * k for r, k in sequences])
    for i in (0, 2, 4, 64):
        exact = [x[0].double().requires_grad_() for x in pieces[i]]
        kept = factors[i].view(HEADS, *sequences[i])
        expected = reference(*exact, SCALE, band(*sequences[i], 3), factors=kept)[0]
        wanted = (expected, *torch.autograd.grad(expected, exact, results[0][i].double()))
        for actual, one in zip(results, wanted, strict=True):
            assert_near(actual[i], one)


def test_a_row_of_the_least_bias_is_uniform():
    query, key, value = (randn(1, HEADS, 16, 64, dtype=torch.bfloat16) for _ in range(3))
    bias = torch.full((1, HEADS, 16, 16), torch.finfo(torch.bfloat16).min, dtype=torch.bfloat16)
    out = torch_npu.npu_fusion_attention_v2(
        query.npu(), key.npu(), value.npu(), HEADS, "BNSD", pse=bias.npu(), pse_type=0, scale=SCALE
    )[0]
    assert_near(out, value.double().mean(2, keepdim=True))
