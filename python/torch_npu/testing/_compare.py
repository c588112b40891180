"""The comparisons behind TestCase. A result of None means equal; a string says how they differ."""

import dataclasses
import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

_NUMERIC = (torch.Tensor, np.ndarray, np.number, np.bool_, numbers.Number)


def _on_cpu(value: Any) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value.detach().cpu()
    return torch.from_numpy(np.array(value))


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def _first(differences: Iterable[str | None]) -> str | None:
    return next((difference for difference in differences if difference is not None), None)


def statistically(x: Any, y: Any, prec: float, prec16: float, cast: bool) -> str | None:
    if isinstance(x, Sequence) and isinstance(y, Sequence):
        if len(x) != len(y):
            return f"lengths differ: {len(x)} and {len(y)}"
        return _first(statistically(a, b, prec, prec16, cast) for a, b in zip(x, y, strict=True))

    x, y = _on_cpu(x), _on_cpu(y)
    if cast:
        x = x.to(y.dtype)
    if x.shape != y.shape:
        return f"shapes differ: {tuple(x.shape)} and {tuple(y.shape)}"
    if x.dtype != y.dtype:
        return f"dtypes differ: {x.dtype} and {y.dtype}"
    if x.is_complex():
        return "complex values cannot be compared"
    return None if torch.equal(x, y) else _count_misses(x, y, prec, prec16)


def _pieces(x: torch.Tensor, y: torch.Tensor) -> Iterable[tuple[torch.Tensor, torch.Tensor]]:
    """The wide copies of a whole tensor would take several times its memory."""
    return zip(*(tensor.reshape(-1).split(1 << 16) for tensor in (x, y)), strict=True)


def _count_misses(x: torch.Tensor, y: torch.Tensor, prec: float, prec16: float) -> str | None:
    tolerance, tiny = (prec16, 6e-8) if x.dtype == torch.float16 else (prec, 1e-9)
    absolute_misses, relative_misses, largest, close = 0, 0, 0.0, True
    for piece in _pieces(x, y):
        a, b = map(_widened, piece)
        if not torch.equal(a.isnan(), b.isnan()):
            return "NaNs are in different places"
        distance = (a - b).abs_().nan_to_num_(0, math.inf)
        relative = distance / torch.maximum(a.abs(), b.abs()).add_(tiny)
        absolute_misses += int((distance > tolerance).count_nonzero())
        relative_misses += int(((distance > 0) & ~(relative <= tolerance)).count_nonzero())
        largest = max(largest, distance.max().item())
        if x.dtype == torch.bfloat16:
            close &= torch.allclose(a, b, rtol=prec16, atol=prec16, equal_nan=True)
    if x.dtype == torch.bool:
        close = False
    elif x.dtype != torch.bfloat16:
        close = min(absolute_misses, relative_misses) <= tolerance * x.numel()
    return None if close else f"values differ by up to {largest:.3g}"


@dataclasses.dataclass
class Absolute:
    tolerance: float
    allow_inf: bool
    exact_dtype: bool

    def of(self, x: Any, y: Any) -> str | None:
        if isinstance(x, _NUMERIC) and isinstance(y, _NUMERIC):
            return self._of_numeric(x, y)
        if isinstance(x, Mapping) and isinstance(y, Mapping):
            if x.keys() != y.keys():
                return f"keys differ: {list(x)} and {list(y)}"
            return _first(self.of(x[key], y[key]) for key in x)
        if _is_sequence(x) and _is_sequence(y):
            x, y = list(x), list(y)
            if len(x) != len(y):
                return f"lengths differ: {len(x)} and {len(y)}"
            return _first(map(self.of, x, y))
        return None if x == y else f"{x!r} != {y!r}"

    def _of_numeric(self, x: Any, y: Any) -> str | None:
        both_tensors = isinstance(x, torch.Tensor) and isinstance(y, torch.Tensor)
        if isinstance(x, int) and isinstance(y, int):
            return None if abs(x - y) <= self.tolerance else f"{x} != {y}"
        x, y = _plain(_on_cpu(x)), _plain(_on_cpu(y))
        if both_tensors and self.exact_dtype and x.dtype != y.dtype:
            return f"dtypes differ: {x.dtype} and {y.dtype}"
        if x.shape != y.shape and (both_tensors or x.numel() != 1 or y.numel() != 1):
            return f"shapes differ: {tuple(x.shape)} and {tuple(y.shape)}"
        if both_tensors and x.dtype not in (torch.float16, torch.bfloat16):
            y = y.to(x.dtype)
        return _first(self._of_values(*piece) for piece in _pieces(x, y))

    def _of_values(self, x: torch.Tensor, y: torch.Tensor) -> str | None:
        if x.dtype == y.dtype == torch.float32 and torch.equal(x, y) and x.sum().isfinite():
            return None
        x, y = _widened(x), _widened(y)
        if not torch.equal(x.isnan(), y.isnan()):
            return "NaNs are in different places"
        if not self.allow_inf and bool((x.isinf() | y.isinf()).any()):
            return "there are infinities, which need allow_inf=True"
        distance = (x - y).abs().masked_fill((x == y) | x.isnan(), 0)
        if bool((distance <= self.tolerance).all()):
            return None
        return f"values differ by {distance.max().item():.3g}, above {self.tolerance}"


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.dequantize() if tensor.is_quantized else tensor.to_dense()


def _is_sequence(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | set | frozenset)


def differ(x: Any, y: Any, at_least: float) -> bool:
    if not (isinstance(x, _NUMERIC) and isinstance(y, _NUMERIC)):
        return bool(x != y)
    x, y = _widened(_on_cpu(x)), _widened(_on_cpu(y))
    if x.shape != y.shape or not torch.equal(x.isnan(), y.isnan()):
        return True
    return bool((((x - y).abs() >= at_least) & (x != y)).any())
