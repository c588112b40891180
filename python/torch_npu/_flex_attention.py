"""Lets `torch.nn.attention.flex_attention` take npu tensors."""

from typing import Any

import torch
from torch import Tensor

from torch_npu._patches import Patch

_AUTOCAST = torch.DispatchKey.AutocastPrivateUse1  # type: ignore[attr-defined]


def install() -> None:
    from torch._higher_order_ops.flex_attention import flex_attention, flex_attention_backward
    from torch.nn.attention import flex_attention as module

    stock = module._validate_device

    def validate_device(query: Tensor, key: Tensor, value: Tensor) -> None:
        if query.device.type != "npu":
            stock(query, key, value)

    def autocast(query: Tensor, key: Tensor, value: Tensor, *rest: Any, **named: Any) -> Any:
        dtype = torch.get_autocast_dtype("npu")
        query, key, value = (
            one if one.dtype == torch.float64 else one.to(dtype) for one in (query, key, value)
        )
        with torch._C._ExcludeDispatchKeyGuard(torch.DispatchKeySet(_AUTOCAST)):
            return flex_attention(query, key, value, *rest, **named)

    Patch("flex_attention knows the devices by a fixed list.").set(
        module, _validate_device=validate_device
    )
    if not flex_attention.has_kernel_for_dispatch_key(_AUTOCAST):
        flex_attention.py_impl(_AUTOCAST)(autocast)
        flex_attention_backward.fallthrough(_AUTOCAST)
