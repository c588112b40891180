"""How arrays hold each type. Floats below 32 bits are float32 numbers, rounded to their format."""

from typing import Any

import numpy as np
import torch

from torch_npu._triton.program import Type

Array = Any  # A numpy.ndarray, most of whose operators are typed as giving Any.

_NARROW = {
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp8e4nv": torch.float8_e4m3fn,
    "fp8e5": torch.float8_e5m2,
    "fp8e4b8": torch.float8_e4m3fnuz,
    "fp8e5b16": torch.float8_e5m2fnuz,
}
_WIDE = {"int1": np.bool_, "fp32": np.float32, "fp64": np.float64}
_SIGNED = {size: np.dtype(f"i{size}") for size in (1, 2, 4, 8)}
_UNSIGNED = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}
INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def is_narrow(type_: Type) -> bool:
    return type_.element in _NARROW


def dtype_of(type_: Type) -> Any:
    return np.float32 if is_narrow(type_) else _WIDE.get(type_.element, bits_of(type_))


def bits_of(type_: Type) -> Any:
    """The integer dtype that stands for the type in memory."""
    return _SIGNED[type_.itemsize]


def unsigned(x: Array) -> Array:
    return x if x.dtype.kind == "b" else x.view(_UNSIGNED[x.itemsize])


def as_tensor(x: Array) -> torch.Tensor:
    flags = x.flags
    return torch.from_numpy(x if flags.c_contiguous and flags.writeable else x.copy())


def _narrowed(x: Array, type_: Type) -> torch.Tensor:
    dtype, tensor = _NARROW[type_.element], as_tensor(x)
    if type_.itemsize == 1:  # Conversions to float8 saturate.
        tensor = tensor.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    return tensor.to(dtype)


def rounded(x: Array, type_: Type) -> Array:
    """The nearest numbers of a floating-point type."""
    if is_narrow(type_):
        return _narrowed(x, type_).float().numpy()
    return x.astype(dtype_of(type_), copy=False)


def rounded_towards_zero(x: Array, type_: Type) -> Array:
    nearest = rounded(x, type_)
    return decoded(encoded(nearest, type_) - (np.abs(nearest) > np.abs(x)), type_)


def encoded(x: Array, type_: Type) -> Array:
    """The bits of numbers that the type has."""
    if is_narrow(type_):
        narrow = as_tensor(x).to(_NARROW[type_.element])
        return narrow.view(INTEGERS[type_.itemsize]).numpy()
    return x.view(bits_of(type_))


def decoded(bits: Array, type_: Type) -> Array:
    if is_narrow(type_):
        return as_tensor(bits).view(_NARROW[type_.element]).float().numpy()
    return bits != 0 if type_.element == "int1" else bits.view(dtype_of(type_))


def spread(x: Array, shape: tuple[int, ...], programs: int = 0) -> Array:
    """An array may have size 1 on an axis along which it is constant. This one has not."""
    full = (programs or len(x), *shape)
    return x if x.shape == full else np.broadcast_to(x, full)
