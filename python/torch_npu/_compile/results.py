"""Keeps the results that differ on Ascend through the steps that rewrite a traced program."""

import functools
import itertools
import operator
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch._prims_common import is_contiguous_or_false
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode
from torch.fx import GraphModule, Node
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from torch_npu import _C
from torch_npu._compile import side_results
from torch_npu._compile.graphs import results_of
from torch_npu._fake import results as fake
from torch_npu._patches import Patch

aten = torch.ops.aten

_GELUS = (aten.gelu.default, aten.gelu_backward.default)
_RESIZING = [
    *(
        f"{kind}{axes}d"
        for kind in ("upsample_nearest", "_upsample_nearest_exact")
        for axes in "23"
    ),
    *("upsample_bilinear2d", "upsample_bicubic2d", "upsample_trilinear3d"),
]
_READING_STRIDES = (aten.as_strided.default, aten.as_strided_scatter.default, aten.view.dtype)


def install() -> None:
    _decompose_alike()
    _write_through_permutations()
    # Its npu kernel only watches the call, and tracers have a form of their own for symbolic sizes.
    aten.matmul.default.py_impl(torch.DispatchKey.AutogradPrivateUse1)(
        aten.matmul.default.decompose
    )
    # PyTorch takes these apart before autograd, where no other hook sees them.
    for name in _RESIZING:
        for op in getattr(aten, name).default, getattr(aten, name).vec:
            stock = op.py_kernels.get(torch.DispatchKey.Autograd)
            if stock is not None and _C._rule_applies("contiguous-results"):
                by_rows = functools.partial(_resize_by_rows, stock)
                op.py_impl(torch.DispatchKey.AutogradPrivateUse1)(by_rows)


def _without_channels_last(args: Any) -> tuple[Any, ...]:
    """Decompositions would ask for the memory format that such strides suggest."""
    return tuple(
        aten.clone.default(one, memory_format=torch.contiguous_format)
        if _is_permuted(one) and one.dim() in (4, 5)
        else one
        for one in args
    )


def _resize_by_rows(stock: Any, *args: Any, **kwargs: Any) -> Any:
    return stock(*_without_channels_last(args), **kwargs)


def _decompositions_of(mode: Any) -> Any:
    table = getattr(mode, "decomposition_table", None)
    return getattr(proxy_tensor, "CURRENT_DECOMPOSITION_TABLE", ()) if table is None else table


def _decompose_alike() -> None:
    stock = proxy_tensor.maybe_handle_decomp

    @functools.wraps(stock)
    def decompose(mode: Any, op: OpOverload, args: Any, kwargs: Any) -> Any:
        if args and fake.is_fake_npu(args[0]):
            is_seen = fake.gives_ascends_form(op, args) and not _C._in_pytorch_results()
            if is_seen or fake.takes_ascends_form(op, args):
                return NotImplemented
            if op in _GELUS and _C._gelu_is_tanh():
                kwargs = {**kwargs, "approximate": "tanh"}
        if side_results.counts_bit_places(op, kwargs):
            with mode:  # Ascend has no arange of uint8, and the graph may run under its rules.
                return op(*args, **kwargs | {"dtype": torch.int32}).to(torch.uint8)
        if side_results.is_wanted_plain(op, args):
            if fake.is_recording.get():
                return NotImplemented
            result = decompose_by_rows(mode, op, args, kwargs)
            return (
                side_results.record(mode, op, args, kwargs) if result is NotImplemented else result
            )
        return decompose_by_rows(mode, op, args, kwargs)

    def decompose_by_rows(mode: Any, op: OpOverload, args: Any, kwargs: Any) -> Any:
        if not fake.gives_contiguous(op):
            return stock(mode, op, args, kwargs)
        if torch.Tag.pointwise not in op.tags and op in _decompositions_of(mode):
            with mode:
                args = _without_channels_last(args)
        result = stock(mode, op, args, kwargs)
        with mode:
            return fake.by_rows(result)

    Patch("A decomposition is the same for every device.").set(
        proxy_tensor, maybe_handle_decomp=decompose
    )


def _order_of_axes(tensor: Tensor) -> list[int]:
    """From the outermost in memory, as the example's sizes have it. Adds no guard."""

    def example(size: Any) -> int:
        return size if isinstance(size, int) else size.node.hint or 0

    steps = [example(stride) for stride in tensor.stride()]
    moving = [i for i, size in enumerate(tensor.shape) if example(size) != 1 and steps[i] != 0]
    ordered = iter(sorted(moving, key=lambda axis: -steps[axis]))
    return [next(ordered) if axis in moving else axis for axis in range(tensor.dim())]


def _is_permuted(value: object) -> bool:
    if not isinstance(value, Tensor) or value.layout != torch.strided or value.is_nested:
        return False
    return value.device.type == "npu" and any(
        a > b for a, b in itertools.pairwise(_order_of_axes(value))
    )


@functools.cache
def _writes_only_self(op: OpOverload) -> bool:
    """And has a functional form whose result is contiguous."""
    name = op._schema.name.removeprefix("aten::")
    if op.namespace != "aten" or name[-1] != "_" or torch.Tag.inplace_view in op.tags:
        return False
    # The form's overload may have another name: pow_.Tensor becomes pow.Tensor_Tensor.
    packet = getattr(aten, f"{name}functional", None) or getattr(aten, name[:-1], None)
    return packet is not None and any(
        fake.gives_contiguous(getattr(packet, overload)) for overload in packet.overloads()
    )


def _write_through_permutations() -> None:
    """The functional form's result takes the place of `self`, whose views must stay valid."""
    stock = FunctionalTensorMode.__torch_dispatch__

    @functools.wraps(stock)
    def dispatch(self: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not (args and isinstance(func, OpOverload) and _writes_only_self(func)):
            return stock(self, func, types, args, kwargs)
        is_list = isinstance(args[0], list | tuple)
        targets = args[0] if is_list else args[:1]
        permuted = [
            i
            for i, target in enumerate(targets)
            if isinstance(target, FunctionalTensor) and _is_permuted(target)
        ]
        if not permuted:
            return stock(self, func, types, args, kwargs)
        with self:
            rows = list(targets)
            for i in permuted:
                rows[i] = aten.clone.default(rows[i], memory_format=torch.contiguous_format)
            result = func(rows if is_list else rows[0], *args[1:], **(kwargs or {}))
            for i in permuted:
                aten.copy_.default(targets[i], rows[i])
        return None if result is None else args[0]

    Patch("Functionalization assumes that an operator's result has the strides of its input.").set(
        FunctionalTensorMode, __torch_dispatch__=dispatch
    )


def pin_layouts(gm: GraphModule) -> None:
    """Spells out the npu strides wherever they can be seen, before the engine's rules take over.

    Inductor drops these copies, or fuses them into the kernel that makes the values.
    """
    nodes = list(gm.graph.nodes)
    if not _C._rule_applies("contiguous-results") or not any(
        _is_permuted(node.meta.get("val")) for node in nodes
    ):
        return
    seen = [*results_of(gm), *(node.args[0] for node in nodes if node.target in _READING_STRIDES)]
    for node in dict.fromkeys(_base_of(one) for one in seen if isinstance(one, Node)):
        if _is_new_and_dense(node):
            _pin(gm, node)


def _base_of(node: Any) -> Any:
    def is_view(one: Any) -> bool:
        if one.target is operator.getitem:
            return is_view(one.args[0])
        return getattr(one.target, "is_view", False) or one.target is aten._unsafe_view.default

    while is_view(node):
        node = node.args[0]
    return node


def _is_new_and_dense(node: Node) -> bool:
    """And made by a kernel that Inductor replaces: a bridge's results have the npu strides."""
    maker: Any = node.args[0] if node.target is operator.getitem else node
    op = maker.target
    value: Any = node.meta.get("val")
    if not isinstance(op, OpOverload) or op.namespace not in ("aten", "prims"):
        return False
    if op._schema.is_mutable or not fake.is_fake_npu(value) or value.layout != torch.strided:
        return False
    return (
        value.dim() > 1
        and statically_known_true(value.storage_offset() == 0)
        and is_contiguous_or_false(value.permute(_order_of_axes(value)))
    )


def _pin(gm: GraphModule, node: Node) -> None:
    value = node.meta["val"]
    users = list(node.users)
    last = node

    def append(op: OpOverload, *args: Any, **kwargs: Any) -> Node:
        with gm.graph.inserting_after(last):
            made = gm.graph.call_function(op, (last, *args), kwargs)
        with last.meta["val"].fake_mode:
            made.meta["val"] = op(last.meta["val"], *args, **kwargs)
        return made

    order = _order_of_axes(value)
    if _is_permuted(value):
        last = append(aten.permute.default, order)
    last = append(aten.clone.default, memory_format=torch.contiguous_format)
    if _is_permuted(value):
        last = append(aten.permute.default, [order.index(axis) for axis in range(len(order))])
    for user in users:
        user.replace_input_with(node, last)
