"""The ways in which work can be split. Each operator's record names one.

A composite operator needs none: DTensor sees its parts.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.distributed.tensor import DTensor

from torch_npu._records import Record, records
from torch_npu.distributed.tensor._dispatch import (
    REPLICATED,
    SUMMED,
    Arguments,
    Place,
    Split,
    handle,
    mesh_of,
    run_on_shards,
    run_split,
)


def _tensors(a: Arguments, *but: str) -> list[str]:
    return [name for name, value in a.items() if isinstance(value, Tensor) and name not in but]


def _pointwise(a: Arguments) -> Iterator[Split]:
    for axis in range(a["self"].dim()):
        yield Split(dict.fromkeys(_tensors(a), axis), [axis])


def _rows(a: Arguments) -> Iterator[Split]:
    rows = _tensors(a, "gamma", "beta")
    for axis in range(a[rows[0]].dim() - a["gamma"].dim()):
        yield Split(dict.fromkeys(rows, axis), [axis] * 4)


def _gated(a: Arguments) -> Iterator[Split]:
    rank = a["self"].dim()
    for axis in range(rank):
        if axis != a["dim"] % rank:
            yield Split(dict.fromkeys(_tensors(a), axis), [axis, axis])


def _rotary(a: Arguments) -> Iterator[Split]:
    rows = _tensors(a, "r1", "r2", "rotate")
    for axis in range(-a[rows[0]].dim(), -1):
        own = [name for name in ("r1", "r2") if a[name].dim() >= -axis and a[name].shape[axis] > 1]
        angle_grads: list[Place] = [axis if name in own else SUMMED for name in ("r1", "r2")]
        yield Split(dict.fromkeys(rows + own, axis), [axis, *angle_grads])


def _attention(a: Arguments) -> Iterator[Split]:
    layout, heads = a["input_layout"].upper(), a["head_num"]
    extras = ("pse", "padding_mask", "prefix", "sink", "actual_seq_qlen", "actual_seq_kvlen")
    plain = a["keep_prob"] == 1 and all(a[name] is None for name in extras)
    if not plain or "B" not in layout or {a["query"].dim(), a["key"].dim()} != {len(layout)}:
        return

    def split(axis: int, statistics_axis: int, units: int, *counts: str) -> Split:
        inputs = dict.fromkeys(("query", "key", "value", "dy", "attention_in"), axis)
        inputs |= dict.fromkeys(("softmax_max", "softmax_sum"), statistics_axis)
        mask = a["atten_mask"]
        if mask is not None and mask.dim() == 4 and mask.shape[statistics_axis] > 1:
            inputs["atten_mask"] = statistics_axis
        outputs = [axis] * 3 if "dy" in a else [axis, statistics_axis, statistics_axis]
        return Split(inputs, outputs, units, counts)

    yield split(layout.index("B"), 0, a["query"].shape[layout.index("B")])
    axis = layout.index("N" if "N" in layout else "H")
    key_heads = heads * a["key"].shape[axis] // max(a["query"].shape[axis], 1)
    yield split(axis, 1, math.gcd(heads, key_heads), "head_num")


def _loss_rows(a: Arguments) -> Iterator[Split]:
    rows = {"input" if "input" in a else "log_prob": 0, "target": 0}
    if a["reduction"] == "none":
        yield Split(rows | {"grad_loss": 0}, [0, 0])
    elif a["reduction"] == "sum":
        yield Split(rows, [SUMMED, 0] if "input" in a else [0])


def _cross_entropy(op: OpOverload, a: Arguments) -> Any:
    if a["reduction"] != "mean":
        return run_split(op, a, _loss_rows)

    # The mean of the ranks' means would be wrong if they ignore different numbers of targets.
    target, weight = (
        t.full_tensor() if isinstance(t, DTensor) else t for t in (a["target"], a["weight"])
    )
    counted = target != a["ignore_index"]
    if weight is not None:
        counted = counted * weight[target.clamp(0, len(weight) - 1)]
    divisor = counted.sum(dtype=torch.float32)
    if "grad_loss" in a:
        grad = a["grad_loss"].float() / divisor
        return run_split(op, a | {"reduction": "sum", "grad_loss": grad}, _loss_rows)
    losses, *rest = run_split(op, a | {"reduction": "none"}, _loss_rows)
    return (losses.float() / divisor).sum(0, keepdim=True).to(losses.dtype), *rest


def _token_rows(a: Arguments) -> Iterator[Split]:
    rows = [name for name in _tensors(a) if "tokens" in name]
    if all(a[name].dim() == 2 for name in rows):
        yield Split(dict.fromkeys(rows, 1), [1])


def _grouped_matmul(a: Arguments) -> Iterator[Split]:
    x, weight = a["x"], a["weight"]
    quantised = a["scale"] or a["antiquant_scale"] or a["per_token_scale"]
    if (
        quantised
        or a["act_type"]
        or any(t.dim() < 2 or not t.is_floating_point() for t in x + weight)
    ):
        return

    def units(tensors: list[Tensor], axis: int) -> int:
        return math.gcd(*(tensor.shape[axis] for tensor in tensors))

    yield Split({"weight": -1, "bias": -1}, [-1], units(weight, -1))
    if not a["bias"] and a["group_type"] != 2:
        yield Split({"x": -1, "weight": -2}, [SUMMED], units(x, -1))
    if a["group_list"] is None and len(x) == len(weight) and (a["split_item"] or 0) < 2:
        for axis in range(min(tensor.dim() for tensor in x) - 1):
            yield Split({"x": axis}, [axis], units(x, axis))


def _run_over_hcom(op: OpOverload, a: Arguments, *splits: Split) -> Any:
    """The operator's own collective runs over one dimension, which must therefore be split."""
    mesh = mesh_of(op, a)
    backends: list[Any] = [
        group._get_backend(torch.device("npu")) for group in mesh.get_all_groups()
    ]
    names = [backend.get_hccl_comm_name(mesh.get_rank()) for backend in backends]
    if mesh.ndim > 1 and a["hcom"] not in names:
        raise RuntimeError(f"{op}: hcom must be one of the mesh's, {names}, got {a['hcom']!r}")
    dim = names.index(a["hcom"]) if mesh.ndim > 1 else 0
    options = [splits if each == dim else [Split()] for each in range(mesh.ndim)]
    return run_on_shards(op, a | {"hcom": names[dim]}, mesh, options)


def _all_gather_product(op: OpOverload, a: Arguments) -> Any:
    rows, columns = a["self"].shape[0], a["x2"].shape[-1]
    by_columns = Split({"self": 0, "x2": 1, "bias": 0}, [1], math.gcd(rows, columns))
    return _run_over_hcom(op, a, Split({"self": 0}, [REPLICATED], rows), by_columns)


def _product_reduce_scatter(op: OpOverload, a: Arguments) -> Any:
    return _run_over_hcom(
        op, a, Split({"self": 1, "x2": 0, "bias": SUMMED}, [0], a["self"].shape[0])
    )


def _product_all_reduce(op: OpOverload, a: Arguments) -> Any:
    return _run_over_hcom(op, a, Split({"x1": -1, "x2": 0, "bias": SUMMED, "x3": SUMMED}))


_RULES: dict[str, Callable[[Arguments], Iterator[Split]]] = {
    "replicated": lambda _: iter(()),
    "pointwise": _pointwise,
    "rows": _rows,
    "gated": _gated,
    "rotary": _rotary,
    "attention": _attention,
    "token_columns": _token_rows,
    "grouped_product": _grouped_matmul,
}
# These do more than choose a split.
_HANDLERS = {
    "loss": _cross_entropy,
    "gathered_product": _all_gather_product,
    "scattered_product": _product_reduce_scatter,
    "reduced_product": _product_all_reduce,
}


def _splits_of(record: Record, a: Arguments) -> Iterator[Split]:
    plain = len(record.op._schema.returns) - record.summed_results
    for split in _RULES[record.scheme](a):
        split.outputs = [*split.outputs[:plain], *[SUMMED] * record.summed_results]
        yield split


def _register() -> None:
    for record in records():
        if record.scheme:
            by_rule = functools.partial(run_split, rule=functools.partial(_splits_of, record))
            handle(record.op, _HANDLERS.get(record.scheme, by_rule))


_register()
