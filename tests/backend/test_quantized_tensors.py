"""PyTorch's quantized tensors, against the CPU's."""

import pytest
import torch
from torch.testing import assert_close

pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated")

DTYPES = [torch.qint8, torch.quint8, torch.qint32]


def per_tensor(x, dtype):
    return torch.quantize_per_tensor(x, 0.25, 10, dtype)


def per_channel(x, dtype):
    scales, zero_points = torch.tensor([0.25, 0.5, 2.0]), torch.tensor([0, 3, 100])
    return torch.quantize_per_channel(x, scales.to(x.device), zero_points.to(x.device), 1, dtype)


def assert_same(actual, expected):
    assert (actual.dtype, actual.qscheme()) == (expected.dtype, expected.qscheme())
    assert_close(actual.int_repr().cpu(), expected.int_repr())
    assert_close(actual.dequantize().cpu(), expected.dequantize())


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("quantize", [per_tensor, per_channel])
def test_values_and_transfers(quantize, dtype):
    x = torch.randn(4, 3, 2).transpose(0, 2) * 100
    actual, expected = quantize(x.npu(), dtype), quantize(x, dtype)
    for one in actual, actual.clone(), expected.to("npu"):
        assert one.is_npu
        assert_same(one, expected)
    assert torch.equal(actual.cpu(), expected)
    assert "quantization_scheme" in repr(actual)


def test_views():
    x = torch.randn(2, 3)
    actual, expected = per_tensor(x.npu(), torch.qint8), per_tensor(x, torch.qint8)
    assert (actual.q_scale(), actual.q_zero_point()) == (0.25, 10)
    for view in lambda q: q.view(3, 2), lambda q: q.t().ravel(), lambda q: q[1].flip(0):
        assert_same(view(actual), view(expected))


def test_an_empty_one():
    empty = torch._empty_affine_quantized([2], scale=2.0, dtype=torch.quint8, device="npu")
    assert (empty.is_npu, empty.q_scale(), empty.int_repr().dtype) == (True, 2.0, torch.uint8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: per_tensor(x, torch.int8), "dtype must be qint8"),
        (lambda x: per_tensor(x.half(), torch.qint8), "only works on Float"),
        (lambda x: torch.quantize_per_tensor(x, 1.0, 128, torch.qint8), "zero_point must be in"),
        (lambda x: per_channel(x.t(), torch.qint8), r"must have the shape \[2\]"),
        (lambda x: per_channel(x[0], torch.qint8), "axis must be in"),
        (lambda x: per_channel(x, torch.qint8).flip(1), "quantized per tensor"),
        (lambda x: per_tensor(x, torch.qint8).float(), "cannot cast"),
        (lambda x: per_tensor(x, torch.qint8).relu(), "QuantizedPrivateUse1|Quantizednpu"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(RuntimeError, match=message):
        call(torch.ones(2, 3, device="npu"))
