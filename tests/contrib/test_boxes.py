import pytest
import torch

import torch_npu
from detection.geometry import assert_near, corners, detections, iou, ps_roi_pool, roi_align
from torch_npu import contrib
from torch_npu.contrib import function, module

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("overlap", [function.npu_iou, function.npu_ptiou])
def test_iou_has_a_row_for_each_of_the_first_boxes(overlap):
    first, second = (corners(3) * 10).long(), (corners(5) * 10).long()
    expected = [[iou(a, b) for b in second.tolist()] for a in first.tolist()]
    assert_near(overlap(first.npu(), second.npu()), expected, 2e-3)
    assert_near(overlap(first.npu() / 512, second.npu() / 512, "iou", True, 512), expected, 2e-3)


def test_similarities_take_centres_and_sizes():
    box, truth = torch.tensor([[[0, 0, 2, 2.0]], [[1, 1, 2, 2]]]).npu()
    assert_near(function.npu_giou(box, truth), [[1 / 7 - 2 / 9]])
    for similarity in (function.npu_diou, function.npu_ciou):
        assert_near(similarity(box.T, truth.T), [[1 / 7 - 2 / 18]])


def test_coders():
    anchor, truth = torch.tensor([[[0, 0, 9, 9]], [[5, 0, 14, 19]]]).npu()
    scaling = {"means": [0, 0.5, 0, 0], "stds": [0.5, 1, 1, 1]}
    deltas = function.npu_bbox_coder_encode_xyxy2xywh(
        anchor / 64, truth / 64, **scaling, is_normalized=True, normalized_scale=64
    )
    assert_near(deltas, [[1, 0, 0, 0.6931]], 1e-3)
    assert_near(
        function.npu_bbox_coder_decode_xywh2xyxy(anchor, deltas, **scaling), truth.cpu(), 5e-3
    )
    targets = function.npu_bbox_coder_encode_yolo(anchor, truth, torch.tensor([20]).npu())
    assert_near(targets, [[0.75, 0.75, 0, 0.7472]])
    flags = function.npu_single_level_responsible_flags((2, 2), truth, (8, 16), 2)
    assert flags.tolist() == [0, 0, 1, 1, 0, 0, 0, 0]


def test_multiclass_nms_leaves_out_the_background():
    boxes, scores, factors = corners(2, 20, 3), torch.rand(2, 20, 4), torch.rand(2, 20)
    found, labels = function.npu_batched_multiclass_nms(
        boxes.npu(), scores.npu(), 0.3, 0.2, 30, factors.npu()
    )
    weighted = scores[..., :3] * factors[..., None]
    expected = [detections(boxes[i], weighted[i], 0.3, 0.2, 30, 30)[0] for i in (0, 1)]
    assert_near(torch.cat([found, labels[..., None]], 2), expected)
    found, labels = contrib.npu_multiclass_nms(boxes[0, :, 0].npu(), scores[0].npu(), max_num=4)
    expected, _ = detections(boxes[0, :, :1], scores[0, :, :3], 0.05, 0.45, 4, 4)
    assert_near(torch.cat([found, labels[:, None]], 1), expected)


@pytest.mark.parametrize("aligned", [False, True])
def test_roi_align_has_a_gradient(aligned):
    x, rois = torch.randn(1, 2, 8, 8), torch.cat([torch.zeros(4, 1), corners(4)], 1)
    ours, exact = x.npu().requires_grad_(), x.double().requires_grad_()
    y = module.ROIAlign((2, 3), 0.25, 2, aligned)(ours, rois.npu())
    expected = roi_align(exact, rois, 0.25, (2, 3), 2, 2 * aligned)
    for result in (y, expected):
        result.square().sum().backward()
    assert_near(y, expected)
    assert_near(ours.grad, exact.grad)


def test_ps_roi_pool():
    x, rois = torch.randn(1, 12, 8, 8), torch.cat([torch.zeros(1, 1, 4), corners(1, 4).mT], 1)
    y = torch_npu.contrib.PSROIPool(2, 2, 0.25, 2, 3)(x.npu(), rois.npu())
    assert_near(y, ps_roi_pool(x.double(), rois, 0.25, 2))
    with pytest.raises(ValueError, match="must be equal"):
        module.PSROIPool(2, 3, 0.25, 2, 3)
