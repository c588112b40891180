import itertools

import pytest
import torch
import torch.nn.functional as F

import torch_npu
from operators.quantized import assert_close, randn


def reference(x, weight, offset, bias, stride, padding, dilation, groups, sets, modulated):
    """Each sample is a sum over all pixels, weighed by a tent around its place."""
    window, (rows, columns) = weight.shape[2:], offset.shape[2:]
    parts = offset.unflatten(1, (2 + modulated, sets, *window))
    samples = x.new_zeros(*x.shape[:2], rows * window[0], columns * window[1])
    for i, j in itertools.product(*map(range, window)):
        top = torch.arange(rows)[:, None] * stride[2] - padding[0] + i * dilation[2]
        left = torch.arange(columns) * stride[3] - padding[2] + j * dilation[3]
        tents = [
            (1 - (place[..., None] - torch.arange(size)).abs()).relu()
            for place, size in [
                (top + parts[:, 1, :, i, j], x.shape[2]),
                (left + parts[:, 0, :, i, j], x.shape[3]),
            ]
        ]
        found = torch.einsum("nghwy,nghwx,ngcyx->ngchw", *tents, x.unflatten(1, (sets, -1)))
        found = found * parts[:, 2, :, None, i, j] if modulated else found
        samples[..., i :: window[0], j :: window[1]] = found.flatten(1, 2)
    return F.conv2d(samples, weight, bias, stride=window, groups=groups), samples


@pytest.mark.parametrize(
    ("positions", "options"),
    [
        ((5, 5), ([1, 1, 1, 1], [0, 0, 0, 0], [1, 1, 1, 1], 1, 1, True)),
        ((4, 6), ([1, 1, 2, 1], [1, 2, 0, 2], [1, 1, 1, 2], 2, 4, True)),
        ((3, 3), ([1, 1, 1, 2], [0, 0, 1, 0], [1, 1, 2, 1], 1, 2, False)),
    ],
)
def test_values_and_gradients(positions, options):
    groups, sets, modulated = options[3:]
    offset = 2 * randn(2, (2 + modulated) * sets * 6, *positions)
    inputs = randn(2, 4, 7, 6), randn(6, 4 // groups, 3, 2), offset, randn(6)
    ours = [x.npu().requires_grad_() for x in inputs]
    exact = [x.double().requires_grad_() for x in inputs]
    actual = torch_npu.npu_deformable_conv2d(*ours, [3, 2], *options)
    wanted = reference(*exact, *options)
    grad = randn(*wanted[0].shape)
    grads = torch_npu.npu_deformable_conv2dbk(
        ours[0], grad.npu(), actual[1], *ours[1:3], [3, 2], *options
    )
    actual += *grads, *torch.autograd.grad(actual[0], ours, grad.npu())
    wanted += torch.autograd.grad(wanted[0], exact, grad.double()) * 2
    for result, right in zip(actual, wanted, strict=True):
        # A GPU may convolve in TF32.
        assert_close(result.detach().cpu(), right.detach(), torch.float32, 1000)


def test_offsets_far_away_give_zeros_and_half_becomes_float32():
    offset = torch.tensor([0, 6e4, -6e4, torch.nan]).expand(1, 2, 1, 4).half()
    inputs = torch.ones(1, 1, 1, 4).half(), torch.ones(1, 1, 1, 1).half(), offset
    y, _ = torch_npu.npu_deformable_conv2d(
        *(x.npu() for x in inputs), None, [1, 1], [1] * 4, [0] * 4, modulated=False
    )
    torch.testing.assert_close(
        y.cpu().flatten(), torch.tensor([1, 0, 0, torch.nan]), equal_nan=True
    )
