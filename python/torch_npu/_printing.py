"""How npu tensors print."""

from typing import Any

import torch

from torch_npu._formats import Format, get_npu_format
from torch_npu._patches import Patch


def install() -> None:
    printing: Any = torch._tensor_str
    formatter, to_text = printing._Formatter, printing._str

    def format_on_cpu(tensor: torch.Tensor) -> object:
        return formatter(tensor.cpu() if tensor.device.type == "npu" else tensor)

    def text_by_format(tensor: torch.Tensor, **options: object) -> str:
        plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and torch._C._has_storage(tensor)
        if plain and tensor.device.type == "npu" and get_npu_format(tensor) != Format.ND:
            tensor = tensor.detach().cpu().requires_grad_(tensor.requires_grad)
        return str(to_text(tensor, **options))

    Patch(
        "Choosing a number format casts to float64, which would trip the chip rule at every print. "
        "And on Ascend, a tensor in any format but ND prints as its CPU copy."
    ).set(printing, _Formatter=format_on_cpu, _str=text_by_format)
