"""The option `enable_shape_handling`: inputs are padded or split to a few sizes, called gears."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

_DEFAULT_DIMENSIONS = {"BATCHSIZE": 0, "SEQLEN": 1}
_KEYS = {"type", "dimensions", "indices", "value", "gears", "min_size", "max_size", "policy"}


def _integers(config: Mapping[str, Any], key: str, least: int, default: Any = ()) -> list[int]:
    given = config.get(key, default)
    values = list(given) if isinstance(given, list | tuple) else [given]
    if not all(type(value) is int and value >= least for value in values):
        raise ValueError(f"shape handling: {key} takes integers from {least}, got {given!r}")
    return values


@dataclasses.dataclass(frozen=True)
class _Axis:
    dimensions: list[int]  # One for all tensors, or one for each.
    indices: list[int]  # Among the call's tensors. Empty for all that have the dimension.
    gears: list[int]
    value: float
    splits: bool

    @staticmethod
    def parse(config: Mapping[str, Any]) -> "_Axis":
        kind, policy = config.get("type"), config.get("policy", "TIMES")
        if kind not in tuple(_DEFAULT_DIMENSIONS) or policy != "TIMES" or config.keys() - _KEYS:
            raise ValueError(
                "shape handling: a config has the type BATCHSIZE or SEQLEN, the policy TIMES and "
                f"keys among {sorted(_KEYS)}, got {config!r}"
            )
        (least,), (most,) = (
            _integers(config, "min_size", 1, 1),
            _integers(config, "max_size", 1, 1024),
        )
        if least > most:
            raise ValueError(f"shape handling: min_size {least} is above max_size {most}")
        powers = [2**i for i in range(most.bit_length()) if 2**i > least]
        return _Axis(
            dimensions=_integers(config, "dimensions", 0) or [_DEFAULT_DIMENSIONS[str(kind)]],
            indices=_integers(config, "indices", 0),
            gears=sorted(_integers(config, "gears", 1) or {least, *powers, most}),
            value=float(config.get("value", 0.0)),
            splits=kind == "BATCHSIZE",
        )

    def places(self, tensors: Sequence[Tensor]) -> dict[int, int]:
        """The dimension of each tensor that has this axis."""
        count = len(tensors) if len(self.dimensions) == 1 else len(self.dimensions)
        indices = self.indices or range(count)
        dimensions = self.dimensions * (len(indices) if len(self.dimensions) == 1 else 1)
        wanted = dict(zip(indices, dimensions, strict=True))
        found = {i: dim for i, dim in wanted.items() if i < len(tensors) and dim < tensors[i].dim()}
        if (self.indices and found != wanted) or len(
            {tensors[i].shape[found[i]] for i in found}
        ) > 1:
            raise RuntimeError(
                f"shape handling: these tensors and dimensions must exist and have one size: "
                f"{wanted}, got the shapes {[tuple(tensor.shape) for tensor in tensors]}"
            )
        return found

    def run(self, function: Callable[[list[Tensor]], Any], tensors: list[Tensor]) -> Any:
        places = self.places(tensors)
        if not places:
            return function(tensors)
        first, dim = next(iter(places.items()))
        total = tensors[first].shape[dim]
        if total == 0 or (total > self.gears[-1] and not self.splits):
            return function(tensors)

        parts = []
        for start in range(0, total, self.gears[-1]):
            size = min(total - start, self.gears[-1])
            gear = next(gear for gear in self.gears if gear >= size)
            given = list(tensors)
            for i, place in places.items():
                given[i] = self._padded(tensors[i], place, start, size, gear)
            versions = {i: given[i]._version for i in places if size < gear}
            parts.append(_trimmed(function(given), dim, size, gear))
            for i, version in versions.items():
                if given[i]._version != version:  # The function has written to a padded copy.
                    written = given[i].narrow(places[i], 0, size)
                    tensors[i].narrow(places[i], start, size).copy_(written)
        if len(parts) == 1:
            return parts[0]
        return pytree.tree_map(functools.partial(_joined, dim, self.gears[-1]), *parts)

    def _padded(self, tensor: Tensor, dim: int, start: int, size: int, gear: int) -> Tensor:
        part = tensor if size == tensor.shape[dim] else tensor.narrow(dim, start, size)
        margins = [0, 0] * (tensor.dim() - dim - 1) + [0, gear - size]
        if size == gear:
            return part
        tracks = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(tracks):  # For a version counter.
            return torch.constant_pad_nd(part, margins, self.value)


def _has_axis(value: object, dim: int, size: int) -> bool:
    return isinstance(value, Tensor) and value.dim() > dim and value.shape[dim] == size


def _trimmed(results: Any, dim: int, size: int, gear: int) -> Any:
    def trim(value: Any) -> Any:
        return value.narrow(dim, 0, size) if size < gear and _has_axis(value, dim, gear) else value

    return pytree.tree_map(trim, results)


def _joined(dim: int, gear: int, *parts: Any) -> Any:
    if _has_axis(parts[0], dim, gear):
        return torch.cat(parts, dim)
    if isinstance(parts[0], Tensor):
        raise RuntimeError(
            f"shape handling: a batch above {gear} is split, so each result needs the batch in "
            f"dimension {dim}, got the shape {tuple(parts[0].shape)}"
        )
    if any(part != parts[0] for part in parts):
        raise RuntimeError(
            f"shape handling: the parts of a split batch give {parts} for one result"
        )
    return parts[0]


def with_gears(compiled: Any, configs: Sequence[Mapping[str, Any]]) -> Any:
    """Wraps what torch.compile gives."""
    axes = [_Axis.parse(config) for config in configs or [{"type": "BATCHSIZE"}]]
    if len({axis.splits for axis in axes}) != len(axes):
        raise ValueError(f"shape handling takes one config of each type, got {configs!r}")
    is_module = isinstance(compiled, torch.nn.Module)
    function = compiled.forward if is_module else compiled

    @functools.wraps(function, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        leaves, structure = pytree.tree_flatten((args, kwargs))

        def run(tensors: list[Tensor]) -> Any:
            rest = iter(tensors)
            filled = [next(rest) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
            args, kwargs = pytree.tree_unflatten(filled, structure)
            return function(*args, **kwargs)

        nested: Callable[[list[Tensor]], Any] = run
        for axis in axes:
            nested = functools.partial(axis.run, nested)
        return nested([leaf for leaf in leaves if isinstance(leaf, Tensor)])

    if not is_module:
        return call
    compiled.forward = call
    return compiled
