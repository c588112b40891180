"""Rewrites a graph of npu tensors as one of the engine's, which Inductor has a backend for.

This comes after AOTAutograd. Any earlier, and the autograd graph would hold CUDA nodes, which
PyTorch cannot run while npu is its accelerator.
"""

import copy
from typing import Any

import torch
from torch import Tensor
from torch._inductor import inductor_prims
from torch._ops import OpOverload
from torch._prims.rng_prims import run_and_save_rng_state, run_with_rng_state
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import GraphModule, Node

from torch_npu import _C
from torch_npu._compile import bridges, random_state
from torch_npu._compile.engine import ENGINE_KEY, engine_device, relabel
from torch_npu._compile.formats import FORMAT_CAST
from torch_npu._compile.graphs import is_on_npu, tensors_in, value_of
from torch_npu._compile.results import pin_layouts
from torch_npu._fake.results import gives_ascends_form, takes_ascends_form
from torch_npu.npu._calls import by_name

aten = torch.ops.aten

# The namespaces whose operators Inductor lowers, or calls for any device.
_BUILT_IN = ("aten", "prims", "inductor", "inductor_prims", "rngprims")
_ENGINE_CAN_RUN = (
    ENGINE_KEY,
    torch.DispatchKey.CompositeExplicitAutograd,
    torch.DispatchKey.CompositeExplicitAutogradNonFunctional,
    torch.DispatchKey.CompositeImplicitAutograd,
)


def copy_of(gm: GraphModule) -> GraphModule:
    """Shares the constants, and nothing that a pass changes."""
    made = GraphModule(gm, copy.deepcopy(gm.graph))
    made.meta.update(gm.meta)
    if hasattr(gm, "shape_env"):
        made.shape_env = gm.shape_env
    for name, child in made.named_children():
        if isinstance(child, GraphModule):
            setattr(made, name, copy_of(child))
    return made


def retarget(gm: GraphModule, example_inputs: list[Any], device: int) -> list[Any]:
    """Changes the graph in place, and returns example inputs for it."""
    engine = engine_device(device)
    inputs = [_on_engine(value, engine) for value in example_inputs]
    for module in gm.modules():
        if isinstance(module, GraphModule):
            pin_layouts(module)
            for node in list(module.graph.nodes):
                if node.op == "call_function" and (is_on_npu(node) or is_on_npu(_arguments(node))):
                    _adapt(module, node, device)
            _move(module, engine)

    for position, node in enumerate(gm.graph.find_nodes(op="placeholder")):
        if any(_restores_bridge(user, node) for user in node.users):
            inputs[position] = node.meta["val"] = random_state.example(inputs[position])
    return inputs


def _arguments(node: Node) -> tuple[Any, ...]:
    return node.args, node.kwargs


def _on_engine(value: Any, engine: torch.device) -> Any:
    is_real = isinstance(value, Tensor) and not isinstance(value, FakeTensor)
    if is_real and value.device.type == "npu":
        torch.npu.synchronize(value.device)  # type: ignore[attr-defined]  # Inductor reads it.
        return _C._lend(value)
    return relabel(value, "npu", engine)


def _move(gm: GraphModule, engine: torch.device) -> None:
    for node in gm.graph.nodes:
        if node.op == "get_attr":
            path, _, name = node.target.rpartition(".")
            owner = gm.get_submodule(path)
            if isinstance(constant := getattr(owner, name), Tensor):
                delattr(owner, name)
                owner.register_buffer(name, _on_engine(constant, engine))
        node.args, node.kwargs = torch.fx.node.map_aggregate(
            _arguments(node),
            lambda value: relabel(value, "npu", engine) if type(value) is torch.device else value,
        )
        for key in ("val", "example_value", "eager_input_vals"):
            if key in node.meta:
                node.meta[key] = relabel(node.meta[key], "npu", engine)
    gm.recompile()


def _adapt(gm: GraphModule, node: Node, device: int) -> None:
    """Keeps what an npu call would lose as a call for the engine."""
    target = node.target
    if target is inductor_prims.seeds:
        count, on = node.args
        node.target, node.args = aten.randint.low, (-(2**63), 2**63 - 1, [count])
        node.kwargs = {"dtype": torch.int64, "device": on}
    elif target is FORMAT_CAST and all(_ignores_formats(user) for user in node.users):
        # Inductor would reuse the buffer, and with it the label.
        node.target, node.args = aten.clone.default, node.args[:1]
        node.kwargs = {"memory_format": torch.contiguous_format}
    elif getattr(target, "_name", "") == "_c10d_functional::wait_tensor":
        source: Any = node.args[0]
        if source.op != "placeholder":  # The collective's bridge has waited.
            node.replace_all_uses_with(source)
            gm.graph.erase_node(node)
            return

    if isinstance(node.target, OpOverload):
        arguments = by_name(node.target, node.args, node.kwargs)
        if _needs_bridge(node.target, arguments):
            node.target = _bridge(node.target, arguments, device)
            node.meta.setdefault("eager_input_vals", value_of(_arguments(node)))
    elif target in (run_and_save_rng_state, run_with_rng_state):
        position = 0 if target is run_and_save_rng_state else 1
        op: Any = node.args[position]
        arguments = by_name(op, node.args[position + 1 :], node.kwargs)
        node.update_arg(position, _bridge(op, arguments, device))
    elif getattr(target, "__name__", "").startswith("auto_functionalized"):
        op = node.args[0]
        if op.namespace not in _BUILT_IN:
            node.update_arg(0, _bridge(op, _functionalized_arguments(node), device))


def _ignores_formats(node: Node) -> bool:
    op = node.target
    return isinstance(op, OpOverload) and op.namespace in _BUILT_IN and not op.is_view


def _needs_bridge(op: OpOverload, arguments: dict[str, Any]) -> bool:
    if op.namespace not in _BUILT_IN:
        return True
    if torch.Tag.nondeterministic_seeded in op.tags:  # It must draw from the device's generator.
        return bool(arguments.get("dropout_p", 1) != 0)
    values = value_of(list(arguments.values()))
    if gives_ascends_form(op, values) or takes_ascends_form(op, values):
        return True
    if any(_C._engine_lacks(op._schema.name, one.dtype) for one in tensors_in(values)[:1]):
        return True
    # Such as the recurrent cells, which the CPU lacks and the host engine supplies.
    has = op.has_kernel_for_dispatch_key
    return has(torch.DispatchKey.PrivateUse1) and not any(map(has, _ENGINE_CAN_RUN))


def _functionalized_arguments(node: Node) -> dict[str, Any]:
    """In such a call, an argument that is written goes by its place in a list of bases."""
    arguments: dict[str, Any] = dict(node.kwargs)
    for key, index in list(arguments.items()):
        if key.endswith("_base_index") and index is not None:
            arguments[key[1 : -len("_base_index")]] = arguments["_all_bases"][index]
    return arguments


def _bridge(op: OpOverload, arguments: dict[str, Any], device: int) -> OpOverload:
    on_cpu = [
        name
        for name, argument in arguments.items()
        if tensors_in(value_of(argument)) and not is_on_npu(argument)
    ]
    return bridges.bridge(op, device, on_cpu)


def _restores_bridge(user: Node, state: Node) -> bool:
    return (
        user.target is run_with_rng_state
        and user.args[0] is state
        and bridges.device_of(user.args[1]) is not None
    )
