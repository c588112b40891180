"""A kernel for one signature, and its launch on a device's current stream."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree
from triton import TensorWrapper

from torch_npu import _C, _warnings
from torch_npu._triton import limits, options, pointers
from torch_npu._triton.front.trace import trace
from torch_npu._triton.gpu.padding import Uncompilable
from torch_npu._triton.host.interpreter import Interpreter

Grid = tuple[int, int, int]
_Code = Callable[[Grid, Sequence[Any]], None]


def _at(values: Any, path: Sequence[int]) -> Any:
    return functools.reduce(operator.getitem, path, values)


def _call(arguments: list[Any]) -> tuple[()]:
    code, grid, values = arguments
    code(grid, values)
    return ()


class Kernel:
    """What a launch returns."""

    def __init__(
        self,
        function: Any,
        signature: Sequence[tuple[Any, Any]],
        values: Sequence[Any],
        settings: Mapping[str, Any],
        device: int,
        gpu: int | None,
    ) -> None:
        """For each argument, `signature` has its type and what is known of its value. Without a
        `gpu` to compile for, it is interpreted."""
        options.check(settings)
        types = [type_ for type_, _ in signature]
        constants = pytree.tree_map_only((torch.Tensor, TensorWrapper), lambda _: None, values)
        self._trace = functools.partial(
            trace, function, types, constants, bool(settings.get("debug"))
        )
        program = self._trace()
        self.name, self._function, self._device = program.name, function, device
        self._names = [name for name, _ in program.parameters]
        paths = [path for _, path in program.parameters]
        self._indices = [path[0] for path in paths]
        self._in_tuples = [(i, path) for i, path in enumerate(paths) if len(path) > 1]
        self._pointers = [i for i, x in enumerate(program.body.arguments) if x.type.is_pointer]
        self._reads, self._writes = pointers.reads_and_writes(program)
        kinds = [_at(types, path) for path in paths]
        limits.check_kernel(program, kinds, bool(settings.get("multibuffer", True)))

        code: _Code | None = None
        if gpu is not None:
            from torch_npu._triton.gpu.compiler import compile_for_gpu

            facts = [_at([fact for _, fact in signature], path) for path in paths]
            try:
                code = compile_for_gpu(program, kinds, facts, settings, gpu)
            except Uncompilable as reason:
                _notice(function, str(reason))
        self.is_compiled = code is not None
        self._code = code or Interpreter(program)
        # Calls it on the engine, behind the work of the device's current stream.
        self._in_turn = _C._CompiledGraph(_call, device, []).__call__

    def launch(self, grid: Grid, arguments: Sequence[Any]) -> None:
        device = self._device
        values = [*map(arguments.__getitem__, self._indices)]
        for position, path in self._in_tuples:
            values[position] = _at(arguments, path)
        for position in self._pointers:
            tensor = values[position]
            if type(tensor) is not torch.Tensor or tensor.is_cuda or tensor.get_device() != device:
                values[position] = self._tensor_behind(position, tensor)
        if not 0 < grid[0] * grid[1] * grid[2] <= limits.MAX_PROGRAMS:
            if not all(grid):
                return
            limits.refuse_grid(self.name, grid)
        if _C._is_tracing():
            reads, writes = ([values[i] for i in part] for part in (self._reads, self._writes))
            _C._trace_launch(f"Triton kernel {self.name}", reads, writes)
        if _C._npu_isCurrentStreamCapturing():
            for position in self._pointers:
                # A graph learns of its inputs from operators, and must not own its pool's memory.
                alias = values[position].detach()
                values[position] = alias if alias.is_cpu else _C._weak_ref_tensor(alias)
            if not self.is_compiled:
                _C._run_at_replay(lambda: self._in_turn([self._code, grid, values]))
                return
        self._in_turn([self._code, grid, values])

    def _tensor_behind(self, position: int, argument: Any) -> torch.Tensor:
        tensor = getattr(argument, "base", argument)  # What triton.reinterpret gives has one.
        here, where = torch.device("npu", self._device), "is no tensor"
        if isinstance(tensor, torch.Tensor):
            if tensor.device == here or (tensor.is_cpu and tensor.is_pinned()):
                return tensor
            where = f"is on {tensor.device}, not on {here}"
        raise ValueError(
            f"Pointer argument (at {position}) cannot be accessed from Triton (cpu tensor?): "
            f"`{self._names[position]}` of {self.name} {where}"
        )

    @functools.cached_property
    def asm(self) -> dict[str, str]:
        """Triton's IR for the kernel, whose blocks are padded to powers of two."""
        from torch_npu._triton.gpu.emitter import text_of

        return {"ttir": text_of(self._trace())}

    def __getitem__(self, grid: Any) -> Any:
        return self._function[grid]


def _notice(function: Any, reason: str) -> None:
    if not getattr(function, "_npu_is_noticed", False):
        function._npu_is_noticed = True
        _warnings.warn(
            f"The Triton kernel {function.__name__} is interpreted, which is slow: the GPU's "
            f"compiler {reason}."
        )
