"""Non-maximum suppression with results of a fixed size."""

import torch
from torch import Tensor

from torch_npu.contrib._shared import as_floats


def npu_batched_multiclass_nms(
    multi_bboxes: Tensor,
    multi_scores: Tensor,
    score_thr: float = 0.05,
    nms_thr: float = 0.45,
    max_num: int = 50,
    score_factors: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The best boxes with their scores, `[b, max_num, 5]`, and their labels, padded with zeros.

    Boxes are `[b, n, 4]` or `[b, n, classes, 4]`. The last column of the scores is the background.
    """
    scores = multi_scores[..., :-1]
    if score_factors is not None:
        scores = scores * score_factors.unsqueeze(-1)
    candidates = as_floats(multi_bboxes).flatten(2).unflatten(2, (-1, 4))
    boxes, best, labels, _ = torch.ops.npu.npu_batch_nms(
        candidates, as_floats(scores), score_thr, nms_thr, max_num, max_num
    )
    return torch.cat([boxes, best.unsqueeze(2)], 2), labels


def npu_multiclass_nms(
    multi_bboxes: Tensor,
    multi_scores: Tensor,
    score_thr: float = 0.05,
    nms_thr: float = 0.45,
    max_num: int = 50,
    score_factors: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`npu_batched_multiclass_nms` for one image."""
    boxes, labels = npu_batched_multiclass_nms(
        multi_bboxes[None], multi_scores[None], score_thr, nms_thr, max_num, score_factors
    )
    return boxes[0], labels[0]
