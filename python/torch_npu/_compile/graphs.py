"""What can be read from a traced graph."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.fx import GraphModule, Node
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _pytree as pytree

from torch_npu.npu._calls import by_name

# Compiled graphs take their arguments in a list, which they empty.
Boxed = Callable[[list[Any]], Any]


def boxed(function: Boxed) -> Boxed:
    function._boxed_call = True  # type: ignore[attr-defined]
    return function


def all_nodes(gm: GraphModule) -> Iterator[Node]:
    """With those of its subgraphs."""
    for module in gm.modules():
        if isinstance(module, GraphModule):
            yield from module.graph.nodes


def results_of(gm: GraphModule) -> list[Any]:
    return pytree.tree_leaves(gm.graph.find_nodes(op="output")[0].args[0])


def value_of(argument: Any) -> Any:
    """The fake tensors and symbols that stand for a node, or for an argument made of nodes."""
    return torch.fx.map_arg(argument, lambda node: node.meta.get("val"))


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, Tensor)]


def storages_in(value: Any) -> set[StorageWeakRef]:
    return {StorageWeakRef(one.untyped_storage()) for one in tensors_in(value)}


def devices_of(gm: GraphModule) -> set[torch.device]:
    return {tensor.device for node in all_nodes(gm) for tensor in tensors_in(value_of(node))}


def npu_indices(gm: GraphModule) -> list[int]:
    return sorted(device.index for device in devices_of(gm) if device.type == "npu")


def is_on_npu(argument: Any) -> bool:
    """Whether it has an npu tensor, or names such a device."""
    leaves = pytree.tree_leaves(value_of(argument))
    devices = [leaf.device if isinstance(leaf, Tensor) else leaf for leaf in leaves]
    return any(isinstance(device, torch.device) and device.type == "npu" for device in devices)


def stream_index(node: Node) -> int | None:
    """The number under which Dynamo keeps the stream of the `with` block around this call."""
    index: int | None = node.meta.get("custom", {}).get("stream")
    return index if node.op == "call_function" else None


def waits_for_values(gm: GraphModule) -> bool:
    """Whether the host needs a value from the device in the middle of the graph."""
    tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    return any(
        (tags.intersection(getattr(node.target, "tags", ())) and is_on_npu(node.args))
        # Only a mask makes `index` depend on values, and that binds a new size.
        if node.target is not torch.ops.aten.index.Tensor
        else node.meta.get("unbacked_bindings")
        for node in all_nodes(gm)
    )


def written_arguments(gm: GraphModule) -> set[int]:
    """The positions of the arguments that the graph writes to."""

    written: set[StorageWeakRef] = set()
    for node in gm.graph.nodes:
        if isinstance(node.target, OpOverload) and node.target._schema.is_mutable:
            arguments = by_name(node.target, node.args, node.kwargs)
            for argument in node.target._schema.arguments:
                if argument.alias_info is not None and argument.alias_info.is_write:
                    written |= storages_in(value_of(arguments[argument.name]))
    placeholders = gm.graph.find_nodes(op="placeholder")
    return {i for i, node in enumerate(placeholders) if storages_in(value_of(node)) & written}
