"""Activations that PyTorch now has itself."""

from torch import nn

from torch_npu.contrib._shared import warn_deprecated


class Mish(nn.Mish):
    def __init__(self) -> None:
        warn_deprecated("Mish", "torch.nn.Mish")
        super().__init__()


class SiLU(nn.SiLU):
    def __init__(self) -> None:
        warn_deprecated("SiLU", "torch.nn.SiLU")
        super().__init__()


Swish = SiLU
