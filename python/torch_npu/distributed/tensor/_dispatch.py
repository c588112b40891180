"""Runs an operator on DTensors, given the ways in which its work can be split.

PyTorch's `register_sharding` would not do: it cannot change a number for the local call, as
attention's `head_num` needs, and it caches by integer arguments only.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard
from torch.utils import _pytree as pytree

from torch_npu._patches import Patch
from torch_npu.npu._calls import by_name

Arguments = dict[str, Any]
# A number is the axis that is sharded, and may count from the end.
Place = int | Placement

REPLICATED = Replicate()
SUMMED = Partial()


@dataclasses.dataclass
class Split:
    """One way to spread a call over one dimension of the mesh. What it leaves out is replicated."""

    inputs: Mapping[str, Place] = dataclasses.field(default_factory=dict)
    outputs: Sequence[Place] = ()
    # If set, shards must be equal: the ranks must divide this. Otherwise all sharded axes have one
    # size, and shards may differ.
    units: int | None = None
    # Arguments that count those units.
    counts: Sequence[str] = ()


Rule = Callable[[Arguments], Iterable[Split]]

_PATCH = Patch("register_sharding cannot change an argument, such as a shard's count of heads.")


def handle(op: OpOverload, run: Callable[[OpOverload, Arguments], Any]) -> None:
    """Has DTensor call `run` for the operator, with every argument named."""

    def handler(op: OpOverload, args: Sequence[Any], kwargs: Arguments) -> Any:
        with torch.no_grad():
            return run(op, by_name(op, args, kwargs))

    handlers: Any = DTensor._op_dispatcher._custom_op_handlers
    _PATCH.add(handlers, {op: handler})


def mesh_of(op: OpOverload, arguments: Arguments) -> DeviceMesh:
    """Also refuses what DTensor's own operators refuse."""
    # In a backward pass, autograd gives plain zeros for results that were not used.
    in_backward = torch._C._current_graph_task_id() != -1
    plain_is_replicated = in_backward or DTensor._op_dispatcher._allow_implicit_replication
    meshes = set()
    for name, value in arguments.items():
        for tensor in _tensors(value):
            if isinstance(tensor, DTensor):
                meshes.add(tensor.device_mesh)
            elif tensor.numel() > 1 and not plain_is_replicated:
                raise RuntimeError(f"{op}: got mixed torch.Tensor and DTensor; distribute {name}")
    if len(meshes) > 1:
        raise RuntimeError(f"{op}: DTensors must be on one mesh, got {meshes}")
    return meshes.pop()


def run_split(op: OpOverload, arguments: Arguments, rule: Rule) -> Any:
    mesh = mesh_of(op, arguments)
    splits = [Split(), *rule(arguments)]
    return run_on_shards(op, arguments, mesh, [splits] * mesh.ndim)


def run_on_shards(
    op: OpOverload, arguments: Arguments, mesh: DeviceMesh, options: Sequence[Sequence[Split]]
) -> Any:
    """Takes the cheapest of the options of each mesh dimension."""
    chosen: list[Split] = []
    for dim, splits in enumerate(options):
        fitting = [s for s in splits if (s.units or 0) % _ways(s, [*chosen, s], mesh) == 0]
        if not fitting:
            raise RuntimeError(f"{op}: the shapes do not divide among {mesh.size(dim)} ranks")
        chosen.append(min(fitting, key=functools.partial(_cost, arguments, dim)))

    local = {}
    for name, value in arguments.items():
        places = [split.inputs.get(name, REPLICATED) for split in chosen]
        local[name] = pytree.tree_map_only(Tensor, functools.partial(_shard, mesh, places), value)
    for dim, split in enumerate(chosen):
        for name in split.counts:
            local[name] //= mesh.size(dim)
    schema = op._schema.arguments
    results = op(
        *(local[argument.name] for argument in schema if not argument.kwarg_only),
        **{argument.name: local[argument.name] for argument in schema if argument.kwarg_only},
    )

    def whole(index: int, result: Any) -> Any:
        assemble = functools.partial(_assemble, arguments, mesh, chosen, index)
        return pytree.tree_map_only(Tensor, assemble, result)

    if isinstance(results, tuple):
        return tuple(whole(index, result) for index, result in enumerate(results))
    return whole(0, results)


def _tensors(value: Any) -> Iterator[Tensor]:
    return (leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, Tensor))


def _ways(split: Split, chosen: Sequence[Split], mesh: DeviceMesh) -> int:
    return math.prod(mesh.size(dim) for dim, each in enumerate(chosen) if each is split)


def _placement(place: Place, tensor: Tensor) -> Placement:
    return Shard(place % tensor.dim()) if isinstance(place, int) else place


def _cost(arguments: Arguments, dim: int, split: Split) -> tuple[int, int]:
    """The bytes that must travel, then the tensors that only need cutting."""
    moved = cut = 0
    for name, value in arguments.items():
        for tensor in _tensors(value):
            now = tensor.placements[dim] if isinstance(tensor, DTensor) else REPLICATED
            if now == _placement(split.inputs.get(name, REPLICATED), tensor):
                continue
            if now == REPLICATED:
                cut += 1
            else:
                moved += tensor.numel() * tensor.element_size()
    return moved, cut


def _shard(mesh: DeviceMesh, places: Sequence[Place], tensor: Tensor) -> Tensor:
    placements = tuple(_placement(place, tensor) for place in places)
    if not isinstance(tensor, DTensor):
        if all(placement == REPLICATED for placement in placements):
            return tensor
        tensor = DTensor.from_local(tensor.detach(), mesh, [REPLICATED] * mesh.ndim)
    if tensor.placements == placements:
        return tensor._local_tensor
    # Users may ask for a partial placement only where there is one, so it is made here.
    steps = [REPLICATED if placement == SUMMED else placement for placement in placements]
    part = cast(DTensor, tensor.detach()).redistribute(mesh, steps)._local_tensor
    holds_the_sum = all(
        mesh.get_local_rank(dim) == 0 for dim, wanted in enumerate(placements) if wanted == SUMMED
    )
    return part if holds_the_sum else torch.zeros_like(part)


def _assemble(
    arguments: Arguments, mesh: DeviceMesh, chosen: Sequence[Split], index: int, part: Tensor
) -> DTensor:
    shape, placements = list(part.shape), []
    for dim, split in enumerate(chosen):
        place = split.outputs[index] if index < len(split.outputs) else REPLICATED
        placements.append(_placement(place, part))
        if not isinstance(place, int):
            continue
        if split.units is not None:
            shape[place] *= mesh.size(dim)
        else:
            name, axis = next(iter(split.inputs.items()))
            shape[place] = arguments[name].shape[axis]
    strides = torch._prims_common.make_contiguous_strides_for(tuple(shape))
    return DTensor.from_local(
        part.contiguous(), mesh, placements, shape=torch.Size(shape), stride=strides
    )
