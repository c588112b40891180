"""Storage formats."""

import torch

from torch_npu.npu._format import Format


def get_npu_format(tensor: torch.Tensor) -> Format:
    """The format of the tensor's storage, which its views share."""
    return Format(torch.ops.npu.get_npu_format(tensor))
