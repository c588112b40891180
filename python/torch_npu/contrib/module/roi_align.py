"""Mask R-CNN's pooling."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from torch_npu.contrib._shared import pair


class _Align(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, rois: Tensor, layer: "ROIAlign") -> Any:
        (height, width), scale = layer.output_size, layer.spatial_scale
        sampling = layer.sampling_ratio, 3 if layer.aligned else 0
        ctx.save_for_backward(rois)
        ctx.options = features.shape, width, height, scale, *sampling
        return torch.ops.npu.npu_roi_align(features, rois, scale, height, width, *sampling)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        return torch.ops.npu.npu_roi_alignbk(grad, *ctx.saved_tensors, *ctx.options), None, None


class ROIAlign(nn.Module):
    """`npu_roi_align`, with a gradient for the features."""

    def __init__(
        self,
        output_size: int | tuple[int, int],
        spatial_scale: float,
        sampling_ratio: int,
        aligned: bool = True,
    ) -> None:
        super().__init__()
        self.output_size, self.spatial_scale = pair(output_size), spatial_scale
        self.sampling_ratio, self.aligned = sampling_ratio, aligned

    def forward(self, input_tensor: Tensor, rois: Tensor) -> Tensor:
        pooled: Tensor = _Align.apply(input_tensor, rois, self)
        return pooled
