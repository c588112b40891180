import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torch_npu
from attention.reference import (
    arranged,
    assert_close,
    band,
    compressed,
    on_npu,
    randn,
    reference,
    windows,
)
from support import run_python

attention = torch_npu.npu_fusion_attention
DTYPES = [torch.float32, torch.float16, torch.bfloat16]
SCALE = 0.3


def operands(rows=9, keys=9, heads=4, kv_heads=2, size=16, value_size=16, items=2, dtype=DTYPES[0]):
    return [
        randn(items, heads, rows, size, dtype=dtype),
        randn(items, kv_heads, keys, size, dtype=dtype),
        randn(items, kv_heads, keys, value_size, dtype=dtype),
    ]


def leaves(tensors, device):
    convert = torch.Tensor.double if device == "cpu" else torch.Tensor.npu
    return [convert(x.detach()).requires_grad_() for x in tensors]


def compare(results, expected, inputs, exact_inputs, lay_out=lambda x: x):
    dtype = inputs[0].dtype
    assert results[0].dtype == dtype and results[0].is_contiguous()
    assert_close(results[0], lay_out(expected[0]), dtype)
    grad = randn(*expected[0].shape, dtype=dtype)
    grads = torch.autograd.grad(results[0], inputs, lay_out(grad).npu())
    exact_grads = torch.autograd.grad(expected[0], exact_inputs, grad.double())
    for index, (actual, exact) in enumerate(zip(grads, exact_grads, strict=True)):
        assert_close(actual, lay_out(exact) if index < 3 else exact, dtype)
    for actual, exact in zip(results[1:3], expected[1:], strict=True):
        assert actual.dtype == torch.float32
        assert_close(actual, exact.expand(*exact.shape[:-1], 8), torch.float32)


def check_padded(tensors, layout="BNSD", hidden=None, factors=None, scale=SCALE, **options):
    inputs = leaves([arranged(x, layout) for x in tensors], "npu")
    exact = leaves(tensors, "cpu")
    options = {name: on_npu(value) for name, value in options.items()}
    results = attention(*inputs, tensors[0].shape[1], layout, scale=scale, **options)
    expected = reference(*exact, scale, hidden, factors=factors)
    compare(results, expected, inputs, exact, lambda x: arranged(x, layout))
    return results


def check_band(tensors, mode, before=2**31 - 1, after=2**31 - 1, layout="BSND"):
    hidden = band(tensors[0].shape[2], tensors[1].shape[2], mode, before, after)
    window = windows(mode, before, after)
    check_padded(tensors, layout, hidden, atten_mask=compressed(), sparse_mode=mode, **window)


def bits(count, keep_prob, seed, offset):
    like = torch.empty(0, device="npu")
    mask = torch_npu._npu_dropout_gen_mask(like, [count], 1 - keep_prob, seed, offset)
    return torch.from_numpy(np.unpackbits(mask.cpu().numpy(), count=count, bitorder="little"))


def check_packed(lengths, dtype, mode=None, token_major=False, keep_prob=1, window=(3, 1)):
    rows, keys = ([length[side] for length in lengths] for side in (0, 1))
    tensors = operands(sum(rows), sum(keys), items=1, dtype=dtype)
    inputs, exact = leaves([arranged(x, "TND") for x in tensors], "npu"), leaves(tensors, "cpu")
    mask = torch.rand(max(rows), max(keys)) < 0.3
    results = attention(
        *inputs,
        4,
        "TND",
        atten_mask=None if mode is None else mask.npu() if mode == 1 else compressed(),
        scale=SCALE,
        keep_prob=keep_prob,
        **windows(mode, *window),
        actual_seq_qlen=[*itertools.accumulate(rows), 0],
        actual_seq_kvlen=[*itertools.accumulate(keys), 0],
        sparse_mode=mode or 0,
        softmax_layout="TND" if token_major else "",
    )
    counts = [4 * r * k for r, k in lengths]
    assert results[6] == sum(counts)

    kept = (bits(sum(counts), keep_prob, *results[4:6]).double() / keep_prob).split(counts)
    pieces = (x.split(sizes, 2) for x, sizes in zip(exact, (rows, keys, keys), strict=True))
    parts = []
    for (r, k), factors, *piece in zip(lengths, kept, *pieces, strict=True):
        hidden = None if mode is None else mask[:r, :k] if mode == 1 else band(r, k, mode, *window)
        parts.append(reference(*piece, SCALE, hidden, factors=factors.view(4, r, k)))
    outs, *statistics = zip(*parts, strict=True)
    statistics = [
        torch.cat([(x[0].transpose(0, 1) if token_major else x).flatten() for x in blocks])
        for blocks in statistics
    ]
    expected = [torch.cat(outs, 2), *(x.view(-1, 4, 1) for x in statistics)]
    compare(results, expected, inputs, exact, lambda x: arranged(x, "TND"))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", ["BSH", "SBH", "BSND", "BNSD"])
def test_layouts(layout, dtype):
    results = check_padded(operands(7, 33, size=20, value_size=12, dtype=dtype), layout)
    assert (results[3].shape, results[4:]) == ((0,), (0, 0, 2 * 4 * 7 * 33))


@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize(("rows", "keys"), [(40, 40), (1, 19), (5, 37), (37, 5)])
@pytest.mark.parametrize("mode", [2, 3, 4])
def test_compressed_masks(mode, rows, keys, dtype):
    check_band(operands(rows, keys, dtype=dtype), mode, 6, 2)


@given(
    st.integers(1, 24),
    st.integers(1, 24),
    st.integers(-12, 26),
    st.integers(0, 40),
    st.sampled_from(DTYPES),
)
def test_any_band(rows, keys, before, width, dtype):
    check_band(operands(rows, keys, dtype=dtype), 4, before, width - before)


@pytest.mark.parametrize(("layout", "mode"), [("BSND", 3), ("BNSD", 2), ("SBH", 4)])
def test_long_sequences(layout, mode):
    """These take several blocks, or cuDNN."""
    tensors = operands(600, 600, size=64, value_size=64, dtype=torch.float16)
    check_band([x / 2 for x in tensors], mode, 100, 0, layout)


@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_a_mask_that_hides_long_runs_of_keys(dtype):
    mask = torch.zeros(2, 1, 70, 700, dtype=torch.bool)
    mask[0, ..., :600] = mask[1, ..., 30:] = mask[1, :, 64:] = True
    check_padded(operands(70, 700, dtype=dtype), "BSND", mask, atten_mask=mask)


@pytest.mark.parametrize("size", [3, 200, 320])
def test_head_sizes(size):
    check_band([x / 2 for x in operands(size=size, value_size=size, dtype=torch.float16)], 3)


@pytest.mark.parametrize("scale", [0.0, -0.5])
def test_scales_that_are_not_positive(scale):
    options = {"atten_mask": compressed(), "sparse_mode": 2}
    check_padded(operands(dtype=torch.float16), hidden=band(9, 9, 2), scale=scale, **options)


def test_without_a_mask_ascend_attends_to_every_key():
    run_python(
        """
        inputs = torch.randn(3, 1, 2, 9, 16).npu()
        attend = lambda **options: torch_npu.npu_fusion_attention(*inputs, 2, "BNSD", **options)[0]
        assert torch.equal(attend(sparse_mode=3, pre_tockens=1, next_tockens=0), attend())
        """,
        ANYNPU_WAIVE="ignored-argument",
    )


def test_windows_that_hide_nothing_may_come_with_a_causal_mode():
    options = {"atten_mask": compressed(), "pre_tockens": 65536, "next_tockens": 0}
    check_padded(operands(), hidden=band(9, 9, 3), sparse_mode=3, **options)
    check_padded(operands(rows=1), pre_tockens=65536, next_tockens=0)


@pytest.mark.parametrize("place", [(0, 1), (8, 0), (4, 4)])
def test_a_compressed_mask_must_be_the_triangle(place):
    inputs, mask = [x.npu() for x in operands()], compressed()
    attention(*inputs, 4, "BNSD", atten_mask=mask, sparse_mode=3)
    mask[place] = ~mask[place]
    with pytest.raises(RuntimeError, match=r"npu_fusion_attention.*atten_mask"):
        attention(*inputs, 4, "BNSD", atten_mask=mask, sparse_mode=3)
        torch.npu.synchronize()


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8])
@pytest.mark.parametrize("leading", [(), (1, 1), (2, 1), (2, 4)])
def test_true_hides_a_key(leading, dtype):
    mask = torch.rand(*leading, 9, 11) < 0.4
    mask[..., 3, :] = True
    window = {"atten_mask": mask.to(dtype), "pre_tockens": 4, "next_tockens": 2}
    check_padded(operands(9, 11, dtype=torch.float16), hidden=mask, sparse_mode=1, **window)
    check_padded(operands(9, 11), hidden=mask, scale=-SCALE, sparse_mode=1, **window)
    check_padded(operands(9, 11), hidden=mask | band(9, 11, 0, 4, 2), **window)


@pytest.mark.filterwarnings("ignore:.*attention-bias-gradient")
@pytest.mark.parametrize("shape", [(2, 4, 9, 9), (1, 4, 9, 9), (2, 4, 1, 9)])
def test_pse_is_added_before_scaling(shape):
    tensors = [*operands(), torch.randn(shape)]
    inputs, exact = leaves(tensors, "npu"), leaves(tensors, "cpu")
    results = attention(*inputs[:3], 4, "BNSD", inputs[3], scale=SCALE)
    compare(results, reference(*exact[:3], SCALE, bias=SCALE * exact[3]), inputs, exact)


@pytest.mark.parametrize("mode", [3, 4])
def test_sink(mode):
    tensors = [*operands(12, 9), torch.tensor([-2.0, 0.0, 1.0, 5.0])]
    inputs, exact = leaves(tensors, "npu"), leaves(tensors, "cpu")
    options = {"atten_mask": compressed(), "sparse_mode": mode, **windows(mode, 2, 0)}
    results = attention(*inputs[:3], 4, "BNSD", scale=SCALE, sink=inputs[3], **options)
    expected = reference(*exact[:3], SCALE, band(12, 9, mode, 2, 0), sink=exact[3])
    compare(results, expected, inputs, exact)


@pytest.mark.parametrize("token_major", [False, True])
@pytest.mark.parametrize("mode", [None, 1, 2, 3, 4])
@pytest.mark.parametrize(
    "lengths",
    [[(5, 5), (0, 0), (1, 1), (33, 33)], [(2, 7), (9, 4), (0, 3), (3, 0)], [(1, 4), (1, 9)]],
)
def test_packed_sequences(lengths, mode, token_major):
    check_packed(lengths, torch.float16 if token_major else torch.bfloat16, mode, token_major)


@given(
    st.lists(st.tuples(st.integers(1, 12), st.integers(1, 12)), min_size=1, max_size=4),
    st.sampled_from(DTYPES),
    st.sampled_from([None, 2, 3, 4]),
    st.tuples(st.integers(0, 12), st.integers(0, 12)),
)
def test_any_packed_sequences(lengths, dtype, mode, window):
    check_packed(lengths, dtype, mode, window=window)


def test_dropout_uses_the_generators_seed_and_offset():
    tensors = operands(9, 13)
    torch.npu.manual_seed(7)
    for offset in (0, 4):
        factors = bits(2 * 4 * 9 * 13, 0.75, 7, offset).view(2, 4, 9, 13) / 0.75
        options = {"atten_mask": compressed(), "sparse_mode": 4, "pre_tockens": 1}
        hidden = band(9, 13, 4, 1)
        results = check_padded(tensors, "BSH", hidden, factors, keep_prob=0.75, **options)
        assert results[4:6] == (7, offset)


def test_dropout_in_packed_sequences():
    check_packed([(3, 5), (7, 2), (4, 4)], torch.float32, 3, keep_prob=0.5)


def test_a_given_dropout_mask():
    mask = torch_npu._npu_dropout_gen_mask(torch.empty(0).npu(), [2, 4, 9, 9], 0.5, 3, 8)
    factors = bits(2 * 4 * 81, 0.5, 3, 8).view(2, 4, 9, 9) * 2
    check_padded(operands(), factors=factors, keep_prob=0.5, dropout_mask=mask, seed=3, offset=8)


def test_dropout_bits():
    kept = bits(100_000, 0.9, 1, 0).double()
    assert abs(kept.mean() - 0.9) < 0.005
    for other in (bits(100_000, 0.9, 2, 0), bits(100_000, 0.9, 1, 4), kept.roll(1)):
        assert abs((kept * other).mean() - 0.81) < 0.007
    # Philox4x32-10 of a zero counter and key is 6627e8d5 e169c58d bc57ac4c 9b00dbd8.
    assert bits(8, 0.7, 0, 0).tolist() == [0, 1, 0, 0, 1, 0, 0, 1]
    mask = torch_npu._npu_dropout_gen_mask(kept.float().npu(), [17], 0.0, 1, 0)
    assert mask.tolist() == [255] * 3 + [0] * 13


@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_the_gradient_takes_the_statistics_of_more_keys(dtype):
    """As in ring attention."""
    tensors = operands(8, 16, dtype=dtype)
    exact, grad = leaves(tensors, "cpu"), randn(2, 4, 8, 16, dtype=dtype)
    out, maxima, sums = reference(*exact, SCALE)
    out.backward(grad.double())
    saved = {
        "attention_in": out.detach().to(dtype).npu(),
        "softmax_max": maxima.float().expand(-1, -1, -1, 8).npu(),
        "softmax_sum": sums.float().expand(-1, -1, -1, 8).npu(),
    }
    query, key, value = (x.npu() for x in tensors)
    halves = [
        torch_npu.npu_fusion_attention_grad(
            query, k, v, grad.npu(), 4, "BNSD", scale_value=SCALE, **saved
        )
        for k, v in zip(key.chunk(2, 2), value.chunk(2, 2), strict=True)
    ]
    assert_close(halves[0][0] + halves[1][0], exact[0].grad, dtype)
    for index in (1, 2):
        assert_close(torch.cat([half[index] for half in halves], 2), exact[index].grad, dtype)
    assert halves[0][3] is None and halves[0][4].shape == (0,)


def test_strided_inputs_under_autocast():
    packed = torch.randn(2, 9, 3, 4, 17)
    query, key, value = packed.npu()[..., 1:].unbind(2)
    expected = reference(*packed[..., 1:].permute(2, 0, 3, 1, 4), SCALE)[0].transpose(1, 2)
    for mask in (None, torch.zeros(9, 9, dtype=torch.bool).npu()):
        with torch.autocast("npu"):
            out = attention(query, key, value, 4, "bsnd", atten_mask=mask, scale=SCALE)[0]
        assert_close(out, expected, torch.float32)


@pytest.mark.parametrize("empty", ["items", "rows", "keys"])
def test_empty_tensors(empty):
    check_padded(operands(**{empty: 0}), "BSH")


@pytest.mark.parametrize("mode", [3, 4])
def test_memory_is_far_below_that_of_the_scores(mode):
    tokens = 4096
    inputs = leaves(operands(tokens, tokens, 8, 1, 8, 8, items=1), "npu")
    mask = compressed()
    torch.npu.reset_peak_memory_stats()
    before = torch.npu.memory_allocated()
    out = attention(*inputs, 8, "BNSD", atten_mask=mask, sparse_mode=mode, **windows(mode, 64, 0))
    out[0].sum().backward()
    scores = 8 * tokens * tokens * 4
    assert torch.npu.max_memory_allocated() - before < scores / 2


def test_v3_takes_and_returns_tensors():
    inputs = leaves([arranged(x, "TND") for x in operands(items=1)], "npu")
    lengths = {"actual_seq_qlen": [4, 9], "actual_seq_kvlen": [6, 9]}
    torch.npu.manual_seed(5)
    expected = attention(*inputs, 4, "TND", keep_prob=0.5, **lengths)[0]
    lengths = {name: torch.tensor(ends) for name, ends in lengths.items()}
    torch.npu.manual_seed(5)
    out, maxima, sums, _, seed, offset = torch_npu.npu_fusion_attention_v3(
        *inputs, 4, "TND", keep_prob=0.5, **lengths
    )
    assert torch.equal(out, expected) and (seed.item(), offset.item()) == (5, 0)

    saved = {"softmax_max": maxima, "softmax_sum": sums, "attention_in": out}
    grads = torch_npu.npu_fusion_attention_grad_v3(
        *inputs, out, 4, "TND", keep_prob=0.5, seed=seed, offset=offset, **saved, **lengths
    )
    torch.testing.assert_close(grads[:3], torch.autograd.grad(out, inputs, out))


def zeros(*shape, dtype=torch.bool):
    return torch.zeros(shape, dtype=dtype)


PACKED = {"input_layout": "TND", "actual_seq_qlen": [9], "actual_seq_kvlen": [9]}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"atten_mask": zeros(2, 1, 1, 9)}, r"mask must have shape .*\[B, 1, Sq, Skv\]"),
        ({"atten_mask": zeros(2, 4, 1, 9)}, "attention-mask-shape"),
        ({"atten_mask": zeros(2, 9, 9)}, "atten_mask must have shape"),
        ({"atten_mask": zeros(9, 9, dtype=torch.float32)}, "atten_mask must be bool"),
        ({"atten_mask": zeros(9, 9), "sparse_mode": 3}, r"\[2048, 2048\], got \[9, 9\]"),
        ({"atten_mask": zeros(9, 9), "pre_tockens": -2, "next_tockens": 1}, "pre_tockens and"),
        ({"atten_mask": zeros(1, 1, 2048, 2048), "sparse_mode": 2}, "atten_mask must be 2-D"),
        ({"sparse_mode": 3}, "sparse_mode.* has no effect without atten_mask"),
        ({"next_tockens": 0}, "next_tockens.* has no effect without atten_mask"),
        ({"keep_prob": 0.5, "seed": 99}, "seed.* has no effect"),
        ({"sparse_mode": 5}, "sparse_mode 5 is not supported"),
        ({"keep_prob": 0.0}, "keep_prob"),
        ({"keep_prob": 1.5}, "keep_prob"),
        ({"keep_prob": 0.5, "dropout_mask": zeros(3, dtype=torch.uint8)}, "dropout_mask"),
        ({"input_layout": "BHS"}, "input_layout"),
        ({"input_layout": "BSH"}, "query must have the layout BSH"),
        ({"head_num": 3}, "query must have 3 heads"),
        ({"key": None}, "key must be a tensor"),
        ({"key": zeros(2, 2, 9, 16, dtype=torch.float16)}, "key must be float32"),
        ({"key": torch.zeros(2, 2, 8, 16)}, "must agree"),
        ({"key": torch.zeros(2, 3, 9, 16), "value": torch.zeros(2, 3, 9, 16)}, "multiple"),
        ({"pse": torch.zeros(2, 1, 9, 9)}, "pse must have shape"),
        ({"sink": torch.zeros(2)}, "sink must have shape"),
        ({"softmax_layout": "TND"}, "softmax_layout"),
        ({"actual_seq_qlen": [9]}, "actual_seq_qlen is not supported"),
        (PACKED | {"actual_seq_kvlen": None}, "actual_seq_kvlen is required"),
        (PACKED | {"actual_seq_qlen": [5, 4]}, "cumulative"),
        (PACKED | {"actual_seq_qlen": [10]}, "at most the 9 tokens"),
        (PACKED | {"actual_seq_qlen": [4, 9]}, "equally many"),
        (PACKED | {"pse": torch.zeros(1, 4, 9, 9)}, "pse is not supported"),
    ],
)
def test_refusals(changes, message):
    tensors = operands()
    if changes.get("input_layout") == "TND":
        tensors = [arranged(x[:1], "TND") for x in tensors]
    arguments = dict(zip(("query", "key", "value"), tensors, strict=True))
    arguments |= {"head_num": 4, "input_layout": "BNSD"} | changes
    with pytest.raises(RuntimeError, match=message):
        attention(**{name: on_npu(value) for name, value in arguments.items()})


def test_cpu_tensors_are_refused():
    with pytest.raises(RuntimeError, match="query must be on the npu device"):
        attention(*operands(), 4, "BNSD")
    with pytest.raises(RuntimeError, match="atten_mask must be on the npu device"):
        attention(*map(on_npu, operands()), 4, "BNSD", atten_mask=zeros(9, 9))


def test_what_only_the_manual_rules_out_is_reported():
    code = """
        x = torch.ones(1, 1, 16, 16, device="npu", requires_grad=True)
        torch_npu.npu_fusion_attention(x, x, x, 1, "BNSD", pse=x)[0].sum().backward()
    """
    assert "attention-bias-gradient" in run_python(code).stderr
    with pytest.warns(UserWarning, match="attention-size"):
        check_padded(operands(value_size=24))


@pytest.mark.parametrize("keep_prob", [1.0, 0.5])
def test_traced_calls_equal_eager_ones(keep_prob):
    def layer(*inputs):
        return attention(*inputs, 4, "BNSD", keep_prob=keep_prob)[0] * 2

    inputs, results = leaves(operands(), "npu"), []
    for function in (layer, torch.compile(layer, backend="aot_eager", fullgraph=True)):
        torch.npu.manual_seed(1)
        out = function(*inputs) + function(*inputs)
        results.append((out, torch.autograd.grad(out.sum(), inputs)))
    torch.testing.assert_close(*results)
