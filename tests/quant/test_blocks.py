"""The quantisers of narrow floats and of blocks agree to the bit with their references."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torch_npu
from operators import narrow
from operators.narrow import E1M2, E2M1, E4M3, E5M2, E8M0, HIF8, assert_bits
from operators.quantized import FLOATS, HALVES
from support import host_only, run_process, run_python

pytestmark = pytest.mark.filterwarnings("ignore:.*chip rule", "ignore::RuntimeWarning")

MODES = ["rint", "round", "floor"]
elements = st.sampled_from([E4M3, E5M2, E2M1, E1M2])
halves, floats = st.sampled_from(HALVES), st.sampled_from(FLOATS)
# With and without whole vectors, whole blocks and whole pairs of blocks.
lengths = st.sampled_from([2, 30, 32, 40, 64, 66, 96, 136, 256, 520, 1100])


def varied(*shape, dtype=torch.bfloat16):
    """Sizes that differ between blocks, with ties, zeros and now and then what is not finite."""
    x = torch.randn(shape) * 2.0 ** torch.randint(-12, 9, (*shape[:-1], 1)) * torch.rand(shape[-1])
    x = torch.where(torch.rand(shape) < 0.3, x.to(torch.float8_e4m3fn).float(), x).nan_to_num()
    for special in (torch.nan, -torch.inf):
        x[torch.rand(shape) < 3e-4] = special
    return x.to(dtype)


def unaligned(x):
    return torch.cat([x.new_zeros(1), x.flatten()]).npu()[1:].view(x.shape)


def every_half(dtype):
    return torch.arange(-(2**15), 2**15).short().view(dtype)


def under_a_peak(values, dtype):
    """Rows of 32, each led by the format's largest value, which makes their scale 1."""
    peak = narrow.largest(dtype)
    values = values[values.abs() < 2 ** (np.floor(np.log2(peak)) + 1)]
    rows = torch.nn.functional.pad(values, (0, -len(values) % 31)).view(-1, 31)
    return torch.nn.functional.pad(rows, (1, 0), value=peak)


@pytest.mark.parametrize("dtype", [E4M3, E5M2, E2M1])
@pytest.mark.parametrize("source", HALVES)
def test_every_16_bit_value_rounds_as_ml_dtypes_does(source, dtype):
    x = under_a_peak(every_half(source), dtype)
    codes, scales = torch_npu.npu_dynamic_mx_quant(x.npu(), dst_type=dtype)
    assert (scales.cpu() == torch.tensor([127, 0])).all()
    bound = narrow.largest(dtype)
    expected = x.float().clamp(-bound, bound).numpy().astype(narrow.ML_DTYPES[dtype])
    found = narrow.decode(codes, dtype).numpy()
    assert_bits([torch.from_numpy(found.view(np.int64))], [expected.astype(float).view(np.int64)])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", [E4M3, E5M2, E2M1, E1M2])
def test_float32_beside_each_code_and_each_tie(dtype, mode):
    grid = np.unique(narrow.table(dtype))
    grid = grid[np.isfinite(grid)]
    marks = np.concatenate([grid, (grid[1:] + grid[:-1]) / 2]).astype(np.float32)
    near = np.concatenate([marks, *(np.nextafter(marks, np.float32(to)) for to in (-1e9, 1e9))])
    x = under_a_peak(torch.from_numpy(near), dtype)
    results = torch_npu.npu_dynamic_mx_quant(x.npu(), dst_type=dtype, round_mode=mode)
    assert_bits(results, narrow.mx(x, dtype, mode=mode))


@pytest.mark.parametrize("scale_alg", [0, 1])
@pytest.mark.parametrize("dtype", [E4M3, E5M2, E2M1])
@pytest.mark.parametrize("axis", [0, 1])
def test_the_scale_of_every_bfloat16(axis, dtype, scale_alg):
    x = every_half(torch.bfloat16)[2**15 :].expand(8, -1).movedim(0, axis).contiguous()
    results = torch_npu.npu_dynamic_mx_quant(
        x.npu(), axis=axis, dst_type=dtype, scale_alg=scale_alg
    )
    assert_bits(results, narrow.mx(x, dtype, axis, scale_alg=scale_alg))


@given(
    st.tuples(st.integers(1, 3), st.sampled_from([1, 5, 33, 64, 130]), lengths),
    st.integers(-3, 2),
    st.sampled_from([32, 32, 32, 64, 96, 256, 1024]),
    floats,
    elements,
    st.sampled_from(MODES),
    st.booleans(),
)
def test_mx_along_any_axis(shape, axis, block, source, dtype, mode, aligned):
    x = varied(*shape, dtype=source)
    results = torch_npu.npu_dynamic_mx_quant(
        x.npu() if aligned else unaligned(x),
        axis=axis,
        block_size=block,
        dst_type=dtype,
        round_mode=mode,
    )
    assert_bits(results, narrow.mx(x, dtype, axis, block, mode))


def test_results_have_ascends_dtypes():
    x = torch.ones(3, 80, dtype=torch.bfloat16).npu()
    codes, scales = torch_npu.npu_dynamic_mx_quant(x)
    assert (codes.dtype, codes.shape) == (torch.uint8, (3, 40))
    assert (scales.dtype, scales.shape) == (torch.uint8, (3, 2, 2))
    for dtype in (torch.float8_e4m3fn, torch.float8_e5m2):
        assert torch_npu.npu_dynamic_mx_quant(x, dst_type=dtype)[0].dtype == dtype


@given(st.integers(1, 2), st.sampled_from([1, 31, 64, 97]), lengths, floats, elements)
def test_both_axes_at_once(count, rows, columns, source, dtype):
    x = varied(count, rows, columns, dtype=source)
    results = torch_npu.npu_dynamic_mx_quant_with_dual_axis(x.npu(), dst_type=dtype)
    assert_bits(results, [*narrow.mx(x, dtype, -1), *narrow.mx(x, dtype, -2)])


@given(st.integers(1, 2), st.sampled_from([1, 31, 64, 97]), lengths, floats, elements)
def test_squares(count, rows, columns, source, dtype):
    x = varied(count, rows, columns, dtype=source)
    values = x.double().numpy()
    sizes = narrow.peaks(values, 2, 32, -(-columns // 64) * 2)
    scales = narrow.mx_scales(narrow.peaks(sizes, 1, 32, -(-rows // 64) * 2), dtype)
    by_row, by_column = narrow.spread(scales, 1, 32, rows), narrow.spread(scales, 2, 32, columns)
    codes = narrow.encode(values / narrow.table(E8M0)[narrow.spread(by_row, 2, 32, columns)], dtype)
    results = torch_npu.npu_dynamic_block_mx_quant(x.npu(), dst_type=dtype)
    assert_bits(results, [codes, narrow.in_pairs(by_row, 2), narrow.in_pairs(by_column, 1)])


@given(
    st.lists(st.sampled_from([0, 1, 32, 45, 64, 150]), min_size=1, max_size=6), lengths, elements
)
def test_groups_of_rows(sizes, columns, dtype):
    x, ends = varied(sum(sizes), columns), torch.tensor(sizes).cumsum(0).int()
    codes, scales = torch_npu.npu_grouped_dynamic_mx_quant(x.npu(), ends.npu(), dst_type=dtype)
    expected = np.zeros((len(x) // 64 + len(sizes), columns, 2), np.uint8)
    for group, (end, size) in enumerate(zip(ends.tolist(), sizes, strict=True)):
        if size:
            own_codes, own_scales = narrow.mx(x[end - size : end], dtype, 0)
            assert_bits([codes[end - size : end]], [own_codes])
            expected[(end - size) // 64 + group :][: len(own_scales)] = own_scales
    assert_bits([scales], [expected])


@given(st.integers(1, 9), lengths, halves, st.sampled_from(MODES), st.booleans())
def test_two_levels(rows, columns, source, mode, aligned):
    x = varied(rows, columns, dtype=source)
    outer = narrow.peaks(x.float().numpy(), -1, 512) / np.float32(6)
    inner = x.float().numpy() / narrow.spread(outer, -1, 512, columns)
    codes, scales = narrow.mx(torch.from_numpy(inner).nan_to_num().to(source), E2M1, mode=mode)
    results = torch_npu.npu_dynamic_dual_level_mx_quant(
        x.npu() if aligned else unaligned(x), round_mode=mode
    )
    assert_bits(results, [codes, outer, scales])


def by_ratio(x, height, width, dtype, target=None):
    """The scale and the quotients are float32, as in Ascend's manual."""
    values = x.float().numpy()
    target = target or (127 if dtype == torch.int8 else narrow.largest(dtype))
    scales = narrow.peaks(narrow.peaks(values, -1, width), -2, height) / np.float32(target)
    each = narrow.spread(narrow.spread(scales, -1, width, x.shape[-1]), -2, height, x.shape[-2])
    if dtype == torch.int8:
        codes = np.nan_to_num(values / each).clip(-127, 127).round().astype(np.int8)
        return codes.view(np.uint8), scales
    return narrow.encode(values / each, dtype, "round" if dtype == HIF8 else "rint"), scales


bytes_ = st.sampled_from([torch.int8, E4M3, E5M2, HIF8])


@given(
    st.tuples(st.integers(1, 2), st.sampled_from([1, 7, 128, 150]), lengths),
    st.sampled_from([(1, 128), (128, 128), (1, 192), (4, 8), (256, 256), (3, 1), (1, 1), (2, 700)]),
    floats,
    bytes_,
)
def test_blocks_with_float32_scales(shape, block, source, dtype):
    x = varied(*shape, dtype=source)
    results = torch_npu.npu_dynamic_block_quant(
        x.npu(),
        dst_type=dtype,
        round_mode="round" if dtype == HIF8 else "rint",
        row_block_size=block[0],
        col_block_size=block[1],
    )
    assert_bits(results, by_ratio(x, *block, dtype))


@given(st.integers(1, 40), lengths, floats, bytes_, st.sampled_from(["token", "channel", "tensor"]))
def test_a_scale_for_each_row_or_column_or_for_all(rows, columns, source, dtype, per):
    x, target = varied(rows, columns, dtype=source), 15.0 if dtype == HIF8 and rows % 2 else 0.0
    block = {"token": (1, columns), "channel": (rows, 1), "tensor": (rows, columns)}[per]
    codes, scales = by_ratio(x, *block, dtype, target)
    results = torch_npu.npu_dynamic_quant(
        x.npu(), dst_type=dtype, quant_mode=f"per{per}", dst_type_max=target
    )
    assert_bits(results, [codes, scales.flatten()])


@pytest.mark.parametrize("dtype", [torch.int8, E4M3, HIF8])
@pytest.mark.parametrize("size", [0, 1e-38, 1e-17, 1e17, 5e37])
def test_extreme_scales(size, dtype):
    x = (torch.randn(64, 128) * size).bfloat16()
    codes, scales = by_ratio(x, 1, 128, dtype)
    assert_bits(torch_npu.npu_dynamic_quant(x.npu(), dst_type=dtype), [codes, scales.flatten()])


@pytest.mark.parametrize("dtype", [E4M3, E5M2, HIF8])
@pytest.mark.parametrize("source", HALVES)
def test_a_static_scale_saturates_and_comes_back(source, dtype):
    x, scale = every_half(source), torch.tensor([0.5]).npu()
    codes = torch_npu.npu_quantize(x.npu(), scale, None, dtype, 0)
    mode = "round" if dtype == HIF8 else "rint"
    assert_bits([codes], [narrow.encode(x.double() * 2, dtype, mode)])
    back = torch_npu.npu_anti_quant(codes, scale, dst_dtype=torch.bfloat16)
    assert torch.equal(back.cpu().double(), narrow.decode(codes, dtype) / 2)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_every_float8_code_decodes(dtype):
    codes = torch.arange(256).byte().view(dtype)
    values = torch_npu.npu_anti_quant(codes.npu(), torch.ones(1).npu())
    torch.testing.assert_close(values.cpu(), codes.half(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scale_alg": 2}, "scale_alg is not supported"),
        ({"dst_type_max": 7.25}, "dst_type_max is not supported"),
        ({"round_mode": "ceil"}, "rint or round or floor"),
        ({"block_size": 48}, "divisible by 32"),
        ({"dst_type": torch.int8}, "dst_type must be float8_e4m3fn"),
        ({"axis": 2}, "axis 2 is out of range"),
        ({}, "last axis must be a multiple of 2"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(RuntimeError, match=message):
        torch_npu.npu_dynamic_mx_quant(torch.ones(2, 33).half().npu(), **options)


def test_only_the_950_has_mx():
    call = "torch_npu.npu_dynamic_mx_quant(torch.ones(2, 64).half().npu())"
    assert "lacks this operator" in run_python(call, check=False, ANYNPU_CHIP="A3").stderr


@host_only
@pytest.mark.parametrize("target", ["default", "avx2"])
def test_other_simd_targets(target):
    chosen = "each_tie or any_axis or float32_scales or two_levels"
    run_process("-m", "pytest", "-q", __file__, "-k", chosen, ATEN_CPU_CAPABILITY=target)
