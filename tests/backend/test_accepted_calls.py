"""Calls that Ascend takes, and for which PyTorch has no kernel on one of the engines."""

import pytest
import torch
from torch.testing import assert_close

HALVES = [torch.float16, torch.bfloat16]
PRODUCTS = {
    torch.mm: [(3, 64), (64, 5)],
    torch.bmm: [(2, 3, 64), (2, 64, 5)],
    torch.addmm: [(3, 5), (3, 64), (64, 5)],
    torch.baddbmm: [(2, 3, 5), (2, 3, 64), (2, 64, 5)],
}


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("product", PRODUCTS)
def test_products_keep_their_float32_sums(product, dtype):
    inputs = [torch.randn(shape).to(dtype) for shape in PRODUCTS[product]]
    expected = product(*(one.double() for one in inputs)).float()
    on_npu = [one.npu() for one in inputs]
    out = torch.empty_like(expected, device="npu")
    assert product(*on_npu, out_dtype=torch.float32, out=out) is out
    for result in out, product(*on_npu, out_dtype=torch.float32):
        assert_close(result.cpu(), expected, rtol=1e-4, atol=1e-4)
    assert product(*on_npu, out_dtype=dtype).dtype == dtype


def test_products_refuse_a_narrower_out_dtype():
    x = torch.ones(2, 2, device="npu")
    with pytest.raises(RuntimeError, match="out_dtype must be the same as input dtype"):
        torch.mm(x, x, out_dtype=torch.float16)
