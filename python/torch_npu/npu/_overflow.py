"""Overflow checks. Where values saturate, only the device's status tells of an overflow."""

import math

import torch

from torch_npu import _C, _warnings
from torch_npu.npu._state import _lazy_init, _saturation_forced
from torch_npu.utils._error_code import ErrCode, pta_error


def is_support_inf_nan() -> bool:
    _lazy_init()
    return _C._chip().has_inf_nan and not _saturation_forced()


def npu_check_overflow(grad: torch.Tensor | float) -> bool:
    """Whether a number, or a tensor's float32 sum, is not finite.

    Where values saturate, it reads and clears the device's status instead.
    """
    if not _C._saturates():
        return not math.isfinite(grad.float().sum().item() if torch.is_tensor(grad) else grad)
    overflowed = get_npu_overflow_flag()
    clear_npu_overflow_flag()
    return overflowed


def get_npu_overflow_flag() -> bool:
    """Whether a result on the current device has saturated since the flag was cleared."""
    if not _C._saturates():
        raise RuntimeError(
            "get_npu_overflow_flag is Unsupported in inf/nan mode; use utils.npu_check_overflow"
            + pta_error(ErrCode.NOT_SUPPORT)
        )
    _lazy_init()
    return _C._has_overflowed()


def clear_npu_overflow_flag() -> None:
    """Warns once, and does nothing, unless values saturate."""
    if not _C._saturates():
        _warnings.warn_no_effect("clear_npu_overflow_flag")
        return
    _lazy_init()
    _C._clear_overflow()
