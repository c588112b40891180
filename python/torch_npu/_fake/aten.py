"""Where PyTorch's own fake kernels would disagree with what its operators give on npu."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, _meta_registrations
from torch._ops import OpOverload

from torch_npu import _C
from torch_npu._patches import Patch

aten = torch.ops.aten

SORTS = [aten.sort.default, aten.sort.stable, aten.sort.values, aten.sort.values_stable]
ATTENTION = aten._scaled_dot_product_fused_attention_overrideable.default
ATTENTION_BACKWARD = aten._scaled_dot_product_fused_attention_overrideable_backward.default

_PATCH = Patch("PyTorch's fake kernels take npu for neither a CPU nor a GPU.")
_libraries: dict[str, torch.library.Library] = {}
_stock_device_hint: Callable[..., str] = _meta_registrations.device_hint
_stock_sort: Callable[..., tuple[Tensor, Tensor]] = _meta_registrations.meta_sort


def set_meta_kernel(op: OpOverload, kernel: Callable[..., Any]) -> None:
    """Replaces the operator's Meta kernel, in the Python dispatcher and in the C++ one."""
    _PATCH.remove(op.py_kernels, torch.DispatchKey.Meta)
    op.py_impl(torch.DispatchKey.Meta)(kernel)
    # PyTorch finds the results of these from other operators, and refuses a Meta kernel.
    if op.is_view or op.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):
        return
    if op.namespace not in _libraries:
        _libraries[op.namespace] = torch.library.Library(op.namespace, "IMPL", "Meta")
    _libraries[op.namespace].impl(op, kernel, allow_override=True)


def device_hint(tensor: Tensor, *args: Any, **kwargs: Any) -> str:
    """Fake kernels ask this where a CPU and a GPU differ, and npu is one of the two."""
    kind = _stock_device_hint(tensor, *args, **kwargs)
    if kind != "npu":
        return kind
    return "cpu" if _C._engine_name() == "host" else "cuda"


def sort(self: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    if _stock_device_hint(self) != "npu":
        return _stock_sort(self, *args, **kwargs)
    if "values" not in kwargs:
        return self.new_empty(self.shape), self.new_empty(self.shape, dtype=torch.int64)
    for name, dtype in (("values", self.dtype), ("indices", torch.int64)):
        out = kwargs[name]
        if out.dtype != dtype:
            raise RuntimeError(f"sort: {name} must have the dtype {dtype}, got {out.dtype}")
        if out.shape != self.shape:
            out.resize_(self.shape)
    return kwargs["values"], kwargs["indices"]


# On the cuda engine, the "overrideable" attention is CUDA's flash attention, with heads padded to a
# multiple of 8. These two say so in terms of that operator, as src/torch/aten/attention.cpp does.


def _padded(heads: Tensor) -> Tensor:
    excess = heads.shape[-1] % 8
    return heads if excess == 0 else aten.constant_pad_nd(heads, [0, 8 - excess])


def _unpadded(heads: Tensor, like: Tensor) -> Tensor:
    size = like.shape[-1]
    return heads if heads.shape[-1] == size else heads.narrow(-1, 0, size).clone()


def _scale(query: Tensor, scale: float | None) -> float | None:
    padding_changes_it = scale is None and query.shape[-1] % 8 != 0
    return 1 / math.sqrt(int(query.shape[-1])) if padding_changes_it else scale


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | None = None,
    *settings: Any,
    scale: float | None = None,
) -> tuple[Any, ...]:
    if attn_bias is not None:
        raise RuntimeError("flash attention takes no attn_bias")
    out, *rest = aten._scaled_dot_product_flash_attention.default(
        *map(_padded, (query, key, value)), *settings, scale=_scale(query, scale)
    )
    return _unpadded(out, value), *rest


def attention_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    _bias: Tensor | None,
    _wanted: list[bool],
    out: Tensor,
    *saved: Any,
    scale: float | None = None,
) -> tuple[Tensor | None, ...]:
    grads = aten._scaled_dot_product_flash_attention_backward.default(
        *map(_padded, (grad, query, key, value, out)), *saved, scale=_scale(query, scale)
    )
    return *map(_unpadded, grads, (query, key, value)), None


_PATCH.set(_meta_registrations, device_hint=device_hint)
for _sort in SORTS:
    set_meta_kernel(_sort, sort)
set_meta_kernel(ATTENTION, attention)
set_meta_kernel(ATTENTION_BACKWARD, attention_backward)
