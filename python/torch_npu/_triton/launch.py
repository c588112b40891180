"""Takes `kernel[grid](...)` to the `Kernel` for its arguments."""

import functools
import operator
from typing import Any

from triton import knobs
from triton.backends.compiler import BaseBackend
from triton.runtime.jit import JITCallable, create_function_from_signature

from torch_npu import _C
from torch_npu._triton.kernel import Grid, Kernel

_ON_HOST = _C._engine_name() == "host"


class _Unaligned(BaseBackend):  # type: ignore[misc]
    """To the interpreter, it is all the same whether an argument is a multiple of 16."""

    @staticmethod
    def get_int_specialization(*_: Any, **__: Any) -> str:
        return ""

    get_tensor_specialization = get_int_specialization
    supports_native_tensor_specialization = False


class Launcher:
    """Belongs to one JITFunction."""

    def __init__(self, function: Any) -> None:
        self._function = function
        backend = _Unaligned if _ON_HOST else BaseBackend
        self._bind = create_function_from_signature(function.signature, function.params, backend)
        self._kernels: dict[Any, Kernel] = {}
        self._constants = [parameter.num for parameter in function.params if parameter.is_constexpr]

    def __call__(
        self, args: Any, kwargs: dict[str, Any], grid: Any, warmup: bool, device: int
    ) -> Kernel:
        """`device` is negative for the current one."""
        function = self._function
        for hook in function.pre_run_hooks:
            hook(*args, **kwargs)
        arguments, signature, settings = self._bind(*args, **kwargs)
        values = [*arguments.values()]
        if function.debug or knobs.runtime.debug:
            settings["debug"] = True
        interprets = knobs.runtime.interpret
        if device < 0:
            device = _C._npu_getDevice()
        # To a dict, 1, 1.0 and True are one key.
        kinds = map(type, map(values.__getitem__, self._constants))
        key = (device, interprets, function.src, *signature, *kinds, *settings.items())
        try:
            kernel = self._kernels.get(key)
        except TypeError:
            kernel = self._kernels.get(key := _hashable(key))
        if kernel is None:
            function.cache_key  # noqa: B018  (finds the globals that it uses)
            gpu = None if _ON_HOST or interprets else _C._physical_device(device)
            kernel = self._kernels[key] = Kernel(function, signature, values, settings, device, gpu)
        for (name, _), (value, scope) in function.used_global_vals.items():
            if scope.get(name) != value:
                raise RuntimeError(
                    f"Global variable {name} has changed since we compiled this kernel, from "
                    f"{value} to {scope.get(name)}"
                )
        if not warmup:
            sizes = grid(arguments) if callable(grid) else grid
            kernel.launch(_grid(*map(operator.index, sizes)), values)
        return kernel


def _hashable(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple(map(_hashable, value))
    return value if isinstance(value, JITCallable) else repr(value)


@functools.lru_cache(maxsize=1024)
def _grid(*sizes: int) -> Grid:
    x, y, z, *_ = *sizes, 1, 1, 1
    if not 1 <= len(sizes) <= 3 or min(x, y, z) < 0:
        raise ValueError(f"A grid has one to three sizes, none of them negative, got {sizes}")
    return x, y, z
