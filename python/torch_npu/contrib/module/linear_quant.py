"""A linear layer of integers."""

import torch
from torch import Tensor, nn

from torch_npu.contrib._shared import loaded_later


class LinearQuant(nn.Module):
    """`npu_quant_matmul` with a weight `[out_features, in_features]`."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        bias: bool = True,
        offset: bool = False,
        pertoken_scale: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        output_dtype: torch.dtype | None = None,
    ) -> None:
        """Ascend does not use `dtype` either."""
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self.output_dtype = output_dtype
        self.weight = loaded_later(out_features, in_features, dtype=torch.int8, device=device)
        for name, present, kind in (
            ("scale", True, torch.float32),
            ("offset", offset, torch.float32),
            ("pertoken_scale", pertoken_scale, torch.float32),
            ("bias", bias, torch.int32),
        ):
            values = loaded_later(out_features, dtype=kind, device=device) if present else None
            self.register_parameter(name, values)

    def forward(self, linear_quant_input: Tensor) -> Tensor:
        y: Tensor = torch.ops.npu.npu_quant_matmul(
            linear_quant_input,
            self.weight.mT,
            self.scale,
            offset=self.offset,
            pertoken_scale=self.pertoken_scale,
            bias=self.bias,
            output_dtype=self.output_dtype,
        )
        return y
