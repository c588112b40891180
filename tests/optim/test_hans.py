import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torch_npu
from operators.quantized import FLOATS

pytestmark = pytest.mark.filterwarnings("ignore:.*fused-form")


def buffers(x, fixed, var):
    """With so many bytes in `fixed` and in `var`, which is swapped memory as in MindSpeed."""
    pdf = torch.zeros(256, dtype=torch.int32, device="npu")
    size = x.itemsize
    spill = torch_npu.empty_with_swapped_memory([var // size], dtype=x.dtype, device="npu")
    return pdf, x.new_zeros(x.numel() * (size - 1) // size), x.new_zeros(fixed // size), spill


@given(st.sampled_from(FLOATS), st.integers(1, 9), st.integers(2, 200), st.booleans())
def test_every_bit_comes_back(dtype, rows, words, transposed):
    bits = torch.randint(256, (rows, 64 * dtype.itemsize), dtype=torch.uint8)
    x, out = bits.view(dtype).npu(), torch.zeros(rows, 64, dtype=dtype).npu()
    if transposed:
        x, out = x.t(), out.t()
    reshuff, given = 4 * words >= x.numel() + 8, buffers(x, 4 * words, x.numel())
    pdf, *parts = torch_npu.npu_hans_encode(x.requires_grad_(), True, reshuff, out=given)
    assert all(one is other for one, other in zip([pdf, *parts], given, strict=True))
    high = bits[:, dtype.itemsize - 1 :: dtype.itemsize].flatten()
    assert pdf.tolist() == high.bincount(minlength=256).tolist()
    assert torch_npu.npu_hans_decode(*parts, pdf, reshuff, out=out) is out
    assert (out.t() if transposed else out).cpu().view(torch.uint8).equal(bits)


def test_an_earlier_pdf_serves_but_must_not_change():
    x = torch.randn(64).npu()
    pdf, *parts = given = buffers(x, 32, 64)
    torch_npu.npu_hans_encode(x, out=given)
    assert not pdf.any()
    assert torch_npu.npu_hans_decode(*parts, pdf, out=torch.empty_like(x)).equal(x)
    with pytest.raises(RuntimeError, match="pdf, reshuff and fixed must stay"):
        torch_npu.npu_hans_decode(*parts, pdf + 1, out=torch.empty_like(x))
        torch.npu.synchronize()


@pytest.mark.parametrize(("var", "reshuff"), [(36, False), (64, True)])
def test_too_little_room_is_refused(var, reshuff):
    x = torch.randn(64).npu()
    with pytest.raises(RuntimeError, match="must have a byte for each value"):
        torch_npu.npu_hans_encode(x, True, reshuff, out=buffers(x, 32, var))
