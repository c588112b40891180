import pytest
import torch

import torch_npu
from detection.geometry import assert_near, corners, ps_roi_pool, roi_align

pytestmark = pytest.mark.filterwarnings("ignore")


def regions(count):
    """Some reach over each edge of a 7 by 9 image at half scale, and one is tiny."""
    boxes = corners(count) * 1.5 - 8
    boxes[0, 2:] = boxes[0, :2] + 0.25
    return torch.cat([torch.randint(2, (count, 1)), boxes], 1)


@pytest.mark.parametrize("samples", [0, 3])
@pytest.mark.parametrize("end_mode", [0, 1, 3])
def test_roi_align_and_its_gradient(end_mode, samples):
    x, rois, grad = torch.randn(2, 3, 7, 9), regions(12), torch.randn(12, 3, 2, 3)
    exact = x.double().requires_grad_()
    expected = roi_align(exact, rois, 0.5, (2, 3), samples, end_mode)
    assert_near(
        torch_npu.npu_roi_align(x.npu(), rois.npu(), 0.5, 2, 3, samples, end_mode), expected
    )
    dx = torch_npu.npu_roi_alignbk(grad.npu(), rois.npu(), x.shape, 3, 2, 0.5, samples, end_mode)
    assert_near(dx, *torch.autograd.grad(expected, exact, grad.double()))


def test_the_undefined_end_mode_is_refused():
    x, rois = torch.ones(2, 1, 7, 9).npu(), regions(2).npu()
    with pytest.raises(RuntimeError, match="roi_end_mode is not supported"):
        torch_npu.npu_roi_align(x, rois, 1.0, 7, 9, 0, 2)
    with pytest.raises(RuntimeError, match="roi_end_mode is not supported"):
        torch_npu.npu_roi_alignbk(x, rois, x.shape, 9, 7, 1.0, 0, 2)


def test_a_vast_region_costs_no_more_than_the_image():
    x, rois = torch.ones(1, 1, 4, 4).npu(), torch.tensor([[0, -1e8, -1e8, 1e8, 1e8]]).npu()
    y = torch_npu.npu_roi_align(x, rois, 1.0, 1, 1, 0, 0)
    assert y.item() * 4e16 == pytest.approx(25)
    dx = torch_npu.npu_roi_alignbk(y.fill_(4e16), rois, x.shape, 1, 1, 1.0, 0, 0)
    assert dx.sum().item() == pytest.approx(25)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ([2, 0, 0, 1, 1], "one of the 1 images, got 2"),
        ([-1, 0, 0, 1, 1], "one of the 1 images, got -1"),
        ([0, 0, torch.nan, 1, 1], "corners of region 0"),
        ([0, 0, 0, 1e30, 1], "corners of region 0"),
    ],
)
def test_a_stray_region_raises(row, message):
    x, rois = torch.ones(1, 1, 4, 4).npu(), torch.tensor([row]).float().npu()
    for call in (
        lambda: torch_npu.npu_roi_align(x, rois, 1.0, 4, 4, 0, 0),
        lambda: torch_npu.npu_roi_alignbk(x, rois, x.shape, 4, 4, 1.0, 0),
        lambda: torch_npu.npu_ps_roi_pooling(x, rois[..., None], 1.0, 1, 1),
        lambda: torch_npu.npu_ps_roi_pooling_backward(
            x[..., :1, :1], rois[..., None], 1.0, 1, 1, [4, 4]
        ),
    ):
        with pytest.raises(RuntimeError, match=message):
            call()
            torch.npu.synchronize()


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 2e-3)])
def test_position_sensitive_pooling_and_its_gradient(dtype, tolerance):
    x, rois = torch.randn(2, 18, 7, 9).to(dtype), regions(10).view(2, 5, 5).mT.to(dtype)
    ours, exact = x.npu().requires_grad_(), x.double().requires_grad_()
    y = torch_npu.npu_ps_roi_pooling(ours, rois.npu(), 0.5, 3, 2)
    expected, grad = ps_roi_pool(exact, rois, 0.5, 3), torch.randn(y.shape).to(dtype)
    assert_near(y, expected, tolerance)
    y.backward(grad.npu())
    assert_near(ours.grad, *torch.autograd.grad(expected, exact, grad.double()), tolerance)
