"""Tensor methods. PyTorch generates `npu()` and `is_npu`, and knows `torch.npu.FloatTensor`."""

import functools
from typing import Any

import torch

from torch_npu._patches import Patch

__all__: list[str] = []


def _install() -> None:
    stock: Any = torch.Tensor.type

    @functools.wraps(stock)
    def type_(self: torch.Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
        if isinstance(dtype, str) and dtype.startswith("torch_npu.npu."):
            dtype = "torch" + dtype[len("torch_npu") :]
        return (
            stock(self, *args, **kwargs) if dtype is None else stock(self, dtype, *args, **kwargs)
        )

    Patch("Ascend's Tensor.type also takes the names that start with `torch_npu.npu.`.").set(
        torch.Tensor, type=type_
    )
