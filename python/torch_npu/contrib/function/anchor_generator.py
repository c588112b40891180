"""YOLO's responsible anchors."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_npu.contrib._shared import as_floats


def npu_single_level_responsible_flags(
    featmap_size: Sequence[int], gt_bboxes: Tensor, stride: Sequence[int], num_base_anchors: int
) -> Tensor:
    """1 for each anchor whose cell holds the centre of a box."""
    flags: Tensor = torch.ops.npu.npu_anchor_response_flags(
        as_floats(gt_bboxes), featmap_size, stride, num_base_anchors
    )
    return flags
