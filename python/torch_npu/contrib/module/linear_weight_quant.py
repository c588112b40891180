"""A linear layer with a quantised weight."""

import torch
from torch import Tensor, nn

from torch_npu.contrib._shared import loaded_later


def _by_columns(values: Tensor | nn.Module | None) -> Tensor | None:
    if not isinstance(values, Tensor):
        return None
    return values.mT if values.dim() == 2 else values


class LinearWeightQuant(nn.Module):
    """`npu_weight_quant_batchmatmul`, with `out_features` first in the weight and its scales."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        antiquant_offset: bool = False,
        quant_scale: bool = False,
        quant_offset: bool = False,
        antiquant_group_size: int = 0,
        inner_precise: int = 0,
        weight_dtype: int | torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self.antiquant_group_size, self.inner_precise = antiquant_group_size, inner_precise
        self.weight_dtype = weight_dtype
        self.weight = loaded_later(out_features, in_features, dtype=torch.int8, device=device)
        groups = [-(-in_features // antiquant_group_size)] if antiquant_group_size else []
        for name, present, more_axes, kind in (
            ("antiquant_scale", True, groups, dtype),
            ("antiquant_offset", antiquant_offset, groups, dtype),
            ("quant_scale", quant_scale, [], torch.float32),
            ("quant_offset", quant_offset, [], torch.float32),
            ("bias", bias, [], torch.float32 if dtype == torch.bfloat16 else dtype),
        ):
            values = loaded_later(out_features, *more_axes, dtype=kind, device=device)
            self.register_parameter(name, values if present else None)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = torch.ops.npu.npu_weight_quant_batchmatmul(
            x,
            *map(_by_columns, (self.weight, self.antiquant_scale, self.antiquant_offset)),
            self.quant_scale,
            self.quant_offset,
            self.bias,
            self.antiquant_group_size,
            self.inner_precise,
            self.weight_dtype,
        )
        return y
