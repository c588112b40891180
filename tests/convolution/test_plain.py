import pytest
import torch
from torch.nn import functional

import torch_npu
from operators.plain import assert_follows, assert_near, leaves, on_npu, weights_like

pytestmark = pytest.mark.filterwarnings("ignore:.*is deprecated")

TF32 = 3e-2


def check(op, backward, formula, inputs, options):
    assert_follows(lambda *tensors: op(*tensors, *options), formula, inputs, TF32)
    y = formula(*inputs)
    (grad,) = weights_like(y)
    arguments = *on_npu((inputs[0], grad, inputs[1])), *options
    expected = torch.autograd.grad(y, inputs, grad)
    assert_near(backward(*arguments, [True] * 3), expected, TF32)
    dx, dweight, dbias = backward(*arguments, [False, True, False])
    assert dx is None and dbias is None
    assert_near(dweight, expected[1], TF32)


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize(
    ("axes", "op", "backward"),
    [
        (2, torch_npu.npu_conv2d, torch_npu.npu_conv2d_backward),
        (3, torch_npu.npu_conv3d, torch_npu.npu_conv3d_backward),
        (2, torch_npu.npu_convolution, torch_npu.npu_convolution_backward),
        (3, torch_npu.npu_convolution, torch_npu.npu_convolution_backward),
    ],
)
def test_convolutions(axes, op, backward, groups):
    inputs = leaves((2, 4, 5, 4, 3)[: 2 + axes], (6, 4 // groups, 3, 2, 1)[: 2 + axes], 6)
    options = [2, 1, 1][:axes], [1, 2, 0][:axes], [1, 2, 1][:axes], groups
    plain = getattr(functional, f"conv{axes}d")
    check(op, backward, lambda *tensors: plain(*tensors, *options), inputs, options)


@pytest.mark.parametrize(
    ("axes", "op", "backward"),
    [
        (2, torch_npu.npu_conv_transpose2d, torch_npu.npu_conv_transpose2d_backward),
        (3, torch_npu.npu_convolution_transpose, torch_npu.npu_conv_transpose3d_backward),
        (2, torch_npu.npu_convolution_transpose, torch_npu.npu_convolution_transpose_backward),
    ],
)
def test_transposed_convolutions(axes, op, backward):
    inputs = leaves((2, 4, 3, 4, 2)[: 2 + axes], (4, 3, 3, 2, 1)[: 2 + axes], 6)
    padding, extra, stride, dilation = (
        values[:axes] for values in ([1, 0, 0], [2, 1, 0], [3, 1, 2], [1, 2, 1])
    )

    def formula(*tensors):
        plain = getattr(functional, f"conv_transpose{axes}d")
        return plain(*tensors, stride, padding, extra, 2, dilation)

    check(op, backward, formula, inputs, (padding, extra, stride, dilation, 2))


def test_only_the_forms_of_one_rank_give_a_float32_gradient_of_the_weight():
    x = torch.full((4, 1, 1, 1), 200.0).half().npu()
    arguments = x, x, x[:1], [1, 1], [0, 0], [1, 1], 1, [True] * 3
    assert torch_npu.npu_conv2d_backward(*arguments)[1].item() == 160_000
    assert torch_npu.npu_convolution_backward(*arguments)[1].dtype == torch.float16
