"""Makes the npu tensors that `torch.cond` gives and `torch.while_loop` carries contiguous.

PyTorch wants equal strides from both branches, and before and after a loop's body. On npu, a copy
keeps the strides of its input and a computed result does not.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.variables import UserFunctionVariable, higher_order_ops
from torch.utils._pytree import tree_map

from torch_npu import _C
from torch_npu._patches import Patch


def install() -> None:
    if _C._rule_applies("contiguous-results"):
        cond = higher_order_ops.CondHigherOrderVariable
        loop = higher_order_ops.WhileLoopHigherOrderVariable
        _rewrite_arguments(cond, {1: _ending_by_rows, 2: _ending_by_rows})
        _rewrite_arguments(loop, {1: _ending_by_rows, 2: _all_by_rows})


def _rewrite_arguments(variable: Any, rewrites: dict[int, Any]) -> None:
    stock = variable.call_function

    def call_function(self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        args = [
            UserFunctionVariable(rewrites[i]).call_function(tx, [one], {}) if i in rewrites else one
            for i, one in enumerate(args)
        ]
        return stock(self, tx, args, kwargs)

    Patch("Dynamo compares the strides of a subgraph's results as soon as it has traced it.").set(
        variable, call_function=call_function
    )


# Dynamo traces the functions below.


def _by_rows(value: Any) -> Any:
    on_npu = isinstance(value, torch.Tensor) and value.device.type == "npu"
    return value.contiguous() if on_npu else value


def _all_by_rows(values: Any) -> Any:
    return tree_map(_by_rows, values)


def _ending_by_rows(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args: _all_by_rows(function(*args))
