"""Compiles a `Program` with Triton's CUDA back end, and launches it."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import triton
from triton.compiler import ASTSource

from torch_npu._triton import options
from torch_npu._triton.gpu.emitter import emit
from torch_npu._triton.gpu.padding import Uncompilable, padded
from torch_npu._triton.program import Block, Program, Value

_MAX_ELEMENTS = 1 << 16  # A larger block would spill, and take minutes to compile.
_ELEMENTS_PER_WARP = 256 * 32  # More would not fit the registers.


class _Source(ASTSource):  # type: ignore[misc]
    def __init__(self, program: Program, types: Sequence[str], facts: Sequence[str | None]) -> None:
        self._program, self._facts = program, facts
        names = [f"argument{position}" for position in range(len(types))]
        function = type(program.name, (), {"arg_names": names, "launch_metadata": None})
        super().__init__(function, dict(zip(names, types, strict=True)))

    def hash(self) -> str:
        text = repr((self.name, self.signature, self._facts, _outline(self._program.body, {})))
        return hashlib.sha256(text.encode()).hexdigest()

    def make_ir(self, *arguments: Any) -> Any:
        return emit(self._program, self._facts, context=arguments[-1])


def _outline(block: Block, numbers: dict[Value, int]) -> list[Any]:
    """All that the compiled code depends on, in a form that is the same in every process."""

    def define(values: Sequence[Value]) -> list[Any]:
        return [(numbers.setdefault(v, len(numbers)), v.type, v.hints) for v in values]

    parts = [define(block.arguments)]
    for op in block.ops:
        parts.append([op.name, op.line, op.attributes, [numbers[value] for value in op.operands]])
        parts += [*(_outline(region, numbers) for region in op.regions), define(op.results)]
    return [*parts, [numbers[value] for value in block.yields]]


def build(
    program: Program,
    types: Sequence[str],
    facts: Sequence[str | None],
    settings: Mapping[str, Any],
    target: Any,
) -> Any:
    """Needs no GPU. `types` and `facts` are those of Triton's specialisation."""
    program = padded(program)
    if (largest := program.largest_block()) > _MAX_ELEMENTS:
        raise Uncompilable(f"would take too long over a block of {largest} elements")
    chosen = {name: settings[name] for name in (*options.FOR_CUDA, "debug") if name in settings}
    warps = max(chosen.get("num_warps") or 4, min(largest // _ELEMENTS_PER_WARP, 16))
    chosen["num_warps"] = 1 << (min(warps, 32).bit_length() - 1)
    try:
        return triton.compile(_Source(program, types, facts), target, chosen)
    except (triton.TritonError, RuntimeError, ValueError) as error:
        raise Uncompilable(f"fails with {error!r}") from error


def compile_for_gpu(
    program: Program,
    types: Sequence[str],
    facts: Sequence[str | None],
    settings: Mapping[str, Any],
    gpu: int,
) -> Callable[[tuple[int, int, int], Sequence[Any]], None]:
    """What it gives launches on the GPU's current stream."""
    with torch.cuda.device(gpu):
        target = triton.runtime.driver.active.get_current_target()
        try:
            kernel = build(program, types, facts, settings, target)
            try:
                kernel._init_handles()
            except triton.OutOfResources:  # Blocks that were sized for Ascend may fit unpipelined.
                kernel = build(program, types, facts, {**settings, "num_stages": 1}, target)
                kernel._init_handles()
        except triton.OutOfResources as error:
            raise Uncompilable(f"needs {error.required} of {error.name} for it") from error
    run, function, metadata = kernel.run, kernel.function, kernel.packed_metadata
    current_stream = torch._C._cuda_getCurrentRawStream
    pointers = [i for i, argument in enumerate(program.body.arguments) if argument.type.is_pointer]

    def launch(grid: tuple[int, int, int], values: Sequence[Any]) -> None:
        # Of a tensor, Triton would ask the CUDA driver again where its memory is.
        call = [*grid, current_stream(gpu), function, metadata, None, None, None, *values]
        for position in pointers:
            call[9 + position] = values[position].data_ptr()
        run(*call)

    return launch
