import numpy as np
import pytest
import torch

import torch_npu


@pytest.mark.parametrize("p", [0.0, 0.25, 1.0])
def test_the_mask_has_a_bit_for_each_value_that_is_kept(p):
    x = (torch.rand(100, 41) + 1).npu().requires_grad_()
    y, mask = torch_npu._npu_dropout(x, p)
    y.sum().backward()
    assert mask.dtype == torch.uint8 and mask.shape == (33 * 16,)
    bits = np.unpackbits(mask.cpu().numpy(), count=4100, bitorder="little")
    kept = torch.from_numpy(bits).view(100, 41).double()
    assert kept.mean().item() == pytest.approx(1 - p, abs=0.03)
    factors = kept / (1 - p) if p < 1 else kept
    torch.testing.assert_close(y.detach().cpu(), (x.detach().cpu() * factors).float())
    torch.testing.assert_close(x.grad.cpu(), factors.float())


@pytest.mark.parametrize(
    ("p", "train", "share"), [(0.25, True, 0.75), (1, True, 0), (0.5, False, 1)]
)
def test_dropout_with_a_byte_mask(p, train, share):
    x = torch.ones(100, 41).npu().requires_grad_()
    y = torch_npu.dropout_with_byte_mask(x, p, train)
    y.sum().backward()
    assert y.ne(0).float().mean().item() == pytest.approx(share, abs=0.03)
    torch.testing.assert_close(y * share, y.ne(0).float())
    assert torch.equal(x.grad, y)
