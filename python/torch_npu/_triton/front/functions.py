"""The functions that `triton.jit` makes."""

import sys
from typing import Any

import triton

from torch_npu._triton.program import Line


def first_line(function: Any) -> Line:
    """That of its `def`."""
    skipped = next(i for i, text in enumerate(function.raw_src) if text.lstrip().startswith("def "))
    file = function.fn.__code__.co_filename
    return Line(file, function.starting_line_number + skipped, function.__name__)


def is_interpreted(function: Any) -> bool:
    """With TRITON_INTERPRET=1, they are of another class than the generator knows."""
    module = sys.modules.get("triton.runtime.interpreter")
    return module is not None and type(function) is module.InterpretedFunction


def as_jit(function: Any) -> Any:
    """The JITFunction for such a function. Anything else stays as it is."""
    if not is_interpreted(function):
        return function
    if "_npu_jit" not in vars(function):
        function._npu_jit = triton.JITFunction(function.fn, **function.kwargs)
        function._npu_jit.hash = str(id(function))  # Triton cannot hash the functions it calls.
        function._npu_jit.pre_run_hooks = function.pre_run_hooks
    return function._npu_jit
