"""Under torch.compile, a kernel's launch is an operator, which Inductor calls as it is.

PyTorch would give the kernel to the stock compiler, which knows neither the dialect nor the CPU.
"""

import ast
import functools
import sys
from typing import Any

import torch
import triton
from torch._higher_order_ops.triton_kernel_wrap import (
    kernel_side_table,
    triton_kernel_wrapper_functional,
    triton_kernel_wrapper_mutation,
)
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.utils import _triton
from triton.runtime.jit import mangle_type

from torch_npu._patches import Patch

_library = torch.library.Library("anynpu_triton", "DEF")
# `layout` says where the other arguments go. It and the two indices mean the same in every process
# that traces the same code, as a cache needs.
_library.define(
    "launch(int kernel, int constants, str layout, Tensor[] reads, Tensor(a!)[] writes, "
    "SymInt[] integers) -> ()",
    tags=[torch.Tag.needs_exact_strides],
)


def install() -> None:
    _show_kernels_to_dynamo()
    keys: Any = torch.DispatchKey
    for wrapper in triton_kernel_wrapper_mutation, triton_kernel_wrapper_functional:
        wrapper.fallthrough(keys.AutogradPrivateUse1)
        wrapper.fallthrough(keys.AutocastPrivateUse1)
    table: Any = triton_kernel_wrapper_mutation.python_key_table
    stock = table[FunctionalTensorMode]

    def functionalize(mode: FunctionalTensorMode, **call: Any) -> Any:
        if not any(torch.is_tensor(x) and x.device.type == "npu" for x in call["kwargs"].values()):
            return stock(mode, **call)
        with mode:
            return _as_operator(**call)

    Patch("PyTorch finds what a kernel writes by compiling it for the GPU.").add(
        table, {FunctionalTensorMode: functionalize}
    )
    _library.impl("launch", _launch, "CompositeExplicitAutograd")
    torch.library.register_fake("anynpu_triton::launch", lambda *_: None, lib=_library)


def _show_kernels_to_dynamo() -> None:
    stock = _triton.has_triton

    @functools.wraps(stock)
    def has_triton(**options: bool) -> bool:
        return sys._getframe(1).f_globals["__name__"] == "torch._dynamo.variables.builder" or stock(
            **options
        )

    vars(has_triton).update(cache_clear=stock.cache_clear)
    Patch("Dynamo knows a Triton kernel only if one of a fixed list of devices is there.").set(
        _triton, has_triton=has_triton
    )


def _as_operator(
    kernel_idx: int, constant_args_idx: int, grid: Any, kwargs: dict[str, Any], **_: Any
) -> None:
    constants = kernel_side_table.get_constant_args(constant_args_idx)
    written = _written(kernel_side_table.get_kernel(kernel_idx), {**constants, **kwargs})
    lists: dict[str, list[Any]] = {"reads": [], "writes": [], "integers": []}

    def place(value: Any, name: str | None = None) -> tuple[str, Any]:
        if isinstance(value, torch.Tensor | torch.SymInt):
            kind = (
                "writes" if name in written else "reads" if torch.is_tensor(value) else "integers"
            )
            lists[kind].append(value)
            return kind, len(lists[kind]) - 1
        if isinstance(value, float | torch.SymFloat):
            return "float", repr(float(value))
        return "literal", bool(value) if isinstance(value, torch.SymBool) else value

    arguments = {name: place(value, name) for name, value in kwargs.items()}
    layout = repr(([[place(size) for size in sizes] for sizes in grid], arguments))
    torch.ops.anynpu_triton.launch(kernel_idx, constant_args_idx, layout, *lists.values())


def _written(kernel: Any, arguments: dict[str, Any]) -> set[str]:
    """The names of the tensors that it writes in any configuration."""
    from torch_npu._triton import pointers
    from torch_npu._triton.front.trace import trace

    names = set(getattr(kernel, "reset_to_zero", ()))
    choices = [config.kwargs for config in getattr(kernel, "configs", ())] or [{}]
    while not isinstance(kernel, triton.JITFunction):
        kernel = kernel.fn
    for choice in choices:
        given = {**arguments, **choice}
        values = [given.get(parameter.name, parameter.default) for parameter in kernel.params]
        types = [_type_of(*pair) for pair in zip(kernel.params, values, strict=True)]
        program = trace(kernel, types, values, debug=False)
        names.update(program.parameters[i][0] for i in pointers.reads_and_writes(program)[1])
    return names


def _type_of(parameter: Any, value: Any) -> Any:
    if parameter.is_constexpr:
        return "constexpr"
    if isinstance(value, torch.Tensor):
        return mangle_type(triton.MockTensor(value.dtype))
    examples = {torch.SymInt: 2, torch.SymFloat: 2.0, torch.SymBool: True}
    example = examples.get(type(value), value)
    return parameter.annotation_type or mangle_type(example, not parameter.do_not_specialize)


@functools.cache
def _parsed(layout: str) -> Any:
    return ast.literal_eval(layout)


def _launch(
    kernel: int, constants: int, layout: str, reads: Any, writes: Any, integers: Any
) -> None:
    lists = {"reads": reads, "writes": writes, "integers": integers}

    def value(kind: str, at: Any) -> Any:
        return lists[kind][at] if kind in lists else float(at) if kind == "float" else at

    grids, arguments = _parsed(layout)
    triton_kernel_wrapper_mutation(
        kernel_idx=kernel,
        constant_args_idx=constants,
        grid=[tuple(value(*size) for size in sizes) for sizes in grids],
        tma_descriptor_metadata={},
        kwargs={name: value(*place) for name, place in arguments.items()},
    )
