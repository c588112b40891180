"""Other forms of those of our operators that AOTAutograd cannot make functional as they are."""

import string
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.library import register_fake, register_torch_dispatch
from torch.utils._pytree import tree_leaves

from torch_npu import npu
from torch_npu._fake.unknown import unknown
from torch_npu._records import Record, records
from torch_npu.npu._calls import by_name

_library = torch.library.Library("anynpu_traced", "FRAGMENT")


def install() -> None:
    _define_random_state()
    for record in records():
        if record.form == "opaque" and _returns_what_it_writes(record):
            _declare_writes(record.op, record.writes)
        if record.seeded_form:
            _draw_seed_apart(record)


def _returns_what_it_writes(record: Record) -> bool:
    """Not so if the schema declares the writes, and results that are all new."""
    schema = record.op._schema
    if schema.is_mutable:
        return any(result.alias_info for result in schema.returns)
    return bool(record.writes and schema.returns)


def _declare_writes(op: OpOverload, written: list[str]) -> None:
    """For an operator that returns the arguments that it writes: first, or by their names.

    Its schema, which is upstream's, either hides that or declares it in a way that PyTorch supports
    for ATen only. The other form declares the writes, and leaves out those results.
    """
    name = op.name().partition("::")[2].replace(".", "_") + "_declared"
    parameters = str(op._schema).partition("(")[2].rpartition(") ->")[0].replace("(a!)", "")
    parameters = f" {parameters},"
    for letter, argument in zip(string.ascii_lowercase, written, strict=False):
        for suffix in ("", "[]"):
            declared = f" Tensor({letter}!){suffix} {argument},"
            parameters = parameters.replace(f" Tensor{suffix} {argument},", declared)
    # Auto-functionalization passes arguments by name, and cannot pass `self` so.
    parameters = parameters.replace(" self,", " input,")
    returned = len(op._schema.returns) if written == ["out"] else len(written)
    names = [result.name for result in op._schema.returns]
    first = names.index(written[0]) if written[0] in names else 0
    others = ["Tensor"] * (len(op._schema.returns) - returned)
    _library.define(f"{name}({parameters[1:-1]}) -> ({', '.join(others)})")
    form = getattr(torch.ops.anynpu_traced, name).default

    def call(*args: Any, **kwargs: Any) -> Any:
        results = op(*args, **kwargs)
        return (*results[:first], *results[first + returned :]) if others else None

    def replace(mode: Any, _op: Any, _types: Any, args: Any, kwargs: Any) -> Any:
        with mode:
            rest = form(*args, **kwargs) or ()
        arguments = by_name(op, args, kwargs)
        results = [arguments[one] for one in written]
        results = tree_leaves(results) if written == ["out"] else results
        return (
            results[0] if len(op._schema.returns) == 1 else (*rest[:first], *results, *rest[first:])
        )

    _library.impl(name, call, "CompositeExplicitAutograd")
    register_fake(form, call, lib=_library)
    register_torch_dispatch(op, FunctionalTensorMode, replace)


def _take_random_state(like: Tensor) -> Tensor:
    """The seed and offset of the device's generator, after which it moves on."""
    if npu.is_current_stream_capturing():
        raise RuntimeError("Compiled attention with dropout cannot be captured")
    state = npu.get_rng_state(like.device).view(torch.int64)
    npu._set_rng_state_offset(int(state[1]) + 4, like.device)
    return state


def _define_random_state() -> None:
    seeded = [torch.Tag.nondeterministic_seeded]
    _library.define("take_random_state(Tensor like) -> Tensor", tags=seeded)
    _library.impl("take_random_state", _take_random_state, "CompositeExplicitAutograd")
    _library.define("two_integers(Tensor pair) -> (SymInt, SymInt)")
    _library.impl("two_integers", lambda pair: tuple(pair.tolist()), "CompositeExplicitAutograd")
    forms = torch.ops.anynpu_traced
    register_fake(
        forms.take_random_state.default,
        lambda like: like.new_empty(2, dtype=torch.int64, device="cpu"),
        lib=_library,
    )
    register_fake(
        forms.two_integers.default,
        lambda pair: (unknown(pair, is_size=False), unknown(pair, is_size=False)),
        lib=_library,
    )


def _draw_seed_apart(record: Record) -> None:
    """With its seed as an argument, an operator can be merged or recomputed like any other."""
    forms, seeded = torch.ops.anynpu_traced, getattr(torch.ops.anynpu, record.seeded_form).default

    def replace(mode: Any, op: OpOverload, types: Any, args: Any, kwargs: Any) -> Any:
        given = by_name(op, args, kwargs)
        if given["keep_prob"] >= 1 or given["dropout_mask"] is not None or given["seed"]:
            return mode.__torch_dispatch__(op, types, args, kwargs)
        with mode:
            seed, offset = forms.two_integers(forms.take_random_state(args[0]))
            return seeded(**given | {"seed": seed, "offset": offset})

    register_torch_dispatch(record.op, FunctionalTensorMode, replace)
