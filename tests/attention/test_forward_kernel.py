"""Our own forward kernel, at sizes that cross the edges of its tiles on both engines."""

import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import torch_npu
from attention.reference import arranged, assert_close, band, compressed, randn, reference, windows
from support import cuda_only, held_back, host_only, run_process

HALVES = [torch.float16, torch.bfloat16]
SCALE = 0.1


def operands(rows, keys, size=64, value_size=None, heads=4, kv_heads=2, items=1, dtype=HALVES[0]):
    shapes = [(heads, rows, size), (kv_heads, keys, size), (kv_heads, keys, value_size or size)]
    return [randn(items, *shape, dtype=dtype) for shape in shapes]


def attend(inputs, heads, layout, mode=3, window=(0, 0), scale=SCALE, **options):
    options = {"atten_mask": None if mode is None else compressed()} | options
    options |= {"sparse_mode": mode or 0, **windows(mode, *window)}
    return torch_npu.npu_fusion_attention(*inputs, heads, layout, scale=scale, **options)[:3]


def expected_of(tensors, mode=3, window=(0, 0), scale=SCALE):
    hidden = None if mode is None else band(tensors[0].shape[2], tensors[1].shape[2], mode, *window)
    return reference(*tensors, scale, hidden)


def compare(actual, expected):
    assert_close(actual[0], expected[0], actual[0].dtype)
    for statistic, exact in zip(actual[1:], expected[1:], strict=True):
        assert_close(statistic, exact.expand(*exact.shape[:-1], 8), torch.float32)


def check(tensors, layout="BSND", **options):
    inputs = [arranged(x, layout).npu() for x in tensors]
    out, *statistics = expected_of(tensors, **options)
    actual = attend(inputs, tensors[0].shape[1], layout, **options)
    compare(actual, (arranged(out, layout), *statistics))


def attend_packed(tensors, lengths, **options):
    rows, keys = (list(itertools.accumulate(side)) for side in zip(*lengths, strict=True))
    options |= {"actual_seq_qlen": rows, "actual_seq_kvlen": keys, "softmax_layout": "TND"}
    results = attend([arranged(x, "TND").npu() for x in tensors], 4, "TND", **options)
    return [x.cpu().transpose(0, 1)[None] for x in results]


def sequences(tensors, lengths, sides):
    pieces = (
        x.split([n[side] for n in lengths], 2) for x, side in zip(tensors, sides, strict=True)
    )
    return list(zip(*pieces, strict=True))


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(
    "sizes", [(64, 64), (128, 128), (192, 128), (256, 256), (72, 40), (200, 136), (21, 5)]
)
def test_head_sizes(sizes, dtype):
    check(operands(200, 333, *sizes, dtype=dtype))


@pytest.mark.parametrize("layout", ["BSH", "SBH", "BNSD"])
@pytest.mark.parametrize("mode", [None, 2, 3])
def test_layouts(layout, mode):
    check(operands(260, 130, 128, items=2), layout, mode=mode)


lengths_near_tiles = st.sampled_from([1, 17, 64, 127, 128, 129, 192, 193, 256, 400])


@settings(max_examples=30)
@given(lengths_near_tiles, lengths_near_tiles, st.integers(-150, 300), st.integers(0, 300))
def test_any_band(rows, keys, before, width):
    check(operands(rows, keys, 64 << width % 2), mode=4, window=(before, width - before))


def test_more_jobs_than_processors_give_the_same_bits_each_time():
    tensors = operands(300, 300, heads=24, kv_heads=3, items=5)
    check(tensors)
    inputs = [x.npu() for x in tensors]
    first, second = (attend(inputs, 24, "BNSD") for _ in range(2))
    assert all(map(torch.equal, first, second))


@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("mode", [None, 3])
def test_a_sequence_of_nans_leaves_its_neighbours_alone(mode, size):
    lengths = [(130, 150), (9, 40), (70, 3), (5, 200), (200, 256)]
    tensors = operands(*map(sum, zip(*lengths, strict=True)), size)
    inputs = sequences(tensors, lengths, (0, 1, 1))
    for tensor in (*inputs[1], *inputs[3]):
        tensor.fill_(math.nan)
    actual = sequences(attend_packed(tensors, lengths, mode=mode), lengths, (0, 0, 0))
    for i in (0, 2, 4):
        compare(actual[i], expected_of(inputs[i], mode))
    assert all(x.isnan().all() for x in actual[1])


def test_hundreds_of_packed_sequences():
    lengths = [(1 + i % 7, 1 + i % 11) for i in range(200)]
    tensors = operands(*map(sum, zip(*lengths, strict=True)))
    parts = map(expected_of, sequences(tensors, lengths, (0, 1, 1)))
    compare(attend_packed(tensors, lengths), [torch.cat(x, 2) for x in zip(*parts, strict=True)])


@pytest.mark.parametrize("offset", [0, 3, 8])
def test_views_of_one_tensor_that_is_nan_around_them(offset):
    memory = torch.full((2, 160, 3, 4, 80), math.nan, dtype=torch.float16)

    def views(x):
        return x[:, 5:145, ..., offset : offset + 64].unbind(2)

    tensors = [x.normal_().transpose(1, 2) for x in views(memory)]
    out, *statistics = expected_of(tensors)
    compare(attend(views(memory.npu()), 4, "BSND"), (out.transpose(1, 2), *statistics))


@pytest.mark.parametrize("dtype", HALVES)
def test_huge_scores(dtype):
    """Multiples of 512, whose products and sums are exact."""
    query, key, value = operands(140, 300, dtype=dtype)
    check([query.round() * 512, key.round() * 512, value], scale=1.0)


def test_a_long_prompt_gives_its_logsumexp():
    tensors = operands(520, 520, 128)
    options = {"num_heads": 4, "num_key_value_heads": 2, "input_layout": "BNSD", "scale": SCALE}
    options |= {"atten_mask": compressed(), "sparse_mode": 3, "softmax_lse_flag": True}
    inputs = (x.npu() for x in tensors)
    out, logsumexp = torch_npu.npu_fused_infer_attention_score(*inputs, **options)
    exact, maxima, sums = expected_of(tensors)
    assert_close(out, exact, torch.float16)
    assert_close(logsumexp, maxima + sums.log(), torch.float32)


def test_it_is_queued_and_holds_its_memory():
    tensors, mask = operands(300, 300, heads=24, items=3), compressed()
    attend([x.npu() for x in tensors], 24, "BNSD")
    inputs = [x.npu() for x in tensors]
    with held_back():
        for x in inputs:
            x.record_stream(torch.npu.current_stream())
        actual = torch_npu.npu_fusion_attention(
            *inputs, 24, "BNSD", atten_mask=mask, sparse_mode=3, scale=SCALE
        )[:3]
        del inputs, x
    compare(actual, expected_of(tensors))


def test_a_graph_with_more_jobs_than_processors():
    tensors, mask = operands(300, 300, heads=24, items=3), compressed()
    inputs, graph = [x.npu() for x in tensors], torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        actual = torch_npu.npu_fusion_attention(
            *inputs, 24, "BNSD", atten_mask=mask, sparse_mode=3, scale=SCALE
        )[:3]
    for _ in range(2):
        inputs[1].copy_(tensors[1].normal_())
        graph.replay()
        compare(actual, expected_of(tensors))


@cuda_only
def test_hopper_runs_it():
    """No other path takes as little memory: the results, and a counter."""
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    inputs = [x.npu() for x in operands(256, 256)]
    torch.npu.reset_peak_memory_stats()
    results = attend(inputs, 4, "BNSD", mode=None)
    assert torch.npu.max_memory_allocated() - torch.npu.memory_allocated() < results[1].nbytes / 8


@host_only
@pytest.mark.parametrize("target", ["default", "avx2"])
def test_other_simd_targets(target):
    selected = "head_sizes or any_band or nans or huge"
    run_process("-m", "pytest", "-qx", __file__, "-k", selected, ATEN_CPU_CAPABILITY=target)
