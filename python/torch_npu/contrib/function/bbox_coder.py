"""Boxes `[n, 4]` as offsets from anchors, and back."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_npu.contrib._shared import as_floats


def _coefficients(means: Sequence[float] | None, stds: Sequence[float] | None) -> list[float]:
    means, stds = [0.0] * 4 if means is None else means, [1.0] * 4 if stds is None else stds
    if len(means) != 4 or len(stds) != 4:
        raise ValueError(f"means and stds must have 4 values each, got {means} and {stds}")
    return [*means, *stds]


def npu_bbox_coder_encode_yolo(bboxes: Tensor, gt_bboxes: Tensor, stride: Tensor) -> Tensor:
    deltas: Tensor = torch.ops.npu.npu_yolo_boxes_encode(
        as_floats(bboxes), as_floats(gt_bboxes), stride.int()
    )
    return deltas


def npu_bbox_coder_encode_xyxy2xywh(
    bboxes: Tensor,
    gt_bboxes: Tensor,
    means: Sequence[float] | None = None,
    stds: Sequence[float] | None = None,
    is_normalized: bool = False,
    normalized_scale: float = 10000.0,
) -> Tensor:
    """A side is one pixel longer than its corners are apart, so normalised boxes are scaled up."""
    scale = normalized_scale if is_normalized else 1
    deltas: Tensor = torch.ops.npu.npu_bounding_box_encode(
        as_floats(bboxes) * scale, as_floats(gt_bboxes) * scale, *_coefficients(means, stds)
    )
    return deltas


def npu_bbox_coder_decode_xywh2xyxy(
    bboxes: Tensor,
    pred_bboxes: Tensor,
    means: Sequence[float] | None = None,
    stds: Sequence[float] | None = None,
    max_shape: Sequence[int] | None = None,
    wh_ratio_clip: float = 16 / 1000,
) -> Tensor:
    image = (9999, 9999) if max_shape is None else max_shape
    boxes: Tensor = torch.ops.npu.npu_bounding_box_decode(
        as_floats(bboxes), as_floats(pred_bboxes), *_coefficients(means, stds), image, wh_ratio_clip
    )
    return boxes
