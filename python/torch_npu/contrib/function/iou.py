"""Overlaps of boxes. The operators that these call warn that they are deprecated."""

import torch
from torch import Tensor

from torch_npu.contrib._shared import as_floats


def npu_iou(
    boxes1: Tensor,
    boxes2: Tensor,
    mode: str = "ptiou",
    is_normalized: bool = False,
    normalized_scale: float = 100.0,
) -> Tensor:
    """`[n, m]` for corners `[n, 4]` and `[m, 4]`. The two modes give the same values."""
    if mode not in ("iou", "ptiou"):
        raise ValueError(f"mode must be 'iou' or 'ptiou', got {mode!r}")
    scale = normalized_scale if is_normalized else 1
    overlaps: Tensor = torch.ops.npu.npu_iou(as_floats(boxes2) * scale, as_floats(boxes1) * scale)
    return overlaps


npu_ptiou = npu_iou


def npu_giou(boxes1: Tensor, boxes2: Tensor, is_permuted: bool = True) -> Tensor:
    """`[n, 1]` for pairs of centres and sizes: `[n, 4]`, or without `is_permuted` `[4, n]`."""
    boxes = (as_floats(one.T if is_permuted else one) for one in (boxes1, boxes2))
    overlaps: Tensor = torch.ops.npu.npu_giou(*boxes, trans=True)
    return overlaps


def npu_diou(
    boxes1: Tensor, boxes2: Tensor, trans: bool = True, is_cross: bool = False, mode: int = 0
) -> Tensor:
    overlaps: Tensor = torch.ops.npu.npu_diou(boxes1, boxes2, trans, is_cross, mode)
    return overlaps


def npu_ciou(
    boxes1: Tensor, boxes2: Tensor, trans: bool = True, is_cross: bool = False, mode: int = 0
) -> Tensor:
    overlaps: Tensor = torch.ops.npu.npu_ciou(boxes1, boxes2, trans, is_cross, mode)
    return overlaps
