"""R-FCN's pooling."""

import torch
from torch import Tensor, nn


class PSROIPool(nn.Module):
    """`npu_ps_roi_pooling`."""

    def __init__(
        self,
        pooled_height: int = 7,
        pooled_width: int = 7,
        spatial_scale: float = 1 / 16,
        group_size: int = 7,
        output_dim: int = 22,
    ) -> None:
        super().__init__()
        if not pooled_height == pooled_width == group_size:
            raise ValueError(
                "pooled_height, pooled_width and group_size must be equal, got "
                f"{pooled_height}, {pooled_width} and {group_size}"
            )
        self.spatial_scale, self.group_size, self.output_dim = spatial_scale, group_size, output_dim

    def forward(self, features: Tensor, rois: Tensor) -> Tensor:
        pooled: Tensor = torch.ops.npu.npu_ps_roi_pooling(
            features, rois, self.spatial_scale, self.group_size, self.output_dim
        )
        return pooled
