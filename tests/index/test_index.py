import itertools

import pytest
import torch

import torch_npu
from operators.plain import assert_follows, assert_near, leaves, on_npu, weights_like
from support import run_python

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize(("dim", "keepdim"), [(0, False), (-1, False), (1, True)])
@pytest.mark.parametrize(
    ("op", "backward", "plain"),
    [
        (torch_npu.npu_max, torch_npu.npu_max_backward, torch.max),
        (torch_npu.npu_min, torch_npu.npu_min_backward, torch.min),
    ],
)
def test_extremes(op, backward, plain, dim, keepdim):
    (x,) = leaves((2, 3, 4))
    assert_follows(lambda x: op(x, dim, keepdim)[0], lambda x: plain(x, dim, keepdim)[0], [x])
    indices, expected = op(on_npu(x), dim, keepdim)[1], plain(x, dim, keepdim)
    assert indices.dtype == torch.int32 and indices.tolist() == expected.indices.tolist()
    (grad,) = weights_like(expected.values)
    assert_near(
        backward(on_npu(grad), dim, indices, x.shape, keepdim),
        torch.autograd.grad(expected.values, x, grad),
    )


def test_sorting():
    x = torch.randn(3, 5).npu()
    assert torch_npu.npu_sort_v2(x).tolist() == [sorted(row) for row in x.tolist()]
    out = torch_npu.npu_sort_v2(x, 0, True, out=torch.empty_like(x))
    assert out.T.tolist() == [sorted(column, reverse=True) for column in x.T.tolist()]


def test_one_hot():
    y = torch_npu.npu_one_hot(torch.tensor([3, 1, -1]).npu(), -1, 3, 2, 0.5)
    assert y.dtype == torch.float32 and y.tolist() == [[0.5] * 3, [0.5, 2, 0.5], [0.5] * 3]


def test_one_hot_on_the_950():
    code = """
        y = torch_npu.npu_one_hot(torch.tensor([2, 0]).npu(), 0, -1)
        assert y.dtype == torch.int64 and y.tolist() == [[0, 1], [0, 0], [1, 0]]
    """
    run_python(code, ANYNPU_CHIP="950")


def test_scatter_replaces_one_element_of_each_line():
    x, indices = torch.zeros(2, 3).npu(), torch.tensor([1, 0, 1]).int().npu()
    y = torch_npu.npu_scatter(x, indices, torch.tensor([7.0, 8, 9]).npu(), 0)
    assert y.tolist() == [[0, 8, 0], [7, 0, 9]] and not x.any()


def test_gather_backward_adds_up():
    (x,), index = leaves((3, 4)), torch.randint(4, (2, 6))
    (grad,) = weights_like(index)
    assert_near(
        torch_npu.npu_gather_backward(on_npu(grad), x.shape, -1, index.npu(), False),
        torch.autograd.grad(x.gather(1, index), x, grad),
    )


@pytest.mark.parametrize(
    ("rank", "axis"), [(rank, axis) for rank in (1, 2, 3) for axis in range(rank)]
)
def test_masked_fill_range(rank, axis):
    x, value = torch.randn([5] * rank), torch.randn(3)
    start, end = torch.randint(6, (2, 3, 4), dtype=torch.int32)
    expected = x.clone()
    for i, j in itertools.product(range(3), range(4)):
        lines = expected[j] if 0 < axis == rank - 1 else expected.movedim(axis, -1)
        lines[..., start[i, j] : end[i, j]] = value[i]
    y = torch_npu.npu_masked_fill_range(x.npu(), start.npu(), end.npu(), value.npu(), axis)
    assert torch.equal(y.cpu(), expected)
