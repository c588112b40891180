import pytest
import torch
from torch.nn import functional

import torch_npu
from operators.plain import assert_follows, assert_near, leaves, on_npu, weights_like


@pytest.mark.filterwarnings("ignore:.*is deprecated")
def test_softmax_cross_entropy():
    (x,), labels = leaves((3, 5)), torch.rand(3, 5).double()

    def formula(x):
        return functional.cross_entropy(x, labels, reduction="none")

    assert_follows(
        lambda x: torch_npu.npu_softmax_cross_entropy_with_logits(x, on_npu(labels)), formula, [x]
    )
    (grad,) = weights_like(formula(x))
    assert_near(
        torch_npu.npu_softmax_cross_entropy_with_logits_backward(*on_npu([grad, x, labels])),
        torch.autograd.grad(formula(x), x, grad),
    )


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("reduction", [0, 1, 2])
def test_the_gradient_of_binary_cross_entropy(reduction, weighted):
    (x,), target = leaves((3, 5)), torch.rand(3, 5).double()
    weights = [torch.rand(shape).double() if weighted else None for shape in ((3, 1), 5)]
    loss = torch.binary_cross_entropy_with_logits(x, target, *weights, reduction)
    (grad,) = weights_like(loss)
    arguments = on_npu([grad, x, target, *weights])
    assert_near(
        torch_npu.npu_binary_cross_entropy_with_logits_backward(*arguments, reduction),
        torch.autograd.grad(loss, x, grad),
    )
