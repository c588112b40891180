"""The names of dimensions pass through npu operators as they do on the CPU."""

import pytest
import torch
from torch.testing import assert_close

pytestmark = [
    pytest.mark.skipif(torch.__version__ >= (2, 13), reason="PyTorch has no named tensors"),
    pytest.mark.filterwarnings("ignore:Named tensors"),
]

CALLS = {
    "to": lambda x: x.half(),
    "add": lambda x: x + x.rename(None),
    "in place": lambda x: torch.zeros(2, 3, device=x.device).add_(x),
    "out": lambda x: torch.exp(x, out=torch.empty(0, device=x.device)),
    "sum": lambda x: x.sum("C"),
    "cummax": lambda x: x.cummax("N").values,
    "softmax": lambda x: x.t().softmax("C"),
    "var": lambda x: x.var("N", keepdim=True),
}


@pytest.mark.parametrize("name", CALLS)
def test_names_propagate(name):
    x = torch.randn(2, 3, names=("N", "C"))
    actual, expected = CALLS[name](x.npu()), CALLS[name](x)
    assert actual.names == actual.cpu().names == expected.names
    assert_close(actual.cpu().rename(None), expected.rename(None))
    plain = torch.ones(2, 3, device="npu")
    assert (plain + plain).names == (None, None)


def test_names_that_differ_are_refused():
    x = torch.ones(2, 2, names=("N", "C"), device="npu")
    with pytest.raises(RuntimeError, match="do not match"):
        x + x.t()
