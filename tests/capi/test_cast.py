"""aclnnCast against PyTorch's conversions on the CPU."""

import json

import numpy as np
import pytest
import torch
from acl_device import DTYPES, LAYOUTS, Array, Device, Output, acl_type
from hypothesis import given
from hypothesis import strategies as st

from support import ROOT

pytestmark = pytest.mark.filterwarnings("ignore:Casting complex values", "ignore:ComplexHalf")


def from_torch(dtype, tensor):
    return Array(dtype, tensor.view(torch.uint8).numpy().view(DTYPES[dtype][1]))


def cast(device, array, dtype, layout="contiguous"):
    output = Output(dtype, array.bits.shape)
    return device.run("Cast", array, acl_type(dtype), output, layout=layout)[0]


def samples(source, target):
    """Values whose conversion PyTorch defines: integers wrap, but floats must fit an integer."""
    generator = torch.Generator().manual_seed(0)
    if "int" in source:
        values = torch.randint(-(2**63), 2**63 - 1, (1500,), generator=generator)
        return values >> torch.arange(1500) % 64
    parts = torch.rand(1500, 2, dtype=torch.float64, generator=generator)
    if "int" in target:
        parts = parts * 127 if target.startswith("u") else parts * 254 - 127
    else:
        parts = (parts - 0.5) * 2.0 ** torch.randint(-30, 20, (1500, 2), generator=generator)
    parts[::7, 0] = 0
    parts[::3, 1] = 0
    return torch.view_as_complex(parts) if "complex" in source else parts[:, 0].contiguous()


@pytest.mark.parametrize("source", DTYPES)
def test_every_pair_of_types(acl_device, source):
    for number, target in enumerate(DTYPES):
        values = samples(source, target).to(getattr(torch, source)).reshape(30, 50)
        expected = from_torch(target, values.to(getattr(torch, target)))
        actual = cast(acl_device, from_torch(source, values), target, LAYOUTS[number % 4])
        np.testing.assert_array_equal(actual.bits, expected.bits, target)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_16_bit_float_and_every_tie(acl_device, dtype):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(getattr(torch, dtype))
    wide = cast(acl_device, from_torch(dtype, values), "float32")
    np.testing.assert_array_equal(wide.bits, values.float().numpy())

    ties = ((values[:-1].double() + values[1:].double()) / 2).float()
    narrow = cast(acl_device, from_torch("float32", ties), dtype)
    np.testing.assert_array_equal(narrow.values(), ties.to(values.dtype).float().numpy())


@pytest.mark.parametrize("source", ["float32", "float64", "bfloat16"])
@pytest.mark.parametrize("target", ["int32", "uint32", "int64", "uint64"])
def test_floats_saturate_and_nan_gives_zero(acl_device, source, target):
    values = Array.of(source, [np.nan, np.inf, -np.inf, 1e30, -1e30, -0.75, 2.75])
    low, high = np.iinfo(target).min, np.iinfo(target).max
    assert cast(acl_device, values, target).bits.tolist() == [0, high, low, high, low, 0, 2]


def test_any_nonzero_byte_is_true(acl_device):
    assert cast(acl_device, Array.of("bool", [0, 1, 2, 255]), "int32").bits.tolist() == [0, 1, 1, 1]


@given(
    axes=st.lists(st.tuples(st.integers(0, 4), st.integers(-9, 9)), max_size=8),
    dtype=st.sampled_from(["int8", "int16", "int32", "int64", "complex128"]),
)
def test_any_view_is_read_as_numpy_reads_it(axes, dtype):
    shape, strides = [size for size, _ in axes], [stride for _, stride in axes]
    storage, offset = Array.of(dtype, np.arange(500)).bits, 248
    expected = np.lib.stride_tricks.as_strided(
        storage[offset:], shape, [stride * storage.itemsize for stride in strides]
    )
    with Device() as device:
        view = device.describe(dtype, shape, device.upload(storage), strides, offset, [500])
        (actual,) = device.run("Cast", view, acl_type(dtype), Output(dtype, tuple(shape)))
    np.testing.assert_array_equal(actual.bits, expected, strict=True)


def test_in_place_with_a_wider_type(acl_device):
    values = np.arange(100_000, dtype="i4")
    address = acl_device.upload(np.concatenate([values, values]))
    source, target = (acl_device.describe(t, values.shape, address) for t in ("int32", "int64"))
    acl_device.run("Cast", source, acl_type("int64"), target)
    np.testing.assert_array_equal(acl_device.download(address, values.astype("i8")), values)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_hifloat8(acl, acl_device, monkeypatch, dtype, layout):
    monkeypatch.setitem(DTYPES, "hifloat8", ("ACL_HIFLOAT8", "u1"))
    listed = json.loads((ROOT / "tests/vectors/hif8.json").read_text())["values"]
    values = np.array([np.nan if value is None else float(value) for value in listed])
    codes = Array.of("hifloat8", np.arange(256).reshape(8, 32))
    decoded = cast(acl_device, codes, dtype, layout)
    np.testing.assert_array_equal(decoded.values().ravel(), values)
    np.testing.assert_array_equal(cast(acl_device, decoded, "hifloat8", layout).bits, codes.bits)
    source, target = (
        acl_device.describe(name, [2], acl_device.allocate(8)) for name in ("hifloat8", "int32")
    )
    acl.refuses(acl_device.plan("Cast", source, acl.ACL_INT32, target).status, 161002, "dtype must")
