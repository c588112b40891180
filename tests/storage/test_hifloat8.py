import copy
import io
import json
import math

import numpy as np
import pytest
import torch

import torch_npu
from support import ROOT, host_only, run_process
from torch_npu import HiFloat8Tensor, hifloat8, npu_dtype_cast

VECTORS = json.loads((ROOT / "tests/vectors/hif8.json").read_text())
VALUES = torch.tensor([math.nan if v is None else float(v) for v in VECTORS["values"]])
FLOATS = [torch.float32, torch.float16, torch.bfloat16]


def nearest_codes(x):
    """By search among the values. Infinity stands at 49152, and ties go away from zero."""
    steps, codes = VALUES[:128].double().nan_to_num(posinf=49152).sort()
    code = codes[
        torch.bucketize(x.double().abs().contiguous(), (steps[1:] + steps[:-1]) / 2, right=True)
    ]
    return torch.where(x.isnan(), 128, code + 128 * ((x < 0) & (code != 0))).to(torch.uint8)


def rounded(x):
    return VALUES[nearest_codes(x.detach().cpu()).long()].to(x.dtype)


def assert_same(actual, expected):
    torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=0, equal_nan=True)


def test_the_rounding_vectors():
    bits = np.array([int(case["bits"], 16) for case in VECTORS["rounding"]], "u4")
    x = torch.from_numpy(bits.view("f4"))
    expected = [case["code"] for case in VECTORS["rounding"]]
    assert npu_dtype_cast(x.npu(), hifloat8).tolist() == expected
    assert nearest_codes(x).tolist() == expected


@pytest.mark.parametrize("dtype", FLOATS)
def test_every_code(dtype):
    codes = torch.arange(256).to(torch.uint8)
    assert_same(npu_dtype_cast(codes.npu(), dtype, hifloat8), VALUES.to(dtype))
    assert_same(npu_dtype_cast(VALUES.to(dtype).npu(), hifloat8), codes)


@pytest.mark.parametrize("dtype", FLOATS)
def test_every_16_bit_pattern_and_its_float32_neighbours(dtype):
    bits = torch.arange(-(2**15), 2**15, dtype=torch.int32)
    if dtype == torch.float32:
        x = torch.cat([(bits << 16) + step for step in (-1, 0, 1)]).view(dtype)
    else:
        x = bits.to(torch.int16).view(dtype)
    assert_same(npu_dtype_cast(x.npu(), hifloat8), nearest_codes(x))


@host_only
@pytest.mark.parametrize("target", ["default", "avx2"])
def test_the_other_simd_targets(target):
    if torch.backends.cpu.get_cpu_capability().lower() == target:
        pytest.skip("the other tests run on it")
    program = (
        "import runpy, sys; sys.path.insert(0, sys.argv[1]); t = runpy.run_path(sys.argv[2])\n"
        "for name, test in t.items():\n"
        "    if name.startswith(('test_every', 'test_any')): [test(d) for d in t['FLOATS']]"
    )
    run_process("-c", program, ROOT / "tests", __file__, ATEN_CPU_CAPABILITY=target)


@pytest.mark.parametrize("dtype", FLOATS)
def test_any_length_offset_and_stride(dtype):
    x = (torch.randn(40_000) * 8).to(dtype)
    codes = nearest_codes(x)
    on_device, codes_on_device = x.npu(), codes.npu()
    parts = [slice(start, start + size) for start in (0, 1, 4, 8) for size in (0, 1, 7, 33, 16_391)]
    for part in [*parts, slice(None), slice(3, None, 5)]:
        assert_same(npu_dtype_cast(on_device[part], hifloat8), codes[part])
        assert_same(npu_dtype_cast(codes_on_device[part], dtype, hifloat8), rounded(x[part]))


@pytest.mark.large
def test_more_than_2_to_the_31_elements():
    x = torch.zeros(2**31 + 11, dtype=torch.bfloat16, device="npu")
    x[-12:] = 3
    decoded = npu_dtype_cast(npu_dtype_cast(x, hifloat8), torch.bfloat16, hifloat8)
    assert decoded[-13:].tolist() == [0] + [3] * 12


def test_dtype_codes():
    x = torch.randn(4, 8)
    for name in ("bfloat16", "float16", "int32", "float8_e5m2", "float8_e4m3fn"):
        cast = npu_dtype_cast(x.npu(), getattr(torch_npu, name))
        assert cast.dtype == getattr(torch, name)
        assert_same(cast.cpu().float(), x.to(cast.dtype).float())
    by_code, _ = torch_npu.npu_dynamic_quant(x.half().npu(), dst_type=torch_npu.int4)
    by_dtype, _ = torch_npu.npu_dynamic_quant(x.half().npu(), dst_type=torch.quint4x2)
    assert_same(by_code, by_dtype.cpu())
    codes = torch_npu.npu_dtype_cast_backward(x.npu(), torch.uint8, input_dtype=hifloat8)
    assert_same(codes, nearest_codes(x))
    assert_same(torch_npu.npu_dtype_cast_backward(codes, torch.float32, hifloat8), rounded(x))


@pytest.mark.parametrize(
    ("dtype", "arguments", "message"),
    [
        (torch.int32, (hifloat8,), "self must be float32 or float16 or bfloat16"),
        (torch.float32, (torch.half, hifloat8), "1-byte elements"),
        (torch.uint8, (torch.int32, hifloat8), "dtype must be float32"),
        (torch.float32, (torch_npu.int4,), "got number 285"),
    ],
)
def test_cast_refusals(dtype, arguments, message):
    with pytest.raises(RuntimeError, match=message):
        npu_dtype_cast(torch.ones(2, dtype=dtype, device="npu"), *arguments)


def test_the_casts_trace():
    x = torch.randn(3, 4, device="npu").t()
    only = ("test_schema", "test_faketensor")
    torch.library.opcheck(torch.ops.anynpu._encode_hifloat8, (x,), test_utils=only)
    torch.library.opcheck(
        torch.ops.anynpu._decode_hifloat8, (x.byte(), torch.half), test_utils=only
    )


@pytest.mark.parametrize("dtype", [*FLOATS, torch.float64, torch.int64])
def test_a_tensor_keeps_codes_and_reports_its_dtype(dtype):
    x = (torch.randn(3, 5) * 40).to(dtype)
    nominal = dtype if dtype in FLOATS else torch.float32
    ours, values = HiFloat8Tensor.to_hifloat8(x), rounded(x.to(nominal))
    assert (ours.dtype, ours.shape, ours.device.type) == (nominal, x.shape, "npu")
    assert_same(ours._data, nearest_codes(x))
    for plain, expected in [
        (ours.from_hifloat8(), values),
        (ours.cpu(), values),
        (ours.float(), values.float()),
        (ours.half(), values.half()),
        (ours.bfloat16(), values.bfloat16()),
        (ours.to_dtype(torch.half) + 0, values.half()),
        (torch.cat([ours, ours * 2]), torch.cat([values, values * 2])),
    ]:
        assert type(plain) is torch.Tensor
        assert_same(plain, expected)
    assert ours.tolist() == values.tolist()
    assert repr(ours).startswith("HiFloat8Tensor(data=tensor([[")


@pytest.mark.parametrize(
    "keep",
    [
        lambda t: t.view(6, 4),
        lambda t: t.t().reshape(-1),
        lambda t: t.transpose(0, 1).contiguous(),
        lambda t: t[1:, ::2],
        lambda t: t.split(3)[1],
        lambda t: t.clone().t_(),
        torch.detach,
        copy.deepcopy,
    ],
)
def test_views_and_clones_keep_the_codes(keep):
    x = torch.randn(4, 6)
    kept = keep(HiFloat8Tensor.to_hifloat8(x))
    assert isinstance(kept, HiFloat8Tensor)
    assert kept.shape == keep(x).shape
    assert_same(kept._data, keep(nearest_codes(x)))


def test_writes_encode():
    x, y = torch.randn(2, 4, 6)
    ours = HiFloat8Tensor.to_hifloat8(x)
    row = ours[1]
    assert ours.mul_(1.3) is ours
    assert_same(row.cpu(), rounded(rounded(x) * 1.3)[1])
    assert_same(ours.copy_(y).cpu(), rounded(y))
    assert_same(torch.add(x.npu(), 1, out=ours).cpu(), rounded(x + 1))
    ours[1] = 17
    assert row.tolist() == [16] * 6
    ours.data = y[:2].npu()
    assert ours.shape == (2, 6)
    assert_same(ours.cpu(), rounded(y[:2]))


def test_writes_that_resize_or_that_schemas_hide_arrive():
    x, ours = torch.randn(8, 3), HiFloat8Tensor.to_hifloat8(torch.empty(0))
    assert torch.add(x.npu(), 1, out=ours) is ours
    assert_same(ours.cpu(), rounded(x + 1))

    mean, variance = (HiFloat8Tensor.to_hifloat8(torch.ones(3)) for _ in range(2))
    torch.nn.functional.batch_norm((x * 0 + 4).npu(), mean, variance, training=True, momentum=0.5)
    assert (mean.tolist(), variance.tolist()) == ([2.5] * 3, [0.5] * 3)

    table, rows = HiFloat8Tensor.to_hifloat8(x), torch.tensor([[2]], device="npu")
    torch_npu.npu_scatter_nd_update_(table, rows, torch.full((1, 3), 17.0, device="npu"))
    assert table[2].tolist() == [16] * 3

    query, key = (HiFloat8Tensor.to_hifloat8(torch.ones(1, 2, 1, 128).half()) for _ in range(2))
    cos = torch.full_like(query, 2)
    torch_npu.npu_apply_rotary_pos_emb(query, key, cos, cos * 0)
    assert (query == 2).all() and (key == 2).all()


def test_codes_are_shared_only_as_codes():
    x = torch.randn(4, 2)
    ours, other = HiFloat8Tensor.to_hifloat8(x), HiFloat8Tensor.to_hifloat8(torch.empty(0))
    other.set_(ours[1:]).mul_(2)
    assert_same(ours[1:].cpu(), rounded(rounded(x[1:]) * 2))
    assert_same(torch.as_strided_copy(ours[2:], (2,), (2,), 0), ours.cpu()[:2, 0])
    with torch.inference_mode():
        assert_same(ours.t().to(torch.half), ours.cpu().t().half())
    for alias in (
        lambda: ours.view(torch.int32),
        lambda: torch.view_as_complex(ours),
        lambda: torch._neg_view(ours),
        lambda: ours.set_(x.npu()),
        lambda: x.npu().set_(ours),
    ):
        with pytest.raises(RuntimeError, match="only with its own kind"):
            alias()


@pytest.mark.parametrize("zipped", [True, False])
def test_saved_views_still_share_their_codes(zipped):
    ours = HiFloat8Tensor.to_hifloat8(torch.ones(2, 2))
    torch.save([ours, ours[1]], file := io.BytesIO(), _use_new_zipfile_serialization=zipped)
    whole, row = torch.load(io.BytesIO(file.getvalue()), "cpu", weights_only=False)
    whole.mul_(2)
    assert row.tolist() == [2, 2]


def test_a_saved_parameter_stays_one():
    weight = torch.nn.Parameter(HiFloat8Tensor.to_hifloat8(torch.ones(2)))
    torch.save(weight, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert isinstance(loaded, torch.nn.Parameter) and loaded.requires_grad
    assert loaded.tolist() == [1, 1]


def test_gradients_pass_straight_through():
    x, grad = torch.randn(4, 6, requires_grad=True), torch.randn(6, 4)
    ours = HiFloat8Tensor.to_hifloat8(x)
    (ours.t().to_dtype(torch.float32).from_hifloat8() * 2 + ours.t()).backward(grad.npu())
    torch.testing.assert_close(x.grad, 3 * grad.t())

    weight = torch.nn.Parameter(ours.detach())
    (weight * grad.t().npu()).sum().backward()
    torch.optim.SGD([weight], lr=1).step()
    assert_same(weight.detach().cpu(), rounded(rounded(x) - grad.t()))


def test_construction_and_pickling():
    codes = torch.arange(8, 16, dtype=torch.int8)
    ours = HiFloat8Tensor(data=codes, dtype=torch.half)
    assert_same(HiFloat8Tensor.make_like(ours, data=codes + 8).cpu(), VALUES[16:24].half())
    torch.save(ours, file := io.BytesIO())
    assert b"torch_npu.utils.hif8_tensor\n_HiFloat8Tensor" in file.getvalue()
    assert_same(
        torch.load(io.BytesIO(file.getvalue()), weights_only=False).cpu(), VALUES[8:16].half()
    )
    for arguments in ({"data": torch.ones(2)}, {"data": codes, "dtype": torch.int32}):
        with pytest.raises(ValueError, match="1-byte elements"):
            HiFloat8Tensor(**arguments)
