"""A convolution of integers."""

import torch
from torch import Tensor, nn

from torch_npu.contrib._shared import loaded_later, pair


class QuantConv2d(nn.Module):
    """`npu_quant_conv2d`. Its padding holds `offset_x`."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | tuple[int, int],
        output_dtype: int | torch.dtype,
        stride: int | tuple[int, int] = 1,
        padding: int | tuple[int, int] = 0,
        dilation: int | tuple[int, int] = 1,
        groups: int = 1,
        bias: bool = True,
        offset: bool = False,
        offset_x: int = 0,
        round_mode: str = "rint",
        input_dtype: int | torch.dtype | None = None,
        weight_dtype: int | torch.dtype | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        """Ascend does not use `dtype` either."""
        super().__init__()
        if offset:
            raise ValueError("offset is reserved, and must be False")
        self.stride, self.padding, self.dilation = pair(stride), pair(padding), pair(dilation)
        self.groups, self.offset_x, self.round_mode = groups, offset_x, round_mode
        self.output_dtype, self.input_dtype, self.weight_dtype = (
            output_dtype,
            input_dtype,
            weight_dtype,
        )
        shape = out_channels, in_channels // groups, *pair(kernel_size)
        self.weight = loaded_later(*shape, dtype=torch.int8, device=device)
        self.scale = loaded_later(out_channels, dtype=torch.float32, device=device)
        self.bias = loaded_later(out_channels, dtype=torch.int32, device=device) if bias else None

    def forward(self, quant_conv2d_input: Tensor) -> Tensor:
        scale: Tensor = self.scale
        if scale.dtype == torch.float32:
            scale = torch.ops.npu.npu_trans_quant_param(scale)
        y: Tensor = torch.ops.npu.npu_quant_conv2d(
            quant_conv2d_input,
            self.weight,
            scale,
            self.stride,
            self.padding,
            self.dilation,
            self.groups,
            self.offset_x,
            self.round_mode,
            self.output_dtype,
            self.bias,
            input_dtype=self.input_dtype,
            weight_dtype=self.weight_dtype,
        )
        return y
