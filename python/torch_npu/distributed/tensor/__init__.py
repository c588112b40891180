"""Lets torch_npu's operators take DTensors. Importing PyTorch's DTensor imports this too."""

from torch_npu.distributed.tensor import _schemes, experimental

__all__ = ["_schemes", "experimental"]
