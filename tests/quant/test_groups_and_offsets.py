"""Quantisers with a scale for each group of rows, or with an offset, and the way back from MX."""

import itertools

import numpy as np
import pytest
import torch

import torch_npu
from operators import narrow
from operators.narrow import E1M2, E2M1, E4M3, E5M2, HIF8, assert_bits
from operators.quantized import FLOATS, assert_close, on_npu, pack_int4, randn, scales

pytestmark = pytest.mark.filterwarnings("ignore:.*chip rule")

ENDS, GROUPS = torch.tensor([2, 2, 7]), torch.tensor([0, 0, 2, 2, 2, 2, 2])


def unpack_int4(words):
    return ((words[..., None] << torch.arange(28, -1, -4).int()) >> 28).flatten(-2).to(torch.int8)


def rounding_of(dtype):
    return "round" if dtype == HIF8 else "rint"


@pytest.mark.parametrize("dtype", [torch.int8, torch.quint4x2])
@pytest.mark.parametrize("mode", ["pertoken", "grouped", "perchannel", "pertensor"])
def test_asymmetric(mode, dtype):
    x, smooth = randn(1, 7, 24).half() + 1, randn(3, 24).half()
    options, axes = {"quant_mode": mode, "smooth_scales": smooth[0]}, -1
    exact = x.double() * smooth[0]
    if mode == "grouped":
        options = {"smooth_scales": smooth, "group_index": ENDS.int()}
        exact = x.double() * smooth[GROUPS]
    elif mode == "perchannel":
        options["smooth_scales"], axes = smooth[0, :7], -2
        exact = x.double() * smooth[0, :7, None]
    elif mode == "pertensor":
        axes = (0, 1, 2)
    y, scale, offset = on_npu(torch_npu.npu_dynamic_quant_asymmetric, x, dst_type=dtype, **options)
    top, most = 127 if dtype == torch.int8 else 7, exact.amax(axes, True)
    steps = (most - exact.amin(axes, True)) / (2 * top + 1)
    assert scale.shape == {"perchannel": (1, 24), "pertensor": (1,)}.get(mode, (1, 7))
    assert_close(scale.flatten(), steps.flatten(), torch.float32)
    assert_close(offset.flatten(), (top - most / steps).flatten(), torch.float32, 4)
    codes = y if dtype == torch.int8 else unpack_int4(y)
    assert_close(codes, (exact - most) / steps + top, torch.int8)


@pytest.mark.parametrize("with_offset", [False, True])
def test_ifmr(with_offset):
    x = randn(40, 25) + 0.5
    least, most = (one.item() for one in x.aminmax())
    cumsum = np.histogram(x.numpy(), 64)[0].cumsum()
    low, high = (
        least + (most - least) * (cumsum < 1000 * share).mean() for share in (0.0105, 0.9955)
    )

    def candidate(factor):
        step = (high * factor - low) / 255 if with_offset else max(high, -low) * factor / 127
        return step, -128 - round(low / step) if with_offset else 0

    def error(pair):
        step, zero = pair
        codes = ((x.double() / step).round() + zero).clamp(-128, 127)
        return ((codes - zero) * step - x).square().sum()

    tensors = x, x.min()[None], x.max()[None], torch.from_numpy(cumsum).int()
    found = on_npu(torch_npu.npu_ifmr, *tensors, 0.9895, 0.9955, 0.75, 2.0, 0.125, with_offset)
    best = min(map(candidate, np.arange(0.75, 2, 0.125)), key=error)
    assert [one.item() for one in found] == pytest.approx(best, rel=1e-5)


@pytest.mark.parametrize("source", FLOATS)
def test_group_quant(source):
    x, scale, offset = randn(7, 16, dtype=source), scales(3, 16, size=50), torch.tensor([1.5])
    y = on_npu(torch_npu.npu_group_quant, x, scale, ENDS, offset=offset)
    assert_close(y, x.double() * scale[GROUPS] + 1.5, torch.int8)
    y = on_npu(torch_npu.npu_group_quant, x, scale / 9, ENDS.int(), dst_dtype=torch.quint4x2)
    assert torch.equal(y, pack_int4((x.double() * (scale / 9)[GROUPS]).round().clamp(-8, 7).char()))


@pytest.mark.parametrize("dtype", [E4M3, E5M2, HIF8])
def test_quant_max(dtype):
    x, scale, mode = randn(7, 3, 5).half(), torch.tensor([0.5, 1, 512]), rounding_of(dtype)
    options = {"dst_dtype": dtype, "round_mode": mode}
    y, peaks = on_npu(torch_npu.npu_quant_max, x, scale, group_list=ENDS, **options)
    assert_bits([y], [narrow.encode(x.double() * scale[GROUPS, None, None], dtype, mode)])
    assert peaks.tolist() == [x[:2].abs().max(), 0, x[2:].abs().max()]
    y, peaks = on_npu(torch_npu.npu_quant_max, x, scale[:1], **options)
    assert_bits(
        [y, peaks], [narrow.encode(x.double() / 2, dtype, mode), x.abs().max()[None].numpy()]
    )


@pytest.mark.parametrize(("height", "dtype"), [(1, E5M2), (4, E4M3), (128, HIF8)])
def test_grouped_blocks(height, dtype):
    x, ends = randn(2, 19, 80).half(), [0, 6, 6, 19]
    options = {"row_block_size": height, "col_block_size": 64, "round_mode": rounding_of(dtype)}
    function, groups = torch_npu.npu_grouped_dynamic_block_quant, torch.tensor(ends[1:]).int()
    y, scale = on_npu(function, x, groups, dst_type=dtype, **options)
    exact = torch.zeros(2, 19 // height + 3, 2).double()
    steps = torch.zeros_like(x, dtype=torch.float32)
    for group, (begin, end) in enumerate(itertools.pairwise(ends)):
        for (i, row), j in itertools.product(enumerate(range(begin, end, height)), range(2)):
            block = slice(None), slice(row, min(row + height, end)), slice(64 * j, 64 * j + 64)
            strip = begin // height + group + i
            exact[:, strip, j] = x[block].double().abs().amax((1, 2)) / narrow.largest(dtype)
            steps[block] = scale[:, strip, j, None, None]
    assert_close(scale, exact, torch.float32)
    assert_bits([y], [narrow.encode(x / steps, dtype, rounding_of(dtype))])


@pytest.mark.parametrize("dtype", [E4M3, E5M2, E2M1, E1M2])
@pytest.mark.parametrize("axis", [0, -2, -1])
def test_anti_mx_quant(axis, dtype):
    x = randn(3, 70, 66) * 2.0 ** torch.randint(-9, 9, (3, 70, 1))
    codes, powers = on_npu(torch_npu.npu_dynamic_mx_quant, x.half(), axis=axis, dst_type=dtype)
    for result in FLOATS:
        options = {"axis": axis, "src_type": dtype, "dst_type": result}
        y = on_npu(torch_npu.npu_anti_mx_quant, codes, powers, **options)
        assert torch.equal(y, narrow.from_mx(codes, powers, dtype, axis).to(result))
