import pytest
import torch

import torch_npu
from operators.plain import assert_follows, assert_near, leaves, on_npu, weights_like

pytestmark = pytest.mark.filterwarnings("ignore:.*is deprecated")


@pytest.mark.parametrize(
    "shapes",
    [((3, 4), (4, 2)), ((2, 1, 3, 4), (5, 4, 2)), (4, (2, 4, 3)), ((2, 3, 4), 4), ((3, 4), 4)],
)
def test_as_matmul(shapes):
    inputs = leaves(*shapes)
    assert_follows(lambda a, b: torch_npu.npu_bmmV2(a, b, []), torch.matmul, inputs)
    y = torch.matmul(*inputs)
    (grad,) = weights_like(y)
    arguments = on_npu([grad, *inputs])
    found = (
        torch_npu.npu_bmm_v2_mat1_backward(*arguments, inputs[0].shape),
        torch_npu.npu_bmm_v2_mat2_backward(*arguments, inputs[1].shape),
    )
    assert_near(found, torch.autograd.grad(y, inputs, grad))


@pytest.mark.parametrize("sizes", [[3, 2], [2, 1, 3, 2], [5, 3, 2]])
def test_output_sizes_sum_over_the_batch(sizes):
    assert_follows(
        lambda a, b: torch_npu.npu_bmmV2(a, b, sizes),
        lambda a, b: (a @ b).sum_to_size(sizes),
        leaves((2, 5, 3, 4), (5, 4, 2)),
    )


def test_integers_are_exact():
    a, b = torch.randint(-20_000, 20_000, (2, 3, 3), dtype=torch.int32)
    assert torch.equal(torch_npu.npu_bmmV2(a.npu(), b.npu(), []).cpu(), a @ b)
