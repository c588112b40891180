"""With TRITON_INTERPRET=1, `triton.jit` makes another kind of function than the generator knows."""

import sys
from typing import Any

import triton


def is_interpreted(function: Any) -> bool:
    module = sys.modules.get("triton.runtime.interpreter")
    return module is not None and type(function) is module.InterpretedFunction


def as_jit(function: Any) -> Any:
    """The JITFunction for such a function. Anything else stays as it is."""
    if not is_interpreted(function):
        return function
    if "_npu_jit" not in vars(function):
        function._npu_jit = triton.JITFunction(function.fn, **function.kwargs)
        function._npu_jit.pre_run_hooks = function.pre_run_hooks
    return function._npu_jit
