"""Fake kernels and decompositions that replace PyTorch's own once Inductor is set up for npu."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch._inductor.lowering
from torch._decomp import decomposition_table
from torch._inductor import decomposition
from torch._ops import OpOverload, OpOverloadPacket
from torch._subclasses import FakeTensorMode

from torch_npu._fake import aten
from torch_npu._patches import Patch

_F = TypeVar("_F", bound=Callable[..., Any])
_Operator = OpOverload | OpOverloadPacket

_PATCH = Patch("register_decomposition cannot replace an entry, and register_meta_npu must.")

npu_meta_table: dict[OpOverload, Callable[..., Any]] = {}


@dataclasses.dataclass
class _Uses:
    as_decomposition: bool
    in_inductor: bool


_uses: dict[OpOverload, _Uses] = {}


def _overloads(op: object) -> list[OpOverload]:
    if isinstance(op, OpOverload):
        return [op]
    if isinstance(op, OpOverloadPacket):
        # A packet also lists TorchScript's builtins, which the dispatcher does not know.
        overloads = [getattr(op, name) for name in op.overloads()]
        return [one for one in overloads if torch._C._dispatch_has_kernel(one.name())]
    raise AssertionError(f"Expected an operator overload or packet, or a list of them, got {op!r}")


def register_meta_npu(
    op: _Operator | Sequence[_Operator],
    avoid_fallback_flag: bool = False,
    inductor_decomp: bool = False,
) -> Callable[[_F], _F]:
    """Makes a function the Meta kernel of the operators.

    It is their decomposition too unless `avoid_fallback_flag`, and Inductor's if `inductor_decomp`.
    """

    def register(function: _F) -> _F:
        listed = op if isinstance(op, list | tuple) else [op]
        overloads = [overload for one in listed for overload in _overloads(one)]
        for i, overload in enumerate(overloads):
            if overload in npu_meta_table or overload in overloads[:i]:
                raise RuntimeError(f"duplicate registrations for npu_meta_table {overload}")
        for overload in overloads:
            npu_meta_table[overload] = function
            _uses[overload] = _Uses(not avoid_fallback_flag, inductor_decomp)
            if npu_patch_meta.cache_info().currsize:  # It is too late for that to install it.
                _install(overload)
        return function

    return register


@functools.cache
def npu_patch_meta() -> None:
    """Installs what has been registered. Only the first call does anything."""
    for op in npu_meta_table:
        _install(op)


def _install(op: OpOverload) -> None:
    function, uses = npu_meta_table[op], _uses[op]
    aten.set_meta_kernel(op, function)
    if uses.as_decomposition:
        _PATCH.add(decomposition_table, {op: function})
    if uses.in_inductor:
        _PATCH.add(decomposition.decompositions, {op: function})
        decomposition.fast_random_decomps.cache_clear()
    FakeTensorMode.cache_clear()


register_meta_npu(aten.SORTS, avoid_fallback_flag=True)(aten.sort)
# So that Inductor sees the flash attention that it knows.
_for_inductor = functools.partial(register_meta_npu, avoid_fallback_flag=True, inductor_decomp=True)
_for_inductor(aten.ATTENTION)(aten.attention)
_for_inductor(aten.ATTENTION_BACKWARD)(aten.attention_backward)
