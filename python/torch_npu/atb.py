"""The operators of the Ascend Transformer Boost library: those of `torch.ops.atb`."""

from typing import Any

from torch_npu import _activation

globals().update(_activation.operators(("atb",)))


def __getattr__(name: str) -> Any:
    raise _activation.missing_operator(__name__, name)
