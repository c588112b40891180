"""The former name of `LinearQuant`."""

from typing import Any

import torch

from torch_npu.contrib._shared import warn_deprecated
from torch_npu.contrib.module.linear_quant import LinearQuant


class LinearA8W8Quant(LinearQuant):
    def __init__(self, in_features: int, out_features: int, **options: Any) -> None:
        warn_deprecated("LinearA8W8Quant", "LinearQuant")
        super().__init__(in_features, out_features, **options)
        if self.output_dtype == torch.int32:
            raise ValueError("only LinearQuant takes the output_dtype torch.int32")
