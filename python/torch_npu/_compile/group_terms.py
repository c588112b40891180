"""What the nodes of a Dynamo graph compute, as far as that is transposes and grouped products."""

import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule, Node

from torch_npu.npu._calls import by_name

_APPLY = "autograd_function_apply"
_GRADIENT = "the gradient of the result"


@dataclass(frozen=True)
class Transposed:
    of: Any


@dataclass(frozen=True)
class Product:
    left: Any
    right: Any
    group_list: Any
    list_type: int
    along_k: bool = False


@dataclass(frozen=True)
class Differentiable:
    """A product in an `autograd.Function` whose backward pass gives exactly its gradients."""

    product: Product


def transposed(term: Any) -> Any:
    return term.of if isinstance(term, Transposed) else Transposed(term)


def example(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, Node) else None


def name_of(node: Node) -> str:
    return node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")


def arguments_of(node: Any, name: str) -> dict[str, Any] | None:
    """If the node calls this torch_npu operator: the arguments that differ from defaults."""
    packet = getattr(torch.ops.npu, name)
    if not isinstance(node, Node) or node.target not in (packet, packet.default):
        return None
    given = by_name(packet.default, node.args, node.kwargs)
    return {
        one.name: given[one.name]
        for one in packet.default._schema.arguments
        if given.get(one.name) is not None and given[one.name] != one.default_value
    }


def _swaps_last_axes(node: Node) -> bool:
    value = example(node.args[0]) if node.args else None
    if not isinstance(value, torch.Tensor) or node.kwargs or value.dim() not in (2, 3):
        return False
    name, rest, rank = name_of(node), node.args[1:], value.dim()
    if node.target is getattr:
        return rest == ("mT",) or (rest == ("T",) and rank == 2)
    # Newer versions of Dynamo trace those two as operators.
    if node.target in (torch.ops.aten.mT, torch.ops.aten.numpy_T):
        return name == "mT" or rank == 2
    if node.op != "call_method" and node.target not in (torch.t, torch.transpose):
        return False
    if not all(isinstance(axis, int) for axis in rest):
        return False
    axes = {axis % rank for axis in rest if isinstance(axis, int)}
    return name == "t" or (name == "transpose" and axes == {rank - 2, rank - 1})


class Terms:
    """The terms of one graph. A node that is nothing known stands for itself."""

    def __init__(self, module: GraphModule, given: dict[Node, Any] | None = None) -> None:
        self._module = module
        self._is_body = given is not None
        self._known = dict(given or {})

    def __call__(self, argument: Any) -> Any:
        if isinstance(argument, list | tuple):
            return tuple(map(self, argument))
        if not isinstance(argument, Node):
            return argument
        if argument not in self._known:
            found = self._find(argument)
            self._known[argument] = argument if found is None else found
        return self._known[argument]

    def _find(self, node: Node) -> Any:
        if _swaps_last_axes(node):
            return transposed(self(node.args[0]))
        if node.op == "call_method" and node.target == "contiguous" and not node.kwargs:
            term, value = self(node.args[0]), example(node)
            # Outside a function's body, the copy or its source may be written to later. And Ascend
            # cares how the left operand lies, which only a real call can check.
            is_left = isinstance(term, Transposed) and value.dim() == 2
            return term if self._is_body and not is_left else None
        if node.target is operator.getitem and isinstance(index := node.args[1], int):
            whole = self(node.args[0])
            return whole[index] if isinstance(whole, tuple) else None
        if given := arguments_of(node, "npu_grouped_matmul"):
            return self._product(given)
        return self._function(node) if name_of(node) == _APPLY else None

    def _product(self, given: dict[str, Any]) -> tuple[Product] | None:
        plain = {"x", "weight", "group_list", "split_item", "group_type"}
        if given.keys() - {"group_list_type"} != plain or given["split_item"] not in (2, 3):
            return None
        x, weight, group_list = self((given["x"], given["weight"], given["group_list"]))
        if not all(isinstance(one, tuple) and len(one) == 1 for one in (x, weight)):
            return None
        list_type = given.get("group_list_type", 0)
        return (Product(x[0], weight[0], group_list, list_type, given["group_type"] == 2),)

    def _body(self, attribute: Any, arguments: tuple[Any, ...]) -> Any:
        """What a subgraph returns. None if it does anything else."""
        body = getattr(self._module, attribute.target)
        inputs = body.graph.find_nodes(op="placeholder")
        terms = Terms(body, dict(zip(reversed(inputs), reversed(arguments), strict=False)))
        for node in body.graph.nodes:
            is_call = node.op.startswith("call") and name_of(node) != "_set_grad_enabled"
            if is_call and terms(node) is node:
                return None
        return terms(body.graph.output_node().args[0])

    def _function(self, node: Node) -> Any:
        forward, backward, *rest = node.args
        arguments = self(rest)
        returned = self._body(forward, arguments)
        if returned is None or node.kwargs.get("non_differentiable_idx"):
            return None
        results, saved = returned
        product = results[0] if isinstance(results, tuple) and len(results) == 1 else results
        if not isinstance(product, Product) or product.along_k:
            return None
        x, weight, groups = product.left, product.right, (product.group_list, product.list_type)
        weight_grad = Product(transposed(x), _GRADIENT, *groups, along_k=True)
        expected = {
            x: [Product(_GRADIENT, transposed(weight), *groups)],
            weight: [weight_grad],
            transposed(weight): [
                transposed(weight_grad),
                Product(transposed(_GRADIENT), x, *groups, along_k=True),
            ],
        }
        grads = self._body(backward, (_GRADIENT, *saved)) or ()
        flows = [pair for pair in zip(arguments, grads, strict=False) if pair[1] is not None]
        is_right = all(grad in expected.get(argument, ()) for argument, grad in flows)
        # One gradient for x and one for the weight.
        if not is_right or sorted(argument == x for argument, _ in flows) != [False, True]:
            return None
        whole = Differentiable(product)
        return (whole,) if isinstance(results, tuple) else whole
