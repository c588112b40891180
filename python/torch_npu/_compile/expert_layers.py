"""Replaces permute, grouped product, SwiGLU, grouped product and unpermute with one operator.

This works on Dynamo's graph, in which an `autograd.Function` still has both its passes. By then
each call as written has met its operator's checks.
"""

import logging
import operator
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import GraphModule, Node
from torch.multiprocessing.reductions import StorageWeakRef

from torch_npu._compile.graphs import storages_in, tensors_in
from torch_npu._compile.group_terms import (
    Differentiable,
    Product,
    Terms,
    Transposed,
    arguments_of,
    example,
    name_of,
)

# With wider experts the products take nearly all the time, and the libraries' are the faster.
_MAX_WIDTH = 4096


class _Layer(NamedTuple):
    permute: Node
    arguments: tuple[Any, ...]  # Terms, for the fused operator.


def fuse(gm: GraphModule) -> None:
    for module in gm.modules():
        if not isinstance(module, GraphModule):
            continue
        for node in list(module.graph.nodes):
            layer = _match(module, node)
            if layer is not None and _replace(module, layer, node):
                logging.getLogger("anynpu").info("Fused the layer of experts that gives %s", node)
                module.recompile()


def _result_of(node: Any, index: int) -> Any:
    is_item = isinstance(node, Node) and node.target is operator.getitem and node.args[1] == index
    return node.args[0] if is_item else None


def _product(terms: Terms, node: Any) -> Product | None:
    term = terms(node)
    if isinstance(term, Differentiable):
        return term.product
    # A bare product has no gradient, and a backward pass must go on saying so.
    is_bare = isinstance(term, Product) and not term.along_k and not example(node).requires_grad
    return term if is_bare else None


def _match(module: GraphModule, node: Node) -> _Layer | None:
    last = arguments_of(node, "npu_moe_token_unpermute")
    if last is None or last.keys() != {"permuted_tokens", "sorted_indices", "probs"}:
        return None
    terms = Terms(module)
    second = _product(terms, last["permuted_tokens"])
    activation = second and arguments_of(second.left, "npu_swiglu")
    if not second or not activation or activation.get("dim", 1) != 1:
        return None
    first = _product(terms, activation["self"])
    if not first or (first.group_list, first.list_type) != (second.group_list, second.list_type):
        return None
    if example(second.left).shape[1] > _MAX_WIDTH:
        return None
    permute = _result_of(first.left, 0)
    given = arguments_of(permute, "npu_moe_token_permute")
    if given is None or given.keys() != {"tokens", "indices"}:
        return None
    if _result_of(last["sorted_indices"], 1) is not permute:
        return None
    inputs = given["tokens"], given["indices"], last["probs"], first.right, second.right
    settings = first.group_list, first.list_type, example(node).requires_grad
    return _Layer(permute, (*inputs, *settings))


def _storages(nodes: Any) -> set[StorageWeakRef]:
    return storages_in(torch.fx.map_arg(nodes, example))


def _may_disturb(node: Node, read: set[StorageWeakRef]) -> bool:
    """Whether it may write to what the layer has read, or change the modes in which that runs."""
    if node.op in ("placeholder", "get_attr"):
        return False
    name = name_of(node)
    if not tensors_in(example(node)) and not isinstance(example(node), torch.SymInt):
        return True
    if node.op == "call_module" or type(node.target).__module__.startswith("torch._"):
        return bool(_storages(node.all_input_nodes) & read)
    # PyTorch's functions return what they write to.
    is_in_place = name.endswith("_") or (name.startswith("i") and name in vars(operator))
    is_told_to = "out" in node.kwargs or any(
        one is True for one in (*node.args, *node.kwargs.values())
    )
    return (is_in_place or is_told_to) and bool(_storages(node) & read)


def _inner_nodes(permute: Node, last: Node) -> list[Node] | None:
    """All that follow from `permute` up to `last`. None if they cannot be put off until then."""
    inner, node = [permute], permute.next
    read = _storages(permute.args)
    while node is not last:
        if any(source in inner for source in node.all_input_nodes):
            inner.append(node)
            read |= _storages(node.all_input_nodes)
        elif _may_disturb(node, read):
            return None
        node = node.next
    is_closed = all(user is last or user in inner for one in inner for user in one.users)
    return inner if is_closed else None


def _views_span_modes(terms: Terms, inner: list[Node]) -> bool:
    """Whether gradients were switched on or off since a transpose that the layer reads was made."""
    switches = [node for node in inner[0].graph.nodes if name_of(node) == "_set_grad_enabled"]
    for view in {source for node in inner for source in node.all_input_nodes} - set(inner):
        node: Any = view
        while isinstance(node, Node) and terms(node) is not node:
            if any(node < switch < inner[0] for switch in switches):
                return True
            node = node.args[0]
    return False


def _replace(module: GraphModule, layer: _Layer, last: Node) -> bool:
    graph, fused = module.graph, torch.ops.anynpu._moe_experts.default
    sources = [term.of if isinstance(term, Transposed) else term for term in layer.arguments]
    inner = _inner_nodes(layer.permute, last)
    if inner is None or not all(type(example(source)) is FakeTensor for source in sources[:6]):
        return False
    terms = Terms(module)
    if _views_span_modes(terms, inner):
        return False
    for node in inner:
        is_part = node is layer.permute or _result_of(node, 0) or _result_of(node, 1)
        if node in sources or not (
            is_part or terms(node) is not node or arguments_of(node, "npu_swiglu")
        ):
            return False

    def value(term: Any) -> Any:
        if isinstance(term, Transposed):
            return value(term.of).mT
        return example(term) if isinstance(term, Node) else term

    try:
        with example(last).fake_mode:
            results = fused(*map(value, layer.arguments))
    except RuntimeError:  # Such as weights that are quantised, or of another dtype.
        return False

    def add(target: Any, arguments: tuple[Any, ...], result: Any) -> Node:
        node = graph.call_function(target, arguments)
        node.meta = last.meta | {"example_value": result}
        return node

    with graph.inserting_before(last):
        arguments = [
            add(torch.transpose, (term.of, -2, -1), value(term))
            if isinstance(term, Transposed)
            else term
            for term in layer.arguments
        ]
        both = add(fused, tuple(arguments), results)
        last.replace_all_uses_with(add(operator.getitem, (both, 0), example(last)))
    for node in last, *reversed(inner):
        graph.erase_node(node)
    return True
