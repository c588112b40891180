"""What dispatch modes need to know about an operator's call."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

Operator = torch._ops.OpOverload
Arguments = Sequence[Any]
Options = dict[str, Any]


def launches_work(func: Operator, args: Arguments, kwargs: Options) -> bool:
    if func.is_view or "empty" in func.__name__ or func is torch.ops.aten._unsafe_view.default:
        return False
    places = (getattr(value, "device", value) for value in tree_leaves((args, kwargs)))
    return any(isinstance(place, torch.device) and place.type == "npu" for place in places)


def by_name(func: Operator, args: Arguments, kwargs: Options) -> Options:
    """The arguments of a call, those that have their default included."""
    schema = func._schema.arguments
    given = {argument.name: value for argument, value in zip(schema, args, strict=False)}
    return {argument.name: argument.default_value for argument in schema} | given | dict(kwargs)


def written_arguments(func: Operator, args: Arguments, kwargs: Options) -> list[Any]:
    given = by_name(func, args, kwargs)
    return [
        given.get(argument.name)
        for argument in func._schema.arguments
        if argument.alias_info is not None and argument.alias_info.is_write
    ]
