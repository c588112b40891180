import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torch_npu
from operators.quantized import FLOATS, on_npu, randn

X = torch.ones(2, 3)


@pytest.mark.parametrize("dtype", FLOATS)
def test_dtype_cast_gives_a_new_tensor_and_casts_the_gradient_back(dtype):
    x, grad = randn(3, 4).npu().requires_grad_(), randn(3, 4, dtype=dtype)
    y = torch_npu.npu_dtype_cast(x, dtype)
    y.backward(grad.npu())
    assert y.data_ptr() != x.data_ptr()
    torch.testing.assert_close(y.cpu(), x.cpu().to(dtype), rtol=0, atol=0)
    for result in (x.grad.cpu(), on_npu(torch_npu.npu_dtype_cast_backward, grad, torch.float32)):
        torch.testing.assert_close(result, grad.float(), rtol=0, atol=0)


@given(st.permutations([0, 1, 2]), st.booleans())
def test_confusion_transpose(perm, first):
    x, shape = randn(2, 3, 4).requires_grad_(), [4, 1, 6]
    expected = x.permute(perm).reshape(shape) if first else x.reshape(shape).permute(perm)
    grad = randn(*expected.shape)
    expected.backward(grad)

    ours = x.detach().npu().requires_grad_()
    y = torch_npu.npu_confusion_transpose(ours, perm, shape, first)
    y.backward(grad.npu())
    assert y.is_contiguous()
    assert torch.equal(y.cpu(), expected)
    assert torch.equal(ours.grad.cpu(), x.grad)
    by_name = on_npu(torch_npu.npu_confusion_transpose_backward, grad, perm, x.shape, not first)
    assert torch.equal(by_name, x.grad)


def test_prefetch_takes_any_offset_within_the_tensor():
    assert on_npu(torch_npu.npu_prefetch, X, X, 10**9, 23) is None


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        ("npu_dtype_cast", (X, 285), "got number 285"),
        ("npu_dtype_cast", (X, torch.half, torch.int8), "input_dtype is not supported"),
        ("npu_confusion_transpose", (X, [0, 0], [6], True), "each of 2 axes once"),
        ("npu_confusion_transpose", (X, [1, 0], [7], True), "invalid for input of size 6"),
        ("npu_confusion_transpose_backward", (X, [0, 5], [3, 2], False), "each of 2 axes once"),
        ("npu_prefetch", (X, None, 0), "max_size"),
        ("npu_prefetch", (X, None, 1, -1), "offset"),
        ("npu_prefetch", (X, None, 1, 24), "below the 24 bytes"),
    ],
)
def test_refusals(name, args, message):
    with pytest.raises(RuntimeError, match=message):
        on_npu(getattr(torch_npu, name), *args)


def test_the_private_cast_copies_and_has_a_gradient():
    x = torch.randn(5).npu().requires_grad_()
    y = torch_npu._npu_dtype_cast(x, torch.float16)
    y.sum().backward()
    assert torch.equal(y.detach().cpu(), x.detach().cpu().half())
    assert torch.equal(x.grad.cpu(), torch.ones(5))
    assert torch_npu._npu_dtype_cast(x, torch.float32).data_ptr() != x.data_ptr()
