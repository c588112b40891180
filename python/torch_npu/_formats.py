"""Storage formats."""

from typing import Any

import torch

from torch_npu.npu._format import Format


def get_npu_format(tensor: torch.Tensor) -> Format:
    """The format of the tensor's storage, which its views share."""
    return Format(torch.ops.npu.get_npu_format(tensor))


def npu_format_cast(*args: Any, **kwargs: Any) -> torch.Tensor:
    """The operator. As in upstream's manual, `customize_dtype` may also come third."""
    if len(args) == 3:
        return npu_format_cast(args[0], args[1], customize_dtype=args[2], **kwargs)
    cast: torch.Tensor = torch.ops.npu.npu_format_cast(*args, **kwargs)
    return cast
