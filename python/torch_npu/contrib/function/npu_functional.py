"""Dropout under the name of a form that is faster on some chips."""

import torch
from torch import Tensor


def dropout_with_byte_mask(
    input1: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    return torch.nn.functional.dropout(input1, p, training, inplace)
