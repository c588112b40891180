"""PyTorch's global attention flags, under the names that `torch.npu` has for them."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

from torch_npu import _warnings

_P = ParamSpec("_P")
_R = TypeVar("_R")


def _with_warning(function: Callable[_P, _R]) -> Callable[_P, _R]:
    @functools.wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        _warnings.warn(f"{function.__name__} only touches PyTorch's flags, which Ascend ignores.")
        return function(*args, **kwargs)

    return call


enable_flash_sdp = _with_warning(torch.backends.cuda.enable_flash_sdp)
enable_math_sdp = _with_warning(torch.backends.cuda.enable_math_sdp)
enable_mem_efficient_sdp = _with_warning(torch.backends.cuda.enable_mem_efficient_sdp)
flash_sdp_enabled = _with_warning(torch.backends.cuda.flash_sdp_enabled)
math_sdp_enabled = _with_warning(torch.backends.cuda.math_sdp_enabled)
mem_efficient_sdp_enabled = _with_warning(torch.backends.cuda.mem_efficient_sdp_enabled)
sdp_kernel = _with_warning(torch.backends.cuda.sdp_kernel)
