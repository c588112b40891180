"""DLPack for npu tensors, whose device type there is kDLExtDev. Nothing is copied."""

import functools
from typing import Any

import torch
from torch.utils.dlpack import DLDeviceType, from_dlpack, to_dlpack

from torch_npu._patches import Patch

__all__ = ["from_dlpack", "to_dlpack"]


def _install() -> None:
    stock_device, stock_export = torch.Tensor.__dlpack_device__, torch.Tensor.__dlpack__

    @functools.wraps(stock_device)
    def device(self: torch.Tensor) -> Any:
        if self.device.type == "npu":
            return DLDeviceType.kDLExtDev, self.device.index
        return stock_device(self)

    @functools.wraps(stock_export)
    def export(self: torch.Tensor, **options: Any) -> Any:
        capsule = stock_export(self, **options)
        stream = options.get("stream")
        if self.device.type == "npu" and stream not in (None, -1):
            npu: Any = torch.get_device_module("npu")
            npu.ExternalStream(stream).wait_stream(npu.current_stream(self.device))
        return capsule

    Patch("PyTorch's DLPack methods do not know a renamed backend, nor its streams.").set(
        torch.Tensor, __dlpack_device__=device, __dlpack__=export
    )
