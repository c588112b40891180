import functools
import struct

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import torch_npu
from operators.quantized import (
    FLOATS,
    HALVES,
    assert_close,
    integers,
    on_npu,
    pack_int4,
    randn,
    scales,
    transposed,
)

quantize = functools.partial(on_npu, torch_npu.npu_quantize)
anti_quant = functools.partial(on_npu, torch_npu.npu_anti_quant)
pack_scale = functools.partial(on_npu, torch_npu.npu_trans_quant_param)
int4pack = functools.partial(on_npu, torch_npu.npu_convert_weight_to_int4pack)
swiglu_quant = functools.partial(on_npu, torch_npu.npu_dequant_swiglu_quant)
norm_quant = functools.partial(on_npu, torch_npu.npu_add_rms_norm_quant)

ONE = torch.ones(1)
STORED_AS = {
    torch.qint8: torch.int8,
    torch.quint8: torch.uint8,
    torch.qint32: torch.int32,
    torch.int8: torch.int8,
    torch.int32: torch.int32,
}


@given(st.sampled_from(FLOATS), st.sampled_from(list(STORED_AS)), st.integers(-3, 2))
def test_quantize_divides_along_an_axis(dtype, target, axis):
    x = randn(3, 4, 5, dtype=dtype)
    scale, zero = scales(x.shape[axis]), integers(x.shape[axis], bits=5, dtype=torch.int32)
    expected = (x.double().movedim(axis, -1) / scale + zero).movedim(-1, axis)
    assert_close(quantize(transposed(x), scale, zero, target, axis), expected, STORED_AS[target])


@pytest.mark.parametrize(("axis", "shape"), [(1, (6,)), (1, (1,)), (-1, (1, 6)), (-2, (4, 1))])
@pytest.mark.parametrize("dtype", FLOATS)
def test_quantize_multiplies_along_one_of_the_last_axes(axis, shape, dtype):
    x, scale, zero = (
        randn(4, 6, dtype=dtype),
        scales(*shape, size=90, dtype=dtype),
        randn(*shape, dtype=dtype),
    )
    y = quantize(x, scale, zero, torch.qint8, axis, False)
    assert_close(y, x.double() * scale + zero, torch.int8)


def test_ties_go_to_even_and_extremes_saturate():
    x = torch.tensor([0.5, 1.5, -2.5, 1e30, -torch.inf, torch.nan])
    assert quantize(x, ONE, None, torch.qint8, 0).tolist() == [0, 2, -2, 127, -128, 0]
    assert quantize(x, ONE, None, torch.qint32, 0).tolist() == [0, 2, -2, 2**31 - 1, -(2**31), 0]


@given(
    st.integers(0, 5), st.sampled_from([8, 16, 72]), st.sampled_from([torch.quint4x2, torch.int32])
)
def test_int4_is_packed_and_unpacked(rows, width, target):
    values = integers(rows, width, bits=5, dtype=torch.int32)
    kept = values.clamp(-8, 7)
    packed = quantize(values.float(), ONE, None, target, -1, False)
    assert torch.equal(packed, pack_int4(kept))
    assert torch.equal(int4pack(transposed(kept)), packed)
    assert torch.equal(anti_quant(packed, ONE, src_dtype=torch.quint4x2), kept.half())


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("width", [1, 7])
def test_anti_quant_adds_the_offset_first(dtype, width):
    x, scale, offset = integers(2, 3, 7), scales(width), 20 * randn(width)
    y = anti_quant(x, scale, offset=offset, dst_dtype=dtype)
    assert_close(y, (x.double() + offset) * scale, dtype)


@given(st.floats(-1024, 1024, width=32), st.floats(-300, 300, width=32), st.booleans())
def test_trans_quant_param(scale, offset, rounded):
    (bits,) = struct.unpack("<I", struct.pack("<f", scale))
    kept = round(bits / 2**13) if rounded else bits // 2**13
    field = max(-256, min(255, round(offset))) % 512
    packed = pack_scale(torch.tensor([scale]), torch.tensor([offset] * 2), int(rounded))
    assert packed.tolist() == [kept << 13 | field << 37 | 1 << 46] * 2


def swiglu(u, mode, activate_left, limit=7.0, alpha=1.702, bias=1.0):
    halves = u.chunk(2, -1) if activate_left else u.chunk(2, -1)[::-1]
    a, b = (u[:, 0::2], u[:, 1::2]) if mode == 1 else halves
    if mode == 0:
        return F.silu(a) * b
    a = a.clamp(max=limit)
    return a * torch.sigmoid(alpha * a) * (b.clamp(-limit, limit) + bias)


@pytest.mark.parametrize("mode", [0, 1, 2])
@pytest.mark.parametrize("activate_left", [False, True])
def test_dequant_swiglu_quant_by_groups(mode, activate_left):
    x, counts = integers(12, 20, bits=14, dtype=torch.int32), torch.tensor([3, 0, 7])
    weight_scale, token_scale, smooth = (
        scales(3, 20),
        scales(12, 1, size=0.05),
        scales(3, 10, size=1),
    )
    groups = torch.arange(3).repeat_interleave(counts)
    u = x[:10].double() * weight_scale[groups] * token_scale[:10]
    h = swiglu(u, mode, activate_left, 2.0, 1.5, 0.5) * smooth[groups]
    step = h.abs().amax(1) / 127
    y, scale = swiglu_quant(
        x,
        weight_scale=weight_scale,
        activation_scale=token_scale,
        quant_scale=smooth,
        group_index=counts,
        activate_left=activate_left,
        quant_mode=1,
        swiglu_mode=mode,
        clamp_limit=2.0 if mode else 0.0,
        glu_alpha=1.5 if mode else 1.0,
        glu_bias=0.5 if mode else 0.0,
    )
    assert_close(y, F.pad(h / step[:, None], (0, 0, 0, 2)), torch.int8)
    assert_close(scale, F.pad(step, (0, 2)), torch.float32)


@pytest.mark.parametrize("dtype", [torch.int32, *HALVES])
def test_dequant_swiglu_quant_with_a_static_scale(dtype):
    x, extra = randn(6, 20, dtype=dtype), {}
    u = x.double()
    if dtype == torch.int32:
        x, bias, weight_scale = integers(6, 20, dtype=dtype), integers(20, dtype=dtype), scales(20)
        u, extra = (x.double() + bias) * weight_scale, {"bias": bias, "weight_scale": weight_scale}
    scale, offset = scales(1, 10), randn(1, 10)
    y, _ = swiglu_quant(x, quant_scale=scale, quant_offset=offset, **extra)
    assert_close(y, swiglu(u, 0, False) / scale + offset, torch.int8)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("div_mode", [True, False])
def test_add_rms_norm_quant(dtype, div_mode):
    x1, x2 = randn(2, 3, 33, dtype=dtype), randn(2, 3, 33, dtype=dtype)
    gamma, beta, zero = randn(33, dtype=dtype), randn(33, dtype=dtype), integers(33, bits=4).int()
    scale1, scale2 = (scales(33, size=0.02 if div_mode else 50) for _ in range(2))
    total = x1.double() + x2.double()
    y = total * (total.square().mean(-1, keepdim=True) + 0.1).rsqrt() * gamma + beta
    scaled = torch.div if div_mode else torch.mul
    y1, y2, x = norm_quant(
        x1, x2, gamma, scale1, zero, beta, scale2, -zero, epsilon=0.1, div_mode=div_mode
    )
    assert_close(y1, scaled(y, scale1) + zero, torch.int8)
    assert_close(y2, scaled(y, scale2) - zero, torch.int8)
    assert_close(x, total, dtype)


X = torch.ones(4, 8, dtype=torch.float16)
ROW = X[0].clone()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: torch_npu.npu_quantize(X.npu(), ONE, None, torch.qint8), "scales must be on the"),
        (lambda: quantize(X, ONE, None, torch.quint4x2), "dtype must be"),
        (lambda: quantize(X, ONE, None, torch.quint8, -1, False), "dtype must be"),
        (lambda: quantize(X, ONE, None, torch.qint8, 2), "axis 2 is out of range"),
        (lambda: quantize(X, ROW, None, torch.qint8, 0), "the 4 of axis 0"),
        (lambda: quantize(X, ONE, ONE.int(), torch.qint8, -1, False), "zero_points must be float"),
        (lambda: quantize(X.T, ONE, None, torch.quint4x2, -1, False), "multiple of 8"),
        (lambda: anti_quant(X.int(), ROW), r"shape \[1\] or \[64\]"),
        (lambda: anti_quant(X.char(), ONE, src_dtype=torch.quint4x2), "src_dtype must be int8"),
        (lambda: pack_scale(ROW), "scale must be float32"),
        (lambda: pack_scale(ROW.float(), torch.ones(3)), "offset must have shape"),
        (lambda: pack_scale(ONE, None, 2), "round_mode must be"),
        (lambda: int4pack(8 * X.int()), "from -8 to 7, got 8"),
        (lambda: swiglu_quant(X[:, :7]), "must be even"),
        (lambda: swiglu_quant(X.int()), "weight_scale is required"),
        (lambda: quantize(X, ROW, None, torch.qint8, 0, False), "axis has no effect"),
        (lambda: swiglu_quant(X, bias=ROW.int()), "bias is not supported"),
        (lambda: swiglu_quant(X, quant_mode=1, quant_offset=ONE), "quant_offset is not supported"),
        (lambda: swiglu_quant(X, activate_dim=0), "activate_dim is not supported"),
        (lambda: swiglu_quant(X, dst_type=296), "dst_type must be int8 or float8_e4m3fn"),
        (lambda: norm_quant(X, X, ROW, ONE, None, axis=0), "axis must be -1"),
        (lambda: norm_quant(X, X, ROW[:4], ONE, None), r"gamma must have shape \[8\]"),
        (lambda: norm_quant(X, ROW, ROW, ONE, None), "x2 must have shape"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(RuntimeError, match=message):
        call()
