"""Checks a matrix product against the sums of its rows."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from torch_npu._patches import Patch
from torch_npu.utils._error_code import ErrCode, pta_error

_ROUNDING = 2.0**-8  # Of bfloat16.


def _check_arguments(**tensors: torch.Tensor) -> None:
    for name, tensor in tensors.items():
        if not (isinstance(tensor, torch.Tensor) and tensor.device.type == "npu"):
            seen = f"one on {tensor.device}" if isinstance(tensor, torch.Tensor) else repr(tensor)
            raise TypeError(
                f"matmul_checksum: {name} must be an npu tensor, got {seen}"
                + pta_error(ErrCode.PARAM)
            )
    a, b, c = (tensor.shape for tensor in tensors.values())
    fits = len(a) >= 2 and len(b) >= 2 and a[-1] == b[-2]
    if not (fits and c == (*torch.broadcast_shapes(a[:-2], b[:-2]), a[-2], b[-1])):
        raise ValueError(
            f"matmul_checksum: c must be the product of the matrices a and b, got a {list(a)}, "
            f"b {list(b)} and c {list(c)}" + pta_error(ErrCode.VALUE)
        )


def matmul_checksum(a: torch.Tensor, b: torch.Tensor, c: torch.Tensor) -> torch.Tensor:
    """Whether `c`, which should be `a @ b`, was corrupted, as a bool scalar on the device.

    If a row's sum is off by more than rounding explains, the product is computed again *into c*,
    and the answer is whether that changed it. The host waits for the device.
    """
    _check_arguments(a=a, b=b, c=c)
    if c.numel() == 0:
        return c.new_zeros((), dtype=torch.bool)
    with torch.no_grad(), torch.autocast("npu", enabled=False):
        columns = b.shape[-1]
        expected = (a.float() @ b.sum(-1, keepdim=True, dtype=torch.float32)).squeeze(-1)
        error = (c.sum(-1, dtype=torch.float32) - expected).abs()
        largest, mean = c.abs().amax(-1).float(), c.abs().mean(-1, dtype=torch.float32)
        peaked = (largest / mean > 5).all()
        tolerance = torch.where(peaked, largest * math.sqrt(columns), mean * columns) * _ROUNDING
        # A flipped exponent bit can also make an infinity or a NaN out of finite factors.
        suspect = (error - 5 * tolerance > 5e-20) | (expected.isfinite() & ~error.isfinite())
        if not suspect.any():
            return suspect.any()
        # Not a change that autograd must hear of: c gets the value that it should have had.
        c.data.copy_(a.to(c.dtype) @ b.to(c.dtype))
        again = c.abs().mean(-1, dtype=torch.float32)
        return ~torch.isclose(again, mean, rtol=0, atol=0, equal_nan=True).all()


class ChecksumPeriod:
    """Until end(), checks the bfloat16 products of `torch.matmul` and `Tensor.matmul`."""

    def __init__(self) -> None:
        self._failed = False
        self._patch = Patch("A function mode would see one thread, and slow every other call.")
        for owner in (torch, torch.Tensor):
            self._patch.set(owner, matmul=self._checked(owner.matmul))

    def end(self) -> bool:
        """Whether any product was wrong."""
        self._patch.undo()
        return self._failed

    def _checked(self, matmul: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
        @functools.wraps(matmul)
        def checked(*factors: torch.Tensor, **options: Any) -> torch.Tensor:
            product = matmul(*factors, **options)
            if (
                not torch.compiler.is_compiling()
                and type(product) is torch.Tensor
                and (product.dtype, product.device.type) == (torch.bfloat16, "npu")
                and [factor.dim() >= 2 for factor in factors] == [True, True]
                and not torch.npu.is_current_stream_capturing()  # type: ignore[attr-defined]
            ):
                self._failed |= bool(matmul_checksum(factors[0], factors[1], product))
            return product

        return checked
