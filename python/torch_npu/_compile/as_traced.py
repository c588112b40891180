"""Runs a traced graph one npu operator at a time, as eager code would."""

from typing import Any

import torch
from torch._dynamo.backends.debugging import boxed_nop
from torch._dynamo.graph_bytecode_inputs import get_external_object_by_index
from torch._guards import detect_fake_mode
from torch._inductor.fx_passes.post_grad import decompose_auto_functionalized, view_to_reshape
from torch._inductor.fx_passes.reinplace import reinplace_inplaceable_ops_core
from torch._inductor.virtualized import V
from torch.fx import GraphModule, Interpreter, Node

from torch_npu import _C
from torch_npu._compile.engine import ON_HOST
from torch_npu._compile.graphs import (
    Boxed,
    all_nodes,
    boxed,
    npu_indices,
    stream_index,
    tensors_in,
    value_of,
)
from torch_npu.npu import streams

# These act on a tensor's identity, of which Inductor's code has only a copy, or must stay in order.
_NOT_FOR_INDUCTOR = (
    "aten::set_",
    "inductor::resize_storage_bytes_",
    "inductor::accumulate_grad_",
    "streams::record_stream",
    "streams::sync_dealloc",
)


def why_not_inductor(gm: GraphModule) -> str | None:
    """Inductor's code runs on one stream of one device."""
    if _C._saturates():
        return "must saturate"
    if len(npu_indices(gm)) > 1:
        return "uses several npu devices"
    for node in all_nodes(gm):
        if stream_index(node) is not None:
            return "switches streams"
        if ON_HOST and getattr(node.target, "__name__", "").startswith("flex_attention"):
            return "calls flex_attention"  # Its CPU template has no backward pass.
        has_effects = node.target is torch.ops.higher_order.with_effects
        op: Any = node.args[1] if has_effects else node.target
        name = getattr(getattr(op, "_schema", None), "name", "")
        if name in _NOT_FOR_INDUCTOR or (has_effects and not name.startswith("aten::")):
            return f"calls {name or op}"
    return None


class _OnStreams(Interpreter):
    """Tracing drops some of the user's waits, so each stream waits for the one before it."""

    def __init__(self, gm: GraphModule) -> None:
        super().__init__(gm)
        self._outer = self._last = streams.current_stream()

    def run_node(self, n: Node) -> Any:
        index = stream_index(n)
        stream = self._outer if index is None else get_external_object_by_index(index)
        if stream != self._last:
            stream.wait_stream(self._last)
            self._last = stream
        with streams.stream(stream):
            return super().run_node(n)


def as_traced(gm: GraphModule) -> Boxed:
    """Takes the graph over."""
    _refuse_saved_seeds(gm)
    _write_in_place(gm)
    view_to_reshape(gm)  # A kernel may choose other strides than its fake did.
    if any(stream_index(node) is not None for node in gm.graph.nodes):
        return boxed(lambda arguments: _OnStreams(gm).boxed_run(arguments))
    return boxed_nop(gm, [])


def _write_in_place(gm: GraphModule) -> None:
    """In functional form, an operator that writes to a cache would copy it, without its format."""
    nodes = list(gm.graph.nodes)
    if any(
        getattr(node.target, "__name__", "").startswith("auto_functionalized") for node in nodes
    ):
        with V.set_fake_mode(detect_fake_mode(tensors_in(value_of(nodes)))):
            reinplace_inplaceable_ops_core(gm.graph)
            decompose_auto_functionalized(gm.graph)


def _refuse_saved_seeds(gm: GraphModule) -> None:
    """Outside Inductor's code, its random operators ignore their seeds."""
    for node in gm.graph.nodes:
        if "inductor_rand" in str(node.target) or "inductor_lookup_seed" in str(node.target):
            seeds = [one for one in node.all_input_nodes if torch.is_tensor(one.meta.get("val"))]
            if any(seed.op == "placeholder" for seed in seeds):
                raise NotImplementedError(
                    "This backward pass must draw the forward pass's random numbers again, and "
                    "cannot run as Inductor's code. Compile with options={'fallback_random': True}."
                )
