"""Applies the chip rules to each operator that Dynamo traces, before Inductor can fuse it away."""

import functools
import inspect
from typing import Any

import torch
from torch._dynamo import utils as dynamo_utils
from torch._ops import HigherOrderOperator, OpOverload
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode

from torch_npu import _C
from torch_npu._compile.engine import ENGINE_KEY
from torch_npu._compile.graphs import tensors_in
from torch_npu._patches import Patch

aten = torch.ops.aten

_MAX_RANK = 8
_COPIES = (aten.copy_.default, aten._to_copy.default, aten.clone.default)
_CHANNELS_LAST = (torch.channels_last, torch.channels_last_3d)


def install() -> None:
    run_node = dynamo_utils.run_node

    @functools.wraps(run_node)
    def run_checked(tracer: Any, node: Any, args: Any, kwargs: Any, *rest: Any) -> Any:
        # The calls in a higher-order operator's body have come by here already.
        if isinstance(node.target, HigherOrderOperator) or not _meets_npu(args, kwargs):
            return run_node(tracer, node, args, kwargs, *rest)
        if node.target is torch.nn.functional.interpolate:
            _check_resizing(inspect.signature(node.target).bind(*args, **kwargs).arguments)
        with _RuleCheck():
            return run_node(tracer, node, args, kwargs, *rest)

    Patch("Dynamo has no hook where it runs one call of the user's on fake tensors.").set(
        dynamo_utils, run_node=run_checked
    )


def _is_npu(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.device.type == "npu"


def _meets_npu(args: Any, kwargs: Any) -> bool:
    on_npu = any(
        isinstance(one, FakeTensor) and one.device.type == "npu"
        for one in tensors_in((args, kwargs))
    )
    return on_npu or "memory_format" in kwargs or "device" in kwargs


def _check_resizing(call: dict[str, Any]) -> None:
    """PyTorch's tracer takes these operators apart before a dispatch mode can see them."""
    image, mode = call["input"], call.get("mode", "nearest")
    axes = image.dim() - 2
    operator = getattr(aten, f"upsample_{mode}{axes}d", None)
    if operator is not None and not call.get("antialias"):
        align_corners = () if mode == "nearest" else (False,)
        _C._check_operator(operator.default._schema, True, image, [1] * axes, *align_corners)


class _RuleCheck(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if isinstance(func, OpOverload) and func.namespace == "aten" and not func.is_view:
            _check(func, args, kwargs, result)
        return result


def _check(op: OpOverload, args: Any, kwargs: Any, result: Any) -> None:
    name = op._schema.name
    memory_format = kwargs.get("memory_format")
    chooses_format = op in (aten._to_copy.default, aten.empty.memory_format)
    if chooses_format and memory_format in _CHANNELS_LAST and result.device.type == "npu":
        _C._refuse("channels-last", f"{name}: the memory format {memory_format} is not supported")

    forwarded = op.has_kernel_for_dispatch_key(ENGINE_KEY)
    on_npu = [tensor for tensor in tensors_in((args, kwargs)) if _is_npu(tensor)]
    gives_npu = any(_is_npu(tensor) for tensor in tensors_in(result))
    if op in _COPIES:
        source = args[1] if op is aten.copy_.default else args[0]
        if gives_npu and _is_npu(source):
            _C._check_cast(source.dtype, result.dtype)
    elif gives_npu or (on_npu and kwargs.get("device") is None):
        _C._check_operator(op._schema, forwarded, *args, **kwargs)
    for tensor in on_npu:
        if tensor.dim() > _MAX_RANK and (forwarded or op in _COPIES):
            detail = f"a tensor cannot be larger than 8 dimensions, got shape {list(tensor.shape)}"
            _C._refuse("max-rank", f"{name}: {detail}")
