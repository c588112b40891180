"""DLPack for npu tensors, whose device type there is kDLExtDev. Nothing is copied."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import dlpack
from torch.utils.dlpack import DLDeviceType, from_dlpack

from torch_npu._patches import Patch

__all__ = ["from_dlpack", "to_dlpack"]


def _checked(export: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(export)
    def checked(data: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(data, torch.Tensor) and data.device.type == "npu":
            if data.is_neg() or data.is_conj():
                raise BufferError(
                    "DLPack cannot export a lazily negated or conjugated tensor. Call "
                    "resolve_neg() and resolve_conj() first"
                )
            if data.numel() > 0 and data.data_ptr() == 0:
                raise BufferError(
                    f"DLPack cannot export a {type(data).__name__} that has no memory of its own. "
                    "Export a plain copy of its values"
                )
        return export(data, *args, **kwargs)

    return checked


to_dlpack = _checked(dlpack.to_dlpack)


def _install() -> None:
    patch = Patch("PyTorch exports a lazy view's bytes as they are, and a wrapper's null address.")
    patch.set(torch._C, _to_dlpack=to_dlpack)
    patch.set(torch._C, _to_dlpack_versioned=_checked(torch._C._to_dlpack_versioned))
    for module in (torch, dlpack):
        patch.set(module, to_dlpack=to_dlpack)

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
