"""Makes a kernel's `Program` for one signature."""

import contextvars
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import triton.language as tl
from triton._C.libtriton import ir

from torch_npu._patches import Patch
from torch_npu._triton.front.builder import Builder
from torch_npu._triton.front.functions import first_line
from torch_npu._triton.front.generator import Generator
from torch_npu._triton.language import libdevice
from torch_npu._triton.program import Program, Value

_is_tracing = contextvars.ContextVar("is_tracing", default=False)


@dataclass(frozen=True)
class _Options:
    """What Triton's language asks of a back end."""

    debug: bool
    sanitize_overflow: bool = False
    supported_fp8_dtypes: tuple[str, ...] = ("fp8e5", "fp8e4nv", "fp8e4b8", "fp8e5b16")
    deprecated_fp8_dot_operand_dtypes: tuple[str, ...] = ()
    default_dot_input_precision: str = "ieee"
    allowed_dot_input_precisions: tuple[str, ...] = ("ieee", "hf32")
    max_num_imprecise_acc_default: int = 0
    backend_name: str = "npu"


def trace(function: Any, types: Sequence[Any], values: Sequence[Any], debug: bool) -> Program:
    """`types` has Triton's name for each argument's type. Only the constants' `values` count."""
    line = first_line(function)
    builder = Builder(line)
    builder.options = _Options(debug)
    builder.codegen_fns = {"min_dot_size": lambda *_: (1, 1, 1)}
    builder.module_map = {"triton.language.extra.libdevice": libdevice}
    program = Program(function.__name__, line, builder.block, [])

    def argument(name: str, path: tuple[int, ...], type_: Any, value: Any) -> Any:
        if isinstance(type_, tuple):
            parts = [
                argument(f"{name}[{index}]", (*path, index), *part)
                for index, part in enumerate(zip(type_, value, strict=True))
            ]
            return type(value)(*parts) if hasattr(value, "_fields") else parts
        if type_ == "constexpr":
            return value
        dtype = tl.str_to_ty(type_, None)
        if not isinstance(dtype, tl.dtype):
            raise TypeError(f"{function.__name__}: `{name}` cannot be a {type_} on npu")
        program.body.arguments.append(Value(dtype.to_ir(builder)))
        program.parameters.append((name, path))
        return tl.tensor(program.body.arguments[-1], dtype)

    arguments = {
        name: argument(name, (index,), types[index], values[index])
        for index, name in enumerate(function.arg_names)
    }
    token = _is_tracing.set(True)
    try:
        Generator(_context(), function, builder).run(arguments)
    finally:
        _is_tracing.reset(token)
    program.body.prune()
    return program


@functools.cache
def _context() -> Any:
    """Only because Triton's generator wants one. Nothing is built in it."""
    return ir.context()


def _allow_any_block_size() -> None:
    stock = tl.core.validate_block_shape

    def validate_block_shape(shape: Sequence[Any]) -> int:
        if not _is_tracing.get():
            return int(stock(shape))
        if not all(isinstance(size, int) and size > 0 for size in shape):
            raise TypeError(f"A block's sizes must be positive constexpr integers, got {shape}")
        numel, limit = math.prod(shape), tl.TRITON_MAX_TENSOR_NUMEL
        if numel > limit:
            raise ValueError(f"numel ({numel}) exceeds triton maximum tensor numel ({limit})")
        return int(numel)

    Patch("Triton's block type itself refuses a size that is no power of two.").set(
        tl.core, validate_block_shape=validate_block_shape
    )


_allow_any_block_size()
